"""Ranks, bins, running extremes and random draws, on answers that need no reference."""

import itertools

import numpy as np
import pytest
from every_backend import each_backend

import opforge
from opforge.checker.verdict.randomness import compare_random
from opforge.runner.catalog import load_catalog

backend = each_backend()
RNG = np.random.default_rng(0)
NAN, INF = np.nan, np.inf


def f32(*items):
    return np.array(items, np.float32)


def same(got, *expected):
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_ranks_with_ties_and_nan(backend):
    x = f32([3, 1, 3, 1, 2, 3], [NAN, 5, NAN, 4, 7, 6], [NAN] * 6)
    same(opforge.call("median.dim", x, 1, backend=backend), [2, NAN, NAN], [4, 0, 0])
    same(opforge.call("nanmedian.dim", x, 1, backend=backend), [2, 5, NAN], [4, 1, 0])
    same(opforge.call("kthvalue", x, 5, backend=backend), [3, NAN, NAN], [2, 0, 4])
    same(opforge.call("mode", x, backend=backend), [3, 4, NAN], [5, 3, 0])


def test_running_extremes_of_a_long_row(backend):
    x = (np.arange(700) / 9 + RNG.integers(0, 9, 700)).round().astype(np.float32)
    values, places = opforge.call("cummax", x, 0, backend=backend)
    same(values, np.maximum.accumulate(x))
    same(places, [i - np.argmax(x[i::-1]) for i in range(700)])
    signs = RNG.choice(f32(-1, 1), 700)
    same(opforge.call("cumprod", signs, 0, backend=backend), np.cumprod(signs))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_agrees_with_numpy(backend, side):
    table, keys = RNG.integers(0, 30, 45).astype(np.float32), np.arange(-1, 32, dtype=np.float32)
    order = np.argsort(table)
    found = opforge.call("searchsorted", table, keys, side=side, sorter=order, backend=backend)
    same(found, np.searchsorted(table, keys, side, order))


def test_large_integers_are_searched_exactly():
    table = 2**60 + np.arange(5)
    same(opforge.call("searchsorted", table, table), range(5))


def test_histc_where_its_steps_would_overflow_or_vanish():
    same(opforge.call("histc", f32(-3e38, -1e38, 1e38, 2e38, 3e38), 4), [1, 1, 1, 2])
    same(opforge.call("histc", f32(1e30, 1e30), 3), [0, 2, 0])
    same(opforge.call("histc", f32(0, 1, 2, NAN, INF, -1), 2, 0, 2), [1, 2])
    with pytest.raises(opforge.OpError, match="needs a min and a max"):
        opforge.call("histc", f32(0, INF))


def test_bincount_finds_a_late_largest_bin(backend):
    bins = np.append(RNG.integers(0, 9, 5000), [40, 3])
    same(opforge.call("bincount", bins.astype(np.int32), backend=backend), np.bincount(bins))


def test_a_seed_draws_the_same_on_every_backend(backend):
    weights = f32([0, 2, 0, 1, 5], [1, 1, 1, 1, 0])
    calls = [
        ("randperm", 9000),
        ("randint.low", -3, 1000, [70]),
        ("multinomial", weights, 20, True),
    ]
    for call in calls:
        drawn = opforge.call(*call, seed=5, backend=backend)
        same(drawn, opforge.call(*call, seed=5, backend="reference"))


def test_every_order_is_as_likely():
    orders = [tuple(opforge.call("randperm", 3, seed=seed)) for seed in range(6000)]
    assert all(850 < orders.count(order) < 1150 for order in itertools.permutations(range(3)))


def test_draws_without_replacement_follow_the_weights_that_are_left():
    drawn = opforge.call("multinomial", np.tile(f32(1, 0, 3, 4), (20_000, 1)), 2, seed=1)
    for pair, chance in {(0, 2): 3 / 56, (3, 2): 3 / 8, (2, 3): 3 / 10, (0, 0): 0}.items():
        assert abs((drawn == pair).all(1).mean() - chance) < 0.015
    assert 1 not in drawn


@pytest.mark.parametrize("row", [(1, -1), (1, NAN), (1, INF), (0, 0)])
def test_weights_that_give_no_chances_are_refused(row):
    with pytest.raises(opforge.OpError, match="weight"):
        opforge.call("multinomial", f32((1, 1), row), 1)


MANY = np.zeros(20_000, np.float32)


@pytest.mark.parametrize(
    ("call", "spoil"),
    [
        (("exponential", MANY, 2.0), lambda x: x * 1.2),
        (("bernoulli.p", MANY, 0.3), lambda x: 1 - x),
        (("randint.low", -5, 2**40, [20_000]), lambda x: x // 2),
        (("randint.low", 0, 6, [20_000]), lambda x: x + 1),
        (("randperm", 50), lambda x: x % 49),
        (("multinomial", f32(1, 0, 3, 4), 20_000, True), lambda x: np.minimum(x, 2)),
    ],
)
def test_the_distribution_is_right_and_a_wrong_one_fails(call, spoil):
    op, arguments = load_catalog().resolve(call[0], call[1:], {"seed": 3})
    drawn = opforge.call(*call, seed=3)
    assert not compare_random(op, arguments, [drawn], [drawn]).failed
    assert compare_random(op, arguments, [spoil(drawn)], [drawn]).failed
