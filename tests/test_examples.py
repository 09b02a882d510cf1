"""The ops of examples/kernels.yaml, in programs and in the exports."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from every_backend import each_backend
from registries import write

import opforge

backend = each_backend()

REGISTRY = Path(__file__).parents[1] / "examples" / "kernels.yaml"
REFERENCES = runpy.run_path(str(REGISTRY.with_suffix(".py")))
PROGRAM = """
def main(table: f32[20, 48], ids: i64[9], ends: i64[4], w: f32[48],
         cache: f32[1, 8, 48], at: i64[3]):
    bags = acme.embedding_bag(relu(table), ids, ends)
    out, summed = acme.add_rms_norm(bags, bags, w)
    h = acme.linear_recurrence(permute_copy(tanh(out), [1, 0]), permute_copy(summed, [1, 0]))
    acme.update_cache_(cache, unsqueeze_copy(permute_copy(h, [1, 0]), 0), add.Tensor(at, at))
    return add.Tensor(cache, cache)
"""


def calls(rows=3):
    rng = np.random.default_rng(rows)

    def floats(*shape):
        return rng.standard_normal(shape, np.float32)

    keys, steps, ends = (rows, 2, 12, 8), (rows, 5, 20), np.arange(rows + 1) * 2
    return {
        "add_rms_norm": (floats(2, rows, 77), floats(2, rows, 77), floats(77), 1e-6),
        "causal_attention": (floats(rows, 4, 9, 8), floats(*keys), floats(*keys)),
        "int4_linear": (
            floats(rows, 96),
            rng.integers(0, 256, (7, 48), np.uint8),
            floats(7, 3),
            32,
        ),
        "quantize_per_token": (floats(rows, 2, 50),),
        "embedding_bag": (floats(9, 70), rng.integers(0, 9, 2 * rows), ends),
        "jagged_to_padded": (floats(2 * rows, 5), ends, 3, 1.5),
        "selective_scan": (
            floats(*steps),
            floats(*steps) / 9,
            floats(20, 4),
            floats(rows, 5, 4),
            floats(rows, 5, 4),
            floats(20),
        ),
        "update_cache_": (floats(rows, 9, 33), floats(rows, 2, 33), np.array([4, 1])),
        "cross_entropy": (floats(rows, 40), rng.integers(0, 40, rows)),
        "linear_recurrence": (floats(2, rows, 9), floats(2, rows, 9)),
    }


def test_each_example_is_short_and_needs_no_hints():
    entries = REGISTRY.read_text().partition("ops:\n")[2].split("\n\n")
    assert len(entries) == len(calls()) == len(yaml.safe_load(REGISTRY.read_text())["ops"])
    assert all(len(entry.splitlines()) <= 15 and "sample:" not in entry for entry in entries)


def test_they_are_steps_of_a_program(backend, tmp_path):
    ops, path = opforge.load(REGISTRY), write(tmp_path, PROGRAM, "steps.ops")
    rng = np.random.default_rng(0)
    table, w, cache = (rng.standard_normal(n, np.float32) for n in [(20, 48), 48, (1, 8, 48)])
    given = table, rng.integers(0, 20, 9), np.array([0, 2, 2, 9]), w
    want = ops.program(path, backend="reference")(*given, cache.copy(), np.array([3, 0, 1]))
    program, before = ops.program(path, backend=backend), cache.copy()
    with pytest.raises(
        opforge.OpError, match=r"positions\[t\] is 8, but dim 1 of cache has size 8"
    ):
        program(*given, cache, np.array([3, 0, 4]))
    np.testing.assert_array_equal(cache, before)
    np.testing.assert_allclose(program(*given, cache, np.array([3, 0, 1])), want, 1e-4, 1e-4)


@pytest.mark.slow
def test_they_export_to_pytorch(torch, tmp_path, monkeypatch):
    ops = opforge.load(REGISTRY)
    ops.export(to="torch", output=tmp_path / "export", dtypes=["float32"], namespace="kernels")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./export"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    importlib.import_module("kernels_ops")

    def tensors(args):
        return [torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for a in args]

    for name, args in calls().items():
        op, given = getattr(torch.ops.kernels, name), tensors(args)
        torch.library.opcheck(op, tensors(args))
        got, want = op(*given), REFERENCES[name](*args)
        got, want = (given[0], args[0]) if want is None else (got, want)
        for a, b in zip(*(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True):
            np.testing.assert_allclose(a, b, 1e-4, 1e-4, err_msg=name)


@pytest.mark.slow
def test_their_c_export_passes_its_own_tests(tmp_path, require_tool):
    opforge.load(REGISTRY).export(to="c", output=tmp_path, dtypes=["float32", "bfloat16"])
    cmake, warnings = require_tool("cmake"), "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    for command in ([cmake, "-B", "build", warnings], [cmake, "--build", "build"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    ran = subprocess.run(["ctest", "--test-dir", "build"], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0 and f"0 tests failed out of {len(calls())}".encode() in ran.stdout
