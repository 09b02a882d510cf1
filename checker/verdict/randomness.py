"""Another generator gives other numbers, so only their range and distribution can be tested."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.runner.references.numbers import convert, widen

from .bounds import is_half, rounded_at_each_step, rounded_once
from .compare import Comparison, compare

_DOUBT = "its random numbers are its own, so they cannot be compared one by one"
_FALSE_ALARMS = 1e-12  # the chance that a sound generator fails one call
_FARTHEST_NORMAL = 10.0


def compare_random(
    op: OpDef, arguments: Arguments, got: list[Array], expected: list[Array]
) -> Comparison:
    """`got` has the expected shapes and dtypes."""
    test = _BY_NAME.get(op.schema.name)
    if test is None or got[0].size == 0:
        return Comparison(doubt=_DOUBT)
    return test(arguments, got, expected)


def _uniform(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    x = widen(got[0]).ravel()
    return _distributed_as("uniform in [0, 1)", got[0], (x >= 0) & (x < 1), lambda ranked: ranked)


def _normal(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    def below(ranked: Array) -> Array:
        return np.array([math.erfc(-each / math.sqrt(2)) / 2 for each in ranked])

    inside = np.abs(widen(got[0]).ravel()) < _FARTHEST_NORMAL
    return _distributed_as("standard normal", got[0], inside, below)


def _exponential(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    rate, x = arguments["lambd"], widen(got[0]).ravel()
    if not 2.0**-10 <= rate <= 2.0**10:  # the dtype's range may then decide
        return Comparison(doubt=_DOUBT)
    law = f"exponential at a rate of {rate:g}"
    return _distributed_as(law, got[0], (x >= 0) & (x < np.inf), lambda y: -np.expm1(-rate * y))


def _whole(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    low, high, x = arguments["low"], arguments["high"], widen(got[0]).ravel()
    if not (inside := (low <= x) & (x < high) & (x % 1 == 0)).all():
        return _impossible(x[np.argmin(inside)], f"a whole number from {low} to {high - 1}")
    # PyTorch takes a remainder of 32 or 64 bits, which favours the low end of a wide range.
    lean = (high - low) / (2**32 if high - low < 2**28 else 2**64)
    return _with_shares(np.sort(x - low), high - low, lambda k: (k + 1) / (high - low), lean)


def _coins(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    p, x = arguments["p"], got[0].astype(np.float64).ravel()
    if not (inside := ((x == 0) & (p < 1)) | ((x == 1) & (p > 0))).all():
        return _impossible(x[np.argmin(inside)], f"1 with a chance of {p:g}, and otherwise 0")
    return _with_shares(np.sort(x), 1, lambda _: 1 - p)


def _permutation(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    if (np.sort(widen(got[0])) != np.arange(got[0].size)).any():
        return Comparison(f"out must hold each number below {got[0].size} once", np.inf)
    return Comparison(doubt=_DOUBT)


def _draws(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    weights = np.atleast_2d(widen(np.asarray(arguments["self"])))
    for row, drawn in zip(weights, np.atleast_2d(got[0]), strict=True):
        may_run_out = not arguments["replacement"] and drawn.size > np.count_nonzero(row)
        if not (inside := np.isin(drawn, np.flatnonzero((row > 0) | may_run_out))).all():
            return _impossible(drawn[np.argmin(inside)], "the position of a weight above 0")
        if not arguments["replacement"] and np.unique(drawn).size < drawn.size:
            return Comparison("out holds a position twice in one row, without replacement", np.inf)
        totals = np.cumsum(row / row.max())
        shares = (totals / totals[-1]).__getitem__
        if (
            arguments["replacement"]
            and (found := _with_shares(np.sort(drawn), row.size, shares)).failed
        ):
            return found
    return Comparison(doubt=_DOUBT)


def _impossible(value: float, law: str) -> Comparison:
    return Comparison(f"out holds {value:g}, but must be {law}", np.inf)


def _with_shares(
    ranked: Array, count: int, up_to: Callable[[int], float], lean: float = 0
) -> Comparison:
    """Of whole numbers from 0, at a few below `count`. `up_to` is their distribution function."""
    for k in sorted({count * eighths // 8 for eighths in range(8)}):
        share = np.searchsorted(ranked, k, "right") / ranked.size
        if abs(share - up_to(k)) > _chance_gap(ranked.size) + lean:
            gap = f"{share:.3g} of it is among its {k + 1} lowest values, expected {up_to(k):.3g}"
            return Comparison(f"out has the wrong distribution: {gap}", np.inf)
    return Comparison(doubt=_DOUBT)


def _distributed_as(
    law: str, out: Array, inside: Array, below: Callable[[Array], Array]
) -> Comparison:
    """Kolmogorov and Smirnov's test. `below` is the distribution function."""
    x = widen(out).ravel()
    if not inside.all():
        return _impossible(x[np.argmin(inside)], law)
    gap = np.abs(below(np.sort(x)) - (np.arange(x.size) + 0.5) / x.size).max()
    if gap > _chance_gap(x.size) + 2 * float(finfo(out.dtype).eps):
        return Comparison(f"out is not {law}: its distribution is off by {gap:.2g}", np.inf)
    return Comparison(doubt=_DOUBT)


def _dropout(arguments: Arguments, got: list[Array], expected: list[Array]) -> Comparison:
    """Given its mask, the result has one answer."""
    (out, mask), p, source = got, arguments["p"], arguments["input"]
    if arguments["train"] is False or p in (0, 1):
        return compare(got, expected, names=["out", "mask"])
    if abs((kept := np.mean(mask != 0)) - (1 - p)) > _chance_gap(mask.size):
        return Comparison(f"mask keeps {kept:.3g} of the elements, expected {1 - p:.3g}", np.inf)
    centre = np.asarray(widen(np.asarray(source)) * (mask != 0) / (1 - p))
    right = convert(centre, out.dtype)
    bound = rounded_once(right, centre=centre)
    if is_half(out.dtype):
        bound = rounded_at_each_step(bound, right, None, groups=1)
    comparison = compare([out], [right], bounds=[bound])
    return comparison if comparison.failed else replace(comparison, doubt=_DOUBT)


def _chance_gap(count: int) -> float:
    """How far a share of `count` draws can be from its probability, by Hoeffding's inequality."""
    return math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * count))


_BY_NAME = {
    "aten::rand": _uniform,
    "aten::randn": _normal,
    "aten::native_dropout": _dropout,
    "aten::exponential": _exponential,
    "aten::randint.low": _whole,
    "aten::bernoulli.p": _coins,
    "aten::randperm": _permutation,
    "aten::multinomial": _draws,
}
