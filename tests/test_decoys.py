"""Every op, in every float dtype: zeros and values 10% too small are never "ok"."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from opforge.checker.cases.sequence import valid_call
from opforge.checker.cases.valid import accepted_dtypes
from opforge.checker.guards import fresh_arguments
from opforge.checker.verdict.call_verdict import against_saved, compare_call
from opforge.checker.verdict.decoys import DECOYS
from opforge.checker.verdict.oracle import Oracle, effects
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog(Path(__file__).parents[1] / "examples" / "ops.yaml")
FLOATS = ("float16", "bfloat16", "float32", "float64")
CALLS = int(os.environ.get("OPFORGE_TEST_CALLS", "6"))
REFERENCE = get_backend("reference")


def spoiled(answer):
    """Each float result in turn, wherever that makes it another answer."""
    for name, right in answer.items():
        for factor in DECOYS.values() if right.dtype.name in FLOATS else []:
            with np.errstate(all="ignore"):
                scaled = np.asarray(right.astype(float) * factor).astype(right.dtype)
            wrong = np.where(np.isfinite(right), scaled, right)
            if (np.isfinite(right) & (wrong != right)).any():
                yield answer | {name: wrong}


def verdicts(op, arguments):
    own = fresh_arguments(op, arguments)
    answer = effects(op, REFERENCE.run(op, own), own)
    has_choices = op.schema.family == "scatter" or "index_put" in op.schema.name
    for wrong in spoiled(answer):
        yield compare_call(Oracle(op, REFERENCE, False), arguments, wrong, flushes=True).comparison
        yield against_saved(op, arguments, answer, wrong)
        if not has_choices:  # another of the values written to one place may be 0
            yield compare_call(
                Oracle(op, REFERENCE, True), arguments, wrong, flushes=True
            ).comparison


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * bool(n % 8)) for n, x in enumerate(CATALOG.names)],
)
def test_decoys_never_pass_and_mostly_fail(name):
    op, seen = CATALOG.op(name), Counter()
    for dtype in [
        each for each in FLOATS if each in accepted_dtypes(op) and op.schema.writes_values
    ]:
        for index in range(CALLS):
            for comparison in verdicts(op, valid_call(op, 0, index, dtype)):
                assert not comparison.ok, f"--dtype {dtype} --only {index}"
                seen[comparison.failed] += 1
    assert seen[True] >= seen[False]
