"""`opforge check` pins a fault to its step."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from fuzz._archives import Sketch, zipped
from registries import write

from opforge.checker.findings import Status
from opforge.checker.runs.localize import Pinning
from opforge.checker.runs.worker import Target
from opforge.checker.verdict.trial import Trial
from opforge.cli.main import main
from opforge.runner.backends.reference import ReferenceBackend
from opforge.runner.catalog import load_catalog
from opforge.runner.frontends.ops_file import parse_program

# The kernel is wrong only above 50, which the values reach in the second block.
REGISTRY = """
    ops:
      acme::grow:
        args: "x: Float"
        rules: out = new(x.shape, x.dtype)
        map: out = x * 30 if x < 50 else x * 31
        reference: kernels.py:grow
"""
KERNELS = """
    import os

    def grow(x):
        return x * 30

    def crashing(x):
        return x * x.dtype.type(30) if x.max() < 50 else os.abort()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Sketch()
    y = net.input("x", [2, 3])
    for block in range(3):
        y = net.node("torch.ops.acme.grow.default", [2, 3], module=f"blocks.{block}.grow", x=y)
        y = net.node("abs.default", [2, 3], module=f"blocks.{block}", self=y)
    example = np.arange(6, dtype=np.float32).reshape(2, 3)
    (tmp_path / "net.pt2").write_bytes(zipped(net.members(y, examples=[example])))
    write(tmp_path, KERNELS, "kernels.py")
    registry = write(tmp_path, REGISTRY)
    return ["check", "net.pt2", "--registry", str(registry), "--failures", "failures"]


def test_a_planted_fault_is_pinned_to_its_step_and_its_case_replays(command, capsys):
    assert main([*command, "--backend", "portable"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("FAIL net on portable: step 3, acme::grow in blocks.1.grow: 4 of 6")
    assert lines[-2:] == [
        "  also wrong: 1 step of acme::grow",
        "  4 of 6 steps match the reference",
    ]
    rerun = shlex.split(lines[-3].removeprefix("  rerun: opforge"))
    assert main([*rerun, "--no-shrink", "--jobs", "1"]) == 1
    assert "4 of 6 wrong" in capsys.readouterr().out


def test_a_crash_is_pinned_to_its_step(command, capsys):
    assert main([*command, "grow", "--impl", "kernels.py:crashing", "--json"]) == 1
    (check,) = json.loads(capsys.readouterr().out)["checks"]
    first = check["first_wrong"]
    assert (first["step"], first["module"], first["status"]) == (3, "blocks.1.grow", "crash")
    assert "SIGABRT" in first["problem"]
    assert [step["status"] for step in check["not_passed"]] == ["crash", "skipped"]
    with open(first["saved"]) as case:
        assert json.load(case)["op"] == "acme::grow"


def test_a_program_passes_and_bad_inputs_are_not_blamed_on_a_kernel(tmp_path, capsys):
    text = (
        "def main(x: f32[2, 3], i: i64[1]):\n    copy_(x, abs(x))\n    return index_select(x, 0, i)"
    )
    words = ["check", str(write(tmp_path, text, "block.ops")), "--backend", "reference"]
    assert main(words) == 0
    assert "3 of 3 steps match the reference; so does the whole run" in capsys.readouterr().out
    assert main([*words, "i=@[2]"]) == 2
    assert "block.ops:3:12: index_select" in capsys.readouterr().err


class BadAtFusing(ReferenceBackend):
    """Right in every step, but prepares a `neg` after a `tanh` as `abs`."""

    def prepare(self, program):
        steps = [*program.steps]
        for at, step in enumerate(steps[1:], 1):
            if (steps[at - 1].op.schema.name, step.op.schema.name) == ("aten::tanh", "aten::neg"):
                steps[at] = replace(step, op=load_catalog().op("abs"))
        return super().prepare(replace(program, steps=tuple(steps)))


class InThisProcess:
    trial, catalog = Trial(BadAtFusing("fusing")), load_catalog()

    def perform(self, target, task, timeout):
        return task(self.trial, self.catalog)


def test_a_fault_of_the_prepared_run_alone_is_found_by_halving():
    def opener(catalog):
        text = "def main(x: f32[4]):\n    return exp(sin(neg(tanh(cos(neg(x))))))"
        return parse_program(text, "a.ops", catalog), [np.arange(4, dtype=np.float32)]

    pinned = Pinning(InThisProcess(), Target("fusing"), opener, 1).run(None, None)
    assert pinned.count(Status.PASSED) == 6 and pinned.whole.status is Status.WRONG
    assert pinned.failed and pinned.whole_wrong_from.number == 4
