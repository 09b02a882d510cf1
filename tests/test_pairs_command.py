"""A kernel and a reference function on the command line, and the pytest plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opforge.cli.main import main

KERNELS = """\
def reference(x, w, eps):
    y = x.astype("f") if hasattr(x, "astype") else x.float()
    return y / ((y * y).mean(-1)[..., None] + eps) ** 0.5 * w

def right(x, w, eps):
    y = x.astype("f") if hasattr(x, "astype") else x.float()
    return y * w * ((y * y).mean(-1)[..., None] + eps) ** -0.5

def wrong(x, w, eps):
    return right(x, w, 1e-6)

def neg(x):
    return x.neg()

def lazy_neg(x):
    return x.neg() if x.numel() < 3 else x.clone()
"""
MODEL = """\
import torch

class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = torch.nn.Linear(features, features)

    def forward(self, x):
        return torch.relu(self.linear(x)) + torch.relu(x)

batch, features = 1 << 20, 1 << 14

def get_inputs():
    return [torch.rand(batch, features)]

def get_init_inputs():
    return [features]
"""
PAIR = ["--against", "k.py:reference", "--example", "8x64 64 1e-6"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(KERNELS)


def test_check_and_bench_a_pair(capsys):
    assert main(["check", "--impl", "k.py:right", *PAIR, "--json", "--junit", "r.xml"]) == 0
    assert json.loads(capsys.readouterr().out)["compared"] > 100
    assert 'failures="0"' in Path("r.xml").read_text()
    assert main(["check", "--impl", "k.py:wrong", *PAIR, "--json"]) == 1
    Path("again.py").write_text(json.loads(capsys.readouterr().out)["failures"][0]["rerun"])
    again = subprocess.run([sys.executable, "again.py"], capture_output=True, text=True)
    assert "AssertionError" in again.stderr
    assert main(["bench", "--impl", "k.py:right", *PAIR, "--turns", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["measurements"][0]["ratio"] > 0
    assert main(["bench", "--impl", "k.py:wrong", *PAIR]) == 1
    assert "ratio" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--impl k.py:right --against k.py:reference", "needs a call to start from"),
        ("--impl k.py:right --against k.py:referenc --example 4x4", "did you mean 'reference'"),
        ("--impl k.py:right --against k.py:reference --example 4x4", "raises on the example"),
        ("--impl k.py:right --against k.py:reference --example 4xx4", "--example has '4xx4'"),
        ("--impl k.py:right --example 4x4", "--impl and --against"),
        ("neg --impl k.py:neg --against k.py:neg --example 4x4", "no op"),
        ("--impl k.py --against k.py:reference", "KernelBench"),
        ("neg --tensors torch", "is for a Python function"),
        ("neg --impl k.py:neg --tensors jax", "numpy or torch"),
        ("neg --finite", "--example"),
    ],
)
def test_bad_input(words, cause, capsys):
    assert main(["check", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_torch_tensors_for_a_pair(torch):
    words = [*PAIR[:3], "bf16:8x64 bf16:64 1e-6", "--tensors", "torch", "--count", "20"]
    assert main(["check", "--impl", "k.py:right", *words]) == 0
    assert main(["check", "--impl", "k.py:wrong", *words]) == 1


@pytest.mark.slow
def test_torch_tensors_for_an_op(torch, capsys):
    words = ["--tensors", "torch", "--dtype", "bf16", "--valid-only", "--count", "20", "-j", "1"]
    assert main(["check", "neg", "--impl", "k.py:neg", *words]) == 0
    assert main(["check", "neg", "--impl", "k.py:lazy_neg", *words]) == 1
    assert "--impl k.py:lazy_neg --tensors torch" in capsys.readouterr().out
    assert main(["check", "neg", "--against", "k.py:neg", *words]) == 0


@pytest.mark.slow
def test_a_kernelbench_pair_is_scaled_down(torch, capsys):
    Path("model.py").write_text(MODEL)
    new = MODEL.replace("class Model(", "class ModelNew(")
    Path("right.py").write_text(new.replace("torch.relu(x)", "x.clamp(min=0)"))
    Path("cheat.py").write_text(new.replace("torch.relu(x)", "x"))
    assert main(["check", "--impl", "right.py", "--against", "model.py", "--count", "20"]) == 0
    assert "scaled down" in capsys.readouterr().err
    assert main(["check", "--impl", "cheat.py", "--against", "model.py", "--count", "20"]) == 1
    script = capsys.readouterr().out.partition("rerun:\n")[2].rpartition("failed:")[0]
    with pytest.raises(AssertionError):
        exec("if True:\n" + script, {})


@pytest.mark.slow
def test_the_plugin_sets_seed_and_count_under_xdist():
    Path("test_mine.py").write_text(
        "import numpy as np\nfrom opforge.testing import assert_matches\n"
        "def test_right():\n"
        "    report = assert_matches(lambda x: x + x, lambda x: 2 * x, np.ones(8))\n"
        "    assert (report.seed, report.compared) == (7, 5)\n"
        "def test_wrong():\n"
        "    assert_matches(lambda x: x * x, lambda x: x + x, np.full(8, 2.0))\n"
    )
    words = [
        "-p",
        "opforge.pytest_plugin",
        "-n",
        "1",
        "--opforge-seed",
        "7",
        "--opforge-count",
        "5",
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "pytest", *words]
    printed = subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    assert "1 failed, 1 passed" in printed and "rerun:" in printed and "with seed 7" in printed
