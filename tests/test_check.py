import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from opforge import OpError, Unsupported
from opforge.checker.runs.in_process import check_invalid, check_valid
from opforge.runner.backends import BACKENDS, Backend, get_backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()
REGISTRY = """\
ops:
  acme::right:
    args: "gate: f32, up: f32"
    rules: &rules |
      assert gate.shape == up.shape, "gate is {gate.shape} but up is {up.shape}"
      out = new(gate.shape, promote(gate, up))
    map: out = gate / (1 + exp(-gate)) * up
    reference: refs.py:swiglu
  acme::wrong:
    args: "gate: f32, up: f32"
    rules: *rules
    map: out = gate / (1 + exp(-gate)) * up * 1.0005
    reference: refs.py:swiglu
  acme::unjudged:
    args: "gate: f32, up: f32"
    rules: *rules
    map: out = gate * up
"""
REFERENCES = """\
import numpy as np

def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up
"""


class Faulty(Backend):
    """The reference backend, with a fault planted in its results or in its refusals."""

    name = "faulty"

    def __init__(self, spoil=lambda out, arguments: None, refuse=None):
        self.spoil = spoil
        self.refuse = refuse

    def run(self, op, arguments):
        try:
            out = get_backend("reference").run(op, arguments)
        except OpError as error:
            if self.refuse is None:
                raise
            return self.refuse(error, arguments)
        self.spoil(out, arguments)
        return out


def fault_where(condition):
    """Gets the last element wrong in the calls whose `self` meets the condition."""

    def spoil(out, arguments):
        if out.size and condition(np.asarray(arguments["self"])):
            out.flat[-1] = out.flat[-1] == 0

    return Faulty(spoil)


def raises(error):
    def fail(*_):
        raise error

    return fail


def opforge(*words):
    command = [sys.executable, "-m", "opforge", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my ops")
    (folder / "refs.py").write_text(REFERENCES)
    (folder / "ops.yaml").write_text(REGISTRY)
    return folder / "ops.yaml"


@pytest.mark.parametrize("check", [check_valid, check_invalid])
def test_without_a_fault_nothing_fails(check):
    report = check(CATALOG.op("mul.Tensor"), Faulty(), 0, 40)
    assert (report.compared, report.unsupported, report.failures) == (40, 0, [])


@pytest.mark.parametrize(
    "condition",
    [
        pytest.param(lambda x: x.ndim == 0, id="0-d"),
        pytest.param(lambda x: x.size > 16 and x.size % 16, id="vector tail"),
        pytest.param(lambda x: x.size > 65536, id="threads"),
        pytest.param(lambda x: x.dtype == np.int16, id="one dtype"),
        pytest.param(lambda x: x.size > 1 and min(x.strides) < 0, id="reversed"),
        pytest.param(lambda x: x.size > 1 and 0 in x.strides, id="stride 0"),
        pytest.param(lambda x: not x.flags.aligned, id="unaligned"),
        pytest.param(lambda x: (x != x).any(), id="NaN"),
    ],
)
def test_a_fault_on_one_path_is_found(condition):
    report = check_valid(CATALOG.op("mul.Tensor"), fault_where(condition), 0, 200)
    assert 0 < len(report.failures) < report.compared


def test_a_failure_can_be_drawn_again_alone():
    op, backend = CATALOG.op("tanh"), fault_where(lambda x: x.ndim == 3)
    failure = check_valid(op, backend, 7).failures[-1]
    assert str(failure).startswith("FAIL tanh on faulty: 1 of ")
    *command, index = failure.rerun.split()
    assert " ".join(command) == "opforge check tanh --backend faulty --seed 7 --only"
    assert check_valid(op, backend, 7, 1, first=int(index)).failures == [failure]


@pytest.mark.parametrize(
    ("error", "problem"),
    [(OpError("no"), "refused a valid call: no"), (KeyError(3), "raised KeyError: 3")],
)
def test_an_exception_on_a_valid_call_is_a_failure(error, problem):
    report = check_valid(CATALOG.op("tanh"), Faulty(raises(error)), 0, 3)
    assert [failure.message for failure in report.failures] == [problem] * 3


def test_unsupported_calls_are_counted_and_not_compared():
    report = check_valid(CATALOG.op("tanh"), Faulty(raises(Unsupported("no device"))), 0, 5)
    assert (report.compared, report.unsupported, report.failures) == (0, 5, [])
    assert report.unsupported_reason == "no device"


def write_then_refuse(error, arguments):
    for buffer in arguments["out"]:
        if buffer.flags.writeable:
            buffer[...] = buffer == 0
    raise error


@pytest.mark.parametrize(
    ("refuse", "problem"),
    [
        (lambda *_: [], "accepted an invalid call"),
        (raises(OpError("other words")), 'refused with "other words", expected'),
        (raises(IndexError("past the end")), "raised IndexError"),
        (write_then_refuse, "wrote to out before refusing"),
    ],
)
def test_a_wrong_refusal_is_found(refuse, problem):
    report = check_invalid(CATALOG.op("split_with_sizes_copy.out"), Faulty(refuse=refuse), 0, 10)
    assert report.failures
    assert all(problem in failure.message for failure in report.failures)


@pytest.mark.slow
def test_command_passes_on_every_backend(registry):
    done = opforge(
        "check", "right", "--backend", "all", "--count", "30", "--registry", registry, "--json"
    )
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    checks = {check["backend"]: check for check in report["checks"]}
    assert report["passed"] and list(checks) == [name for name in BACKENDS if name != "reference"]
    assert {check["invalid"]["compared"] for check in checks.values()} == {30}
    for valid in (checks["cpu"]["valid"], checks["portable"]["valid"]):
        # One gate is a lone -90. Its exp overflows float32, and a result of 0 shows nothing.
        assert (valid["compared"], valid["inconclusive"]) == (29, 1)
        assert valid["inconclusive_reason"].startswith("zeros would pass")


def test_command_fails_on_a_wrong_formula_and_says_how_to_rerun(registry):
    done = opforge("check", "acme::*", "--count", 20, "--registry", registry)
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    failure = next(line for line in lines if line.startswith("FAIL"))
    assert failure.startswith("FAIL acme::wrong on cpu: ")
    assert lines[-1].startswith("failed: ")
    rerun = next(line for line in lines if line.startswith("  rerun: opforge "))
    again = opforge(*shlex.split(rerun)[2:])
    assert again.returncode == 1
    assert failure.replace("acme::", "") in again.stdout


def test_command_never_passes_an_op_without_a_reference(registry):
    done = opforge("check", "unjudged", "--count", 5, "--registry", registry)
    assert done.returncode == 3
    assert "not checked: no reference" in done.stdout
    assert "passed" not in done.stdout


def test_an_exact_name_selects_one_overload():
    done = opforge("check", "split_with_sizes_copy", "--count", 2, "--json")
    assert [check["op"] for check in json.loads(done.stdout)["checks"]] == ["split_with_sizes_copy"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nothing*"], "nothing*"),
        (["gelu", "--backend", "cpuu"], "did you mean 'cpu'"),
        (["gelu", "--count", 0], "count"),
    ],
)
def test_command_refuses_bad_input(words, cause):
    done = opforge("check", *words)
    assert done.returncode == 2
    assert cause in done.stderr and "Traceback" not in done.stderr
