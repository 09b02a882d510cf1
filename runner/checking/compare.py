"""Whether results are right, and by how much they miss.

Integers, bools and moved elements must be equal. A computed float may be off by `ULPS` units in
the last place of the precision it was computed in, counted on the larger of its own size and its
magnitude (the scale of what was summed or cancelled). 16-bit floats are computed in float32, and
get one unit of their own for the final rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array, describe
from ..bfloat16 import finfo
from .guards import poison_for

# A maths function may miss by 4, the reference rounds too, and a formula has a few more steps.
ULPS = 6


@dataclass(frozen=True)
class Comparison:
    problem: str | None = None  # the first one found
    largest_error: float = 0.0  # absolute; infinite where only one side is finite and that is wrong
    reason: str | None = None  # what was allowed for the first wrong element, and why

    @property
    def ok(self) -> bool:
        return self.problem is None


def compare(
    got: Sequence[Array],
    expected: Sequence[Array],
    *,
    magnitudes: Sequence[Array | None] | None = None,
    exact: bool = False,
    values: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    stepwise: bool = False,
    names: Sequence[str] | None = None,
) -> Comparison:
    """Compares shapes and dtypes and, unless `values` is false, elements.

    `rtol` or `atol` replace every other allowance. `stepwise` is for a side that rounds to a
    16-bit result's dtype after each step, as NumPy and parts of PyTorch do.
    """
    if len(got) != len(expected):
        return Comparison(f"{len(got)} results, expected {len(expected)}", np.inf)
    names = names or (["out"] if len(got) == 1 else [f"out{i}" for i in range(len(got))])
    problem, reason, largest = None, None, 0.0
    for name, ours, theirs, magnitude in zip(
        names, got, expected, magnitudes or [None] * len(got), strict=True
    ):
        if not isinstance(ours, np.ndarray):
            return Comparison(f"{name} is a {type(ours).__name__}, expected an ndarray", np.inf)
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return Comparison(f"{name} is {describe(ours)}, expected {describe(theirs)}", np.inf)
        if not values or same_bits(ours, theirs):
            continue
        ours, theirs = _as_real(ours), _as_real(theirs)
        with np.errstate(all="ignore"):
            error = _distance(ours, theirs)
            if rtol is not None or atol is not None:
                size = np.abs(theirs.astype(np.float64))
                allowed = (atol or 0) + (rtol or 0) * np.where(np.isfinite(size), size, 0)
                wrong = (error > allowed) | np.isinf(error)
            else:
                wrong = _wrong(ours, theirs, error, magnitude, exact, stepwise)
        largest = max(largest, float(np.max(error, where=wrong | np.isfinite(error), initial=0)))
        if problem is None and wrong.any():
            at = np.unravel_index(np.argmax(wrong), wrong.shape)
            problem = _first_wrong(name, ours, theirs, wrong, at)
            if rtol is None and atol is None:
                reason = _reason(theirs, at, magnitude, exact, stepwise)
    return Comparison(problem, largest, reason)


def right_elements(
    got: Array, expected: Array, magnitude: Array | None, *, exact: bool, stepwise: bool
) -> Array:
    """Where `compare` would accept `got`, which has the expected shape and dtype."""
    ours, theirs = _as_real(got), _as_real(expected)
    with np.errstate(all="ignore"):
        wrong = _wrong(ours, theirs, _distance(ours, theirs), magnitude, exact, stepwise)
    return np.asarray(~(wrong.any(-1) if got.dtype.kind == "c" else wrong))


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype:
        return False
    a, b = _as_real(a), _as_real(b)
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def _as_real(array: Array) -> Array:
    """A complex number's two parts are judged apart, along a last dim."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _wrong(
    got: Array, expected: Array, error: Array, magnitude: Array | None, exact: bool, stepwise: bool
) -> Array:
    if got.dtype.kind in "biu":
        return np.asarray(error > 0)
    if exact:
        other_zero = (expected == 0) & (np.signbit(got) != np.signbit(expected))
        return np.asarray((error > 0) | other_zero)
    return np.asarray(~_within_rounding(got, expected, error, magnitude, stepwise))


def float_limits(dtype: np.dtype[Any]) -> Any:
    """np.finfo, for bfloat16 too."""
    return finfo(dtype)


def _distance(got: Array, expected: Array) -> Array:
    """|got - expected| as float64: 0 for two NaNs, infinite for one."""
    if got.dtype.kind == "b":  # as bytes, since C can leave a mask of 255 where 1 belongs
        got, expected = got.view(np.uint8), expected.view(np.uint8)
    if got.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        high, low = np.maximum(got, expected), np.minimum(got, expected)
        return np.asarray(high.astype(np.uint64) - low.astype(np.uint64), np.float64)
    a, b = got.astype(np.float64), expected.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _working_limits(dtype: np.dtype[Any], stepwise: bool) -> Any:
    return np.finfo(np.float32) if dtype.itemsize < 4 and not stepwise else float_limits(dtype)


def _allowance(size: Any, scale: Any, dtype: np.dtype[Any], stepwise: bool) -> Any:
    stored, working = float_limits(dtype), _working_limits(dtype, stepwise)
    allowed = ULPS * float(working.eps) * np.maximum(size, scale)
    if working.bits > stored.bits:
        allowed += float(stored.eps) * size
    # Hardware and fast exponentials flush denormals to zero.
    return allowed + max(float(working.tiny), float(stored.smallest_subnormal))


def _within_rounding(
    got: Array, expected: Array, error: Array, magnitude: Array | None, stepwise: bool
) -> Array:
    # Just past the largest float lies infinity, and rounding may fall on either side.
    highest = float(float_limits(got.dtype).max)
    a, b = (np.clip(x.astype(np.float64), -highest, highest) for x in (got, expected))
    scale = np.nan_to_num(0.0 if magnitude is None else magnitude, nan=np.inf, posinf=np.inf)
    allowed = _allowance(np.abs(b), scale, got.dtype, stepwise)

    # Where a step may overflow, the order of the steps decides between a number, inf and NaN.
    largest = float(_working_limits(got.dtype, stepwise).max)
    overflowed = (scale >= largest) & (~np.isfinite(got) | np.isinf(scale))
    return np.asarray((error == 0) | (np.abs(a - b) <= allowed) | overflowed)


def _first_wrong(name: str, got: Array, expected: Array, wrong: Array, at: tuple[Any, ...]) -> str:
    place = f"{name}[{','.join(map(str, at))}]" if at else name
    shown = str(got[at])
    if got.dtype.kind == "b" and (byte := got.view(np.uint8)[at]) > 1:
        shown = f"the byte {byte}"
    count = np.count_nonzero(wrong)
    problem = f"{count} of {wrong.size} wrong; {place} is {shown}, expected {expected[at]!s}"
    # One byte of an integer is too likely to be poison by chance.
    is_poison = set(got[(*at, ...)].tobytes()) == {poison_for(got.dtype)}
    if is_poison and (got.itemsize > 1 or got.dtype.kind == "b"):
        problem += " (that is poison: never written, or read from outside a tensor)"
    return problem


def _reason(
    expected: Array, at: tuple[Any, ...], magnitude: Array | None, exact: bool, stepwise: bool
) -> str:
    if expected.dtype.kind in "biu":
        return "integers and bools must be equal"
    if exact:
        return "this op's floats have one right value"
    size = abs(float(expected[at]))
    if not np.isfinite(size):
        return "NaN and the infinities must match"
    scale = 0.0 if magnitude is None else float(np.broadcast_to(magnitude, expected.shape)[at])
    allowed = _allowance(size, scale, expected.dtype, stepwise)
    basis = f"{scale:.3g}, the size of what was summed or cancelled" if scale > size else "itself"
    return f"rounding explains at most {allowed:.3g}: {ULPS} ulp of {basis}"
