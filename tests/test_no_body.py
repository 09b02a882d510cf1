"""An entry that only says which calls are valid."""

import numpy as np
import pytest
from registries import load, write

from opforge import testing
from opforge.core.errors import OpError, Unsupported

ENTRY = """
ops:
  acme::theirs:
    args: "x: Float[*_, D], weight: Float[D]"
    rules: out = new(x.shape, x.dtype)
    reference: refs.py:theirs
  acme::twice:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = 2 * x
"""
OURS = [name for name in testing.BACKENDS if name != "reference"]
X = np.float32([1, 2])


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no_body")
    write(folder, "def theirs(x, weight):\n    return x * weight\n", "refs.py")
    return load(folder, ENTRY)


def test_it_is_listed_with_only_its_reference(ops):
    summary = ops.show("theirs").summary
    assert (summary.family, summary.backends) == ("none", ["reference"])
    assert ops.call("theirs", X, X, backend="reference").tolist() == [1, 4]


@pytest.mark.parametrize("backend", OURS)
def test_our_backends_check_a_call_and_then_say_why_they_cannot_run_it(ops, backend, tmp_path):
    with pytest.raises(OpError, match="its dim 0 must be 2"):
        ops.call("theirs", X, X[:1], backend=backend)
    with pytest.raises(Unsupported, match="its entry has no body"):
        ops.call("theirs", X, X, backend=backend)
    program = write(tmp_path, "def main(x: f32[2]):\n    return theirs(x, x)\n", "p.ops")
    with pytest.raises(Unsupported, match=r"p.ops:2:12: theirs.* has no body"):
        ops.program(program, backend=backend)(X)


def test_a_kernel_from_elsewhere_is_checked_against_it(ops):
    def check(kernel):
        options = {"valid_only": True, "count": 8, "shrink": False, "in_process": True}
        return ops.check("theirs", impl=kernel, dtypes=["float32"], **options)

    right = check(lambda x, weight: x * weight)
    assert right.ok and right.compared
    assert check(lambda x, weight: x + weight).failures


def test_an_export_leaves_it_out_unless_it_was_named(ops, tmp_path):
    exported = ops.export(to="c", output=tmp_path / "all", dtypes=["float32"])
    assert exported.ops == ["acme::twice"]
    assert "left out, as their entries have no body: theirs" in exported.notes
    with pytest.raises(Unsupported, match="theirs cannot be exported"):
        ops.export("theirs", to="c", output=tmp_path / "one")


def test_its_generated_tests_pass(ops):
    assert testing.assert_valid_calls_match(ops, "acme::theirs", "cpu") == 0
    assert testing.assert_invalid_calls_refused(ops, "acme::theirs", "cpu") > 0
