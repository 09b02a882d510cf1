"""How far a computed float may lie from the right answer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.dtypes import FLOAT8, NARROW_FLOATS

# A maths function may miss by 4, the reference rounds too, and a formula has a few more steps.
ULPS = 6
# In units of a 16-bit float: eight roundings that all go one way.
STEP_ULPS = 4


@dataclass(frozen=True)
class Bound:
    """Of one result. The limits on the whole tensor count each error as a share of `allowed`."""

    allowed: Array  # absolute, by element
    centre: Array | None = None  # the answer before it was rounded, to measure errors from
    rms: float | None = None
    bias: float | None = None  # the mean error, taken as positive away from zero
    overflows: Array | bool = False  # where a step may overflow, and leave infinity or NaN
    basis: str = ""  # of `allowed`, for messages

    def accepting(self, mask: Array | bool, got: Array) -> Bound:
        """With `got` as the answer wherever `mask` is true."""
        if self.centre is None:
            return self
        return replace(self, centre=np.where(mask, got.astype(np.float64), self.centre))


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in NARROW_FLOATS


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it has 8 or 16 bits, and is rounded from float32."""
    return dtype.type.__name__ in NARROW_FLOATS + FLOAT8


def working_limits(dtype: np.dtype[Any]) -> Any:
    """Of the precision that a result of this dtype is computed in."""
    return finfo(np.float32 if is_narrow(dtype) else dtype)


def rounding_error(eps: float, size: Any, scale: Any, ulps: float = ULPS) -> Array:
    """The tolerance formula: so many ulps of a value, or of its error scale if that is larger."""
    return np.asarray(ulps * eps * np.maximum(size, scale))


def last_place(size: Array, dtype: np.dtype[Any]) -> Array:
    """One ulp, and what flushing a denormal to zero may cost."""
    return np.asarray(float(finfo(dtype).eps) * size + _underflow(dtype))


def spacing(size: Array, limits: Any) -> Array:
    """The gap between floats of that size."""
    _, exponent = np.frexp(np.clip(size, float(limits.smallest_normal), float(limits.max)))
    return np.asarray(np.ldexp(float(limits.eps), exponent - 1))


def rounded_once(expected: Array, scale: Array | None = None, centre: Array | None = None) -> Bound:
    """For a kernel that computes in float32 or wider, and then rounds to the result's dtype.

    `scale` is the size of what was summed or cancelled. A narrower result gets half a unit from
    `centre`, or without one a whole unit, since `expected` was rounded too.
    """
    stored, working = finfo(expected.dtype), working_limits(expected.dtype)
    size, scale = _size(expected, centre), _known(scale)
    # Hardware and fast exponentials flush denormals to zero.
    allowed = rounding_error(float(working.eps), size, scale) + float(working.tiny)
    basis = f"{ULPS} ulp of " + ("what was summed or cancelled" if scale.any() else "itself")
    if is_narrow(expected.dtype):
        allowed = allowed + spacing(size + allowed, stored) * (1 if centre is None else 0.5)
        basis = f"one rounding to {8 * expected.itemsize} bits, after {basis} in float32"
    return Bound(np.asarray(allowed), centre, overflows=scale >= float(working.max), basis=basis)


def rounded_at_each_step(once: Bound, expected: Array, scale: Array | None, groups: int) -> Bound:
    """For a kernel that keeps sums in float32, but may round every other step to 16 bits.

    `scale` is the size of what those steps round. Most errors are far smaller than the worst, and
    of either sign, unless elements share a rounding, such as that of their row's mean. `groups`
    counts the parts of the result that share none.
    """
    stored = finfo(expected.dtype)
    size, scale, eps = _size(expected, once.centre), _known(scale), float(stored.eps)
    step = rounding_error(eps, size, scale, ulps=1) + float(stored.smallest_subnormal)
    allowed = np.asarray(np.maximum(once.allowed, STEP_ULPS * step))
    distinct = distinct_values(expected)
    chance, shared = 1 / math.sqrt(distinct), 1 / math.sqrt(max(min(groups, distinct), 1))
    counted = in_statistics(expected.astype(np.float64), allowed)
    sharpness = float(np.mean(eps * size / allowed, where=counted)) if counted.any() else 0
    return Bound(
        allowed,
        once.centre,
        rms=0.2 + 0.3 * shared + chance,
        # A rounded constant leans every element one way, and each group has its own lean.
        bias=(0.5 + 1.5 * shared) * sharpness + 1 / 16 + chance,
        overflows=once.overflows | (scale >= float(stored.max)),
        basis="a rounding to 16 bits at each step",
    )


def in_statistics(centre: Array, allowed: Array) -> Array:
    """Zeros and NaN are exact, so many of them would hide the errors of the rest."""
    return np.asarray(np.isfinite(centre) & (centre != 0) & np.isfinite(allowed) & (allowed > 0))


def distinct_values(array: Array) -> int:
    """At least 1. Equal values are rounded alike, so their errors do not average out."""
    sample = array.reshape(-1)[:: 1 + array.size // 2**16]
    return max(np.unique(sample.astype(np.float32)).size, 1)


def as_tolerances(expected: Array, scale: Array | None) -> tuple[float, float]:
    """`rounded_once` as one rtol and one atol, with the largest scale standing for all."""
    dtype, eps = expected.dtype, float(working_limits(expected.dtype).eps)
    largest = float(np.max(scale, where=np.isfinite(scale), initial=0)) if scale is not None else 0
    rtol = float(rounding_error(eps, 1, 0)) + float(finfo(dtype).eps) * is_narrow(dtype)
    return rtol, float(rounding_error(eps, 0, largest)) + _underflow(dtype)


def _underflow(dtype: np.dtype[Any]) -> float:
    return max(float(working_limits(dtype).tiny), float(finfo(dtype).smallest_subnormal))


def _size(expected: Array, centre: Array | None) -> Array:
    size = np.abs(expected.astype(np.float64) if centre is None else centre)
    return np.asarray(np.fmin(size, float(finfo(expected.dtype).max)))


def _known(scale: Array | None) -> Array:
    """A scale that came out as NaN says nothing, and so allows nothing."""
    return np.zeros(()) if scale is None else np.asarray(np.fmax(scale, 0))
