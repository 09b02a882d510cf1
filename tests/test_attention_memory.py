"""Attention over 16,384 tokens, by the peak resident memory of a process. `-s` prints that."""

import os
import subprocess
import sys

import pytest

from opforge.testing import working_backend

SCRIPT = """
import re, sys, numpy as np, opforge

def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 16384, 64), np.float32)
before = kilobytes("VmRSS")
y = eval(sys.argv[1])
print((kilobytes("VmHWM") - before) * 1024 - y.nbytes)
weights = np.exp(q[0, 0, -1].astype(np.float64) @ k[0, 0].T / 8 + eval(sys.argv[2]))
np.testing.assert_allclose(y[0, 0, -1], weights @ v[0, 0] / weights.sum(), atol=1e-5)
"""
PROGRAM = """
def main(q: f32[1, 1, 16384, 64], k: f32[1, 1, 16384, 64], v: f32[1, 1, 16384, 64]):
    at = arange(16384, dtype=f32)
    distance = sub(view_copy(at, [1, 1, 1, 16384]), view_copy(at, [1, 1, 16384, 1]))
    return scaled_dot_product_attention(q, k, v, mul(distance, 0.001), is_causal=True)
"""
CALL = "opforge.call('scaled_dot_product_attention', q, k, v, is_causal={})"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "last_bias"),
    [
        (CALL.format(False), "0"),
        (CALL.format(True), "0"),
        ("opforge.program('alibi.ops')(q, k, v)", "np.arange(-16383, 1) / 1000"),
    ],
    ids=["call", "causal call", "program with a bias"],
)
def test_it_needs_under_50_mb_beyond_its_arguments_and_result(tmp_path, run, last_bias):
    """That includes loading the backend, planning and, if the cache lacks them, making kernels."""
    working_backend("cpu")
    (tmp_path / "alibi.ops").write_text(PROGRAM)
    command, threads = [sys.executable, "-c", SCRIPT, run, last_bias], {"OPFORGE_THREADS": "2"}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | threads, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    print(f"{int(done.stdout) / 1e6:.1f} MB")
    assert int(done.stdout) < 50e6
