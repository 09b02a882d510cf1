"""Reals as integers in TOSA, which has no int64 for an arbitrary one to become."""

from __future__ import annotations

import math

from opforge.core import dtypes
from opforge.core.expr import Apply, Expr, Number, Uniform

from .arrays import ROUNDINGS
from .fields import Field, apply
from .frames import Frame

LIMIT = 2**30


def truncated(real: Field, node: Expr, frame: Frame, *, may_saturate: bool) -> Field:
    """By way of int32 if the formula clamps it, or if all values beyond LIMIT are alike."""
    builder = frame.builder
    if builder.has_int64 or real.value.dtype not in dtypes.FLOATS:
        return real.converted("int64")
    low, high = _bounds(node, frame)
    if -LIMIT / 2 <= low <= high <= LIMIT / 2:
        # NaN becomes 0, and the ends were rounded to the compute dtype.
        ends = math.floor(min(low, 0) * 1.001), math.ceil(max(high, 0) * 1.001)
    elif may_saturate:
        real, ends = apply("min", apply("max", real, -LIMIT), LIMIT), (-LIMIT, LIMIT)
    else:
        return real.converted("int64")
    whole = real.converted("int32")
    return Field(builder.clamp_index(whole.value, *ends), whole.axes).converted("int64")


def _bounds(node: Expr, frame: Frame) -> tuple[float, float]:
    """Besides, it may be NaN."""
    match node:
        case Number(value):
            return value, value
        case Uniform(name):
            return frame.arrays.operands[name], frame.arrays.operands[name]
        case Apply("real", (whole,)):
            return frame.bounds(whole)
        case Apply(name, (operand,)) if name in ROUNDINGS:
            low, high = _bounds(operand, frame)
            return low - 1, high + 1
        case Apply("min" | "max" | "select" as name, (*_, left, right)):
            lows, highs = zip(_bounds(left, frame), _bounds(right, frame), strict=True)
            return (max if name == "max" else min)(lows), (min if name == "min" else max)(highs)
    return -math.inf, math.inf
