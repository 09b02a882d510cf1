"""Rare functions of elements. Their steps are fused, so each still makes one pass."""

from __future__ import annotations

import math
from typing import Any

from opforge.core.tensor import Tensor

from .table import Call, Steps, decomposes, widened


@decomposes("signbit")
def _signbit(call: Call, self: Tensor) -> Any:
    return call("lt.Scalar", call("copysign.Tensor", 1, self), 0)


@decomposes("round.decimals")
def _round(call: Call, self: Tensor, decimals: int) -> Any:
    there, back = ("mul.Scalar", "div.Scalar")[:: 1 if decimals >= 0 else -1]
    power = 10.0 ** abs(decimals)
    rounded = call(back, call("round", call(there, widened(call, self), power)), power)
    return call("_to_copy", rounded, dtype=self.dtype)


@decomposes("frexp.Tensor")
def _frexp(call: Call, self: Tensor) -> list[Any]:
    """A binary search for the exponent, in exact multiplications. Denormals take one more step."""
    t = Steps(call)
    x = widened(call, self)
    is_ordinary = t.logical_and(t.ne(x, 0), t.lt(t.abs(x), math.inf))
    exponent = t.full_like(x, 0)
    shifts = [1 << bit for bit in range(9 if x.dtype == "float64" else 6, -1, -1)]
    for shift in (shifts[0], *shifts):
        size = t.abs(x)
        is_large = t.ge(size, 2.0**shift)
        is_small = t.lt(size, 2.0**-shift)
        for moves, by in ((is_large, shift), (is_small, -shift)):
            x = t.where(moves, t.mul(x, 2.0**-by), x)
            exponent = t.add(exponent, moves, alpha=by)
    is_above = t.ge(t.abs(x), 1)
    mantissa = t.where(is_above, t.mul(x, 0.5), x)
    exponent = t.where(is_ordinary, t.add(exponent, is_above), 0)
    return [call("_to_copy", mantissa, dtype=self.dtype), call("_to_copy", exponent, dtype="int32")]


@decomposes("special_i1")
def _bessel(call: Call, self: Tensor) -> Any:
    """The growth comes in two factors, since it overflows before the result does."""
    t = Steps(call)
    x = widened(call, self)
    root = t.exp(t.mul(t.abs(x), 0.5))
    grown = t.mul(t.mul(t.special_i1e(x), root), root)
    return t.where(t.isinf(x), x, grown)
