"""What the checker allows an `indexed` or a `scan` op, and what it does not."""

from pathlib import Path

import numpy as np
import pytest

from opforge.checker.bench.work import flops_of
from opforge.checker.traits import is_exact
from opforge.checker.verdict.call_verdict import compare_call
from opforge.checker.verdict.oracle import Oracle
from opforge.core.binding import bind
from opforge.runner.backends import get_backend
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog(Path(__file__).parents[1] / "examples" / "kernels.yaml")


def verdict(name, args, change):
    op = CATALOG.op(f"acme::{name}")
    oracle, arguments = Oracle(op, get_backend("reference"), False), bind(op.schema, args, {})
    got = dict(zip(op.schema.results, oracle.answer(arguments), strict=True))
    got[op.schema.results[0]] = change(got[op.schema.results[0]])
    return compare_call(oracle, arguments, got, flushes=False).comparison


def test_only_pure_moves_are_exact():
    exact = {op.schema.short_name for op in CATALOG.select(["acme::*"]) if is_exact(op)}
    assert exact == {"jagged_to_padded", "update_cache_"}
    args = np.float32([[1.5]]), np.array([0, 1]), 1
    assert verdict("jagged_to_padded", args, lambda x: np.nextafter(x, np.float32(2))).failed


def test_a_tie_may_go_either_way_only_after_an_inexact_step():
    inexact, exact = (np.float32([[3e38, 1.5e38]]),), (np.float32([[127, 62.5]]),)
    for answer in (63, 64):
        assert verdict("quantize_per_token", inexact, lambda q, n=answer: np.int8([[127, n]])).ok
    assert verdict("quantize_per_token", inexact, lambda q: np.int8([[127, 62]])).failed
    assert verdict("quantize_per_token", exact, lambda q: np.int8([[127, 63]])).failed


@pytest.mark.parametrize("factor", [0, 0.9, np.nan])
def test_wrong_results_fail(factor):
    a, b = np.random.default_rng(0).standard_normal((2, 3, 500), np.float32)
    bag = a, np.array([0, 2, 2, 1]), np.array([0, 3, 4])
    for name, args in [("linear_recurrence", (a, b)), ("embedding_bag", bag)]:
        assert verdict(name, args, lambda x: x * np.float32(factor)).failed


def test_a_state_that_overflows_float32_is_inconclusive():
    args = np.float32([1, 1e30, 1e-30]), np.float32([1e30, 0, 0])
    comparison = verdict("linear_recurrence", args, lambda x: np.float32([1e30, np.inf, np.inf]))
    assert not comparison.failed
    assert "overflow" in comparison.doubt


def test_a_contraction_counts_its_multiplications():
    op = CATALOG.op("acme::int4_linear")
    args = np.ones((3, 64), np.float32), np.ones((5, 32), np.uint8), np.ones((5, 2), np.float32)
    arguments = bind(op.schema, args, {})
    assert flops_of(op, arguments, op.plan(arguments)) == 2 * 3 * 5 * 64


def test_a_fraction_that_is_moved_into_bools_is_true():
    op = CATALOG.op("acme::jagged_to_padded")
    arguments = bind(op.schema, (np.zeros((1, 1), bool), np.array([0, 1]), 2, 0.1), {})
    assert get_backend("cpu").run(op, arguments).ravel().tolist() == [False, True]
