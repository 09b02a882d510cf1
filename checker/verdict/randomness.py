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


def _distributed_as(
    law: str, out: Array, inside: Array, below: Callable[[Array], Array]
) -> Comparison:
    """Kolmogorov and Smirnov's test. `below` is the distribution function."""
    x = widen(out).ravel()
    if not inside.all():
        return Comparison(f"out holds {x[np.argmin(inside)]:g}, but must be {law}", np.inf)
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


_BY_NAME = {"aten::rand": _uniform, "aten::randn": _normal, "aten::native_dropout": _dropout}
