"""Our dtypes on TOSA 1.0's, with no loss.

Integers compute in int32, where overflow is undefined, so each value has bounds: an op that they
keep in range is emitted as it is, and any other in a form that wraps. int64 is carried as int32
only while its bounds fit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from opforge.core import dtypes, integer_bounds
from opforge.core.arrays import NUMPY_DTYPES, finfo

from ..ir.value import Bounds, Made, Shape, Value

if TYPE_CHECKING:
    from .builder import Tosa

STORED = {"int64": "int32", **dict.fromkeys(("bfloat16", *dtypes.FLOAT8), "float32")}
STORED |= {name: name.removeprefix("u") for name in dtypes.UNSIGNED}  # which keep their bits
NO_INT64 = "TOSA 1.0 has no int64, and nothing proves that these values fit int32"
_SIGN_BIT = -(2**31)


def bounds_of(value: Value) -> Bounds:
    if value.known is not None:
        return int(value.known.min()), int(value.known.max())
    return value.bounds or dtypes.integer_range(value.dtype)


def hull(values: Sequence[Value]) -> Bounds:
    return integer_bounds.hull(map(bounds_of, values))


def fits(bounds: Bounds, dtype: str = "int32") -> bool:
    return integer_bounds.within(bounds, dtypes.integer_range(dtype))


def _alias(tosa: Tosa, value: Value, dtype: str, bounds: Bounds | None = None) -> Value:
    return tosa.add(Made.ALIAS, value.shape, dtype, operands=(value,), bounds=bounds)


def _cast(tosa: Tosa, value: Value, dtype: str, bounds: Bounds | None = None) -> Value:
    return tosa.tosa("cast", [value], value.shape, dtype, bounds=bounds)


def as_int32(tosa: Tosa, index: Value) -> Value:
    """An index is in range, and so fits, by the rules of its op."""
    if index.dtype == "int64" and not fits(bounds_of(index)):
        if index.known is not None:
            return tosa.impossible(NO_INT64, index.shape, "int32")
        return _alias(tosa, index, "int32")
    return tosa.convert(index, "int32")


# Conversions


def convert(tosa: Tosa, value: Value, dtype: str) -> Value:
    """To anything but bool or float64. A narrower float is only converted to or from float32."""
    if value.dtype in dtypes.FLOAT8 or dtype in dtypes.FLOAT8:
        return _alias(
            tosa, value if dtype == "float32" else _rounded_to_float8(value, dtype), dtype
        )
    if value.dtype not in dtypes.FLOATS:
        wide = _widened(tosa, value)
        return _cast(tosa, wide, dtype) if dtype in dtypes.FLOATS else _narrowed(tosa, wide, dtype)
    if dtype == "int64":
        low, high = value.limits
        if not -(2**31) <= low <= high < 2**31:
            return tosa.impossible(NO_INT64, value.shape, dtype, value)
        bounds = min(int(low), 0), max(int(high), 0)  # NaN becomes 0
        return _alias(tosa, _truncated(tosa, value), dtype, bounds)
    if dtype in dtypes.INTEGERS:
        return _narrowed(tosa, _truncated(tosa, value), dtype)
    if "bfloat16" not in (value.dtype, dtype):
        return _cast(tosa, value, dtype)
    return _alias(tosa, _rounded_to_bfloat16(value) if dtype == "bfloat16" else value, dtype)


def limits_after(name: str, args: list[Value]) -> tuple[float, float] | None:
    """Of a float that is clamped or rounded, so that it may be known to fit an integer."""
    ends = [(float(a.known), float(a.known)) if a.is_splat else a.limits for a in args]
    if name in ("min", "max"):
        low, high = (np.min if name == "min" else np.max)(ends, 0)
        return float(low), float(high)
    if name in ("round", "floor", "ceil", "trunc"):
        return float(np.floor(ends[0][0])), float(np.ceil(ends[0][1]))
    return None


def _widened(tosa: Tosa, value: Value) -> Value:
    if value.dtype == "int32":
        return value
    bounds = bounds_of(value)
    if not fits(bounds):
        return tosa.impossible(NO_INT64, value.shape, "int32", value)
    if value.known is not None or value.widened_from is not None:
        return tosa.convert(value, "int32")
    if value.dtype == "int64":
        return _alias(tosa, value, "int32", bounds)
    if value.dtype in dtypes.UNSIGNED:
        signed = _cast(tosa, value, "int32")
        mask = signed.like(dtypes.integer_range(value.dtype)[1])
        return tosa.elementwise("bitwise_and", [signed, mask], value.shape, "int32", bounds)
    return _cast(tosa, value, "int32", bounds)


def _narrowed(tosa: Tosa, wide: Value, dtype: str) -> Value:
    if dtype == "int32":
        return wide
    bounds = bounds_of(wide) if fits(bounds_of(wide), dtype) else None
    return (_alias if dtype == "int64" else _cast)(tosa, wide, dtype, bounds)


def _truncated(tosa: Tosa, x: Value) -> Value:
    """The low 32 bits of x, truncated and saturated to int64. tosa.cast would round."""
    whole = (abs(x) < 2.0**63).choose(x.apply("trunc"), (x > 0).choose(x.like(-1), 0))
    low = whole - (whole * 2.0**-32).apply("trunc") * 2.0**32
    low = (low >= 2.0**31).choose(low - 2.0**32, (low < -(2.0**31)).choose(low + 2.0**32, low))
    return _cast(tosa, low, "int32")


def _top_digits(x: Value, digits: int) -> Value:
    """To nearest even, with no access to the bits, by Veltkamp's splitting."""
    spread = x * (2.0 ** (24 - digits) + 1)
    return spread - (spread - x)


def _whole_units(x: Value, unit: float) -> Value:
    """Rounds as to a denormal, and keeps the sign of a zero."""
    anchor = 1.5 * 2.0**23 * unit  # beside which a float32's last bit is worth the unit
    return (abs(x) <= unit / 2).choose(x * 0, (x + anchor) - anchor)


def _rounded_to_bfloat16(x: Value) -> Value:
    size = abs(x)
    is_large = size > 2.0**64  # scaled, so that the splitting cannot overflow
    top = _top_digits(is_large.choose(x * 2.0**-32, x), 8)
    normal = is_large.choose(top * 2.0**32, top)
    small = _whole_units(x, 2.0**-133)
    return (size < 2.0**-126).choose(small, size.equals(math.inf).choose(x, normal))


def _rounded_to_float8(x: Value, dtype: str) -> Value:
    row, limits = dtypes.DTYPES[dtype], finfo(NUMPY_DTYPES[dtype])
    end = row.largest if row.saturates else 2.0**limits.maxexp
    x = x.apply("max", -end).apply("min", end)
    normal = _top_digits(x, row.digits)
    if not row.saturates:
        normal = (abs(normal) > row.largest).choose(normal * math.inf, normal)
    small = _whole_units(x, float(limits.smallest_subnormal))
    return (abs(x) < float(limits.smallest_normal)).choose(small, normal)


# Integer arithmetic


def integer_op(tosa: Tosa, name: str, args: list[Value], shape: Shape, dtype: str) -> Value:
    if name == "select":
        return tosa.elementwise(name, args, shape, dtype, hull(args[1:]))
    if name == "neg":
        return 0 - args[0]
    wide = [_widened(tosa, arg) for arg in args]
    if dtype == "bool":
        return tosa.elementwise(name, wide, shape, dtype)
    if (name, dtype) == ("bare_shift_right", "int64"):
        wide[1] = wide[1].apply("min", 31)
    bounds = _bounds_after(name, bounds_of(args[0]), bounds_of(args[-1]))
    if name == "bare_shift_left" and bounds_of(args[1])[1] > 31:
        return tosa.impossible(NO_INT64, shape, dtype, *args)
    if fits(bounds) and name == "remainder":
        # It may serve a division of the same operands too, which needs its bounds.
        reach = _bounds_after("quotient", bounds_of(args[0]), bounds_of(args[1]))
        quotient = tosa.elementwise(
            "quotient", wide, shape, "int32", reach if fits(reach) else None
        )
        whole = tosa.elementwise("mul", [quotient, wide[1]], shape, "int32")
        result = tosa.elementwise("sub", [wide[0], whole], shape, "int32", bounds)
    elif fits(bounds):
        result = tosa.elementwise(name, wide, shape, "int32", bounds)
    elif dtype == "int64":
        return tosa.impossible(NO_INT64, shape, dtype, *args)
    elif name in ("add", "sub"):
        result = _wrapping(tosa, name, wide[0], wide[1], shape)
    else:  # products and shifts are defined to wrap, and no quotient of ours overflows
        result = tosa.elementwise(name, wide, shape, "int32")
    return _narrowed(tosa, result, dtype)


def _bounds_after(name: str, a: Bounds, b: Bounds) -> Bounds:
    match name:
        case "add" | "sub" | "mul" | "bit_and" | "bit_or" | "bit_xor" | "bit_not":
            return integer_bounds.unwrapped(name, a, b)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "bare_shift_left":
            return min(a[0], 0) << min(b[1], 63), max(a[1], 0) << min(b[1], 63)
        case "bare_shift_right_logical" if a[0] < 0:
            return (0, (2**32 - 1) >> b[0]) if b[0] > 0 else (a[0], 2**31 - 1)
        case "quotient" if b[0] < 0:
            return -max(map(abs, a)), max(map(abs, a))
        case "quotient" if b[0] > 0:
            return -(max(-a[0], 0) // b[0]), max(a[1], 0) // b[0]
        case "remainder":
            most = max(*map(abs, b), 1) - 1
            return max(min(a[0], 0), -most), min(max(a[1], 0), most)
        case "bare_shift_right" if b[0] > 0:
            return min(a[0], 0) >> b[0], max(a[1], 0) >> b[0]
    return min(a[0], 0), max(a[1], 0)  # whatever else moves toward 0


def _wrapping(tosa: Tosa, name: str, a: Value, b: Value, shape: Shape) -> Value:
    """A sum of unlike signs cannot overflow, nor a difference of like ones. So the sign bit of `a`
    is flipped where that is needed, and flipped back in the result."""

    def op(name: str, *args: Value) -> Value:
        return tosa.elementwise(name, list(args), shape, "int32")

    unlike = op("bitwise_xor", a, b)
    flip = op(
        "bitwise_and", op("bitwise_not", unlike) if name == "add" else unlike, a.like(_SIGN_BIT)
    )
    return op("bitwise_xor", op(name, op("bitwise_xor", a, flip), b), flip)


def integer_reduction(tosa: Tosa, reducer: str, value: Value, dim: int) -> Value:
    count = value.shape[dim]
    if reducer == "prod":  # tosa.reduce_product takes only floats
        while (count := value.shape[dim]) > 1:
            half = count // 2
            pairs = tosa.slice(value, dim, 0, half) * tosa.slice(value, dim, half, half)
            value = tosa.concat([pairs, tosa.slice(value, dim, 2 * half, count % 2)], dim)
        return value
    wide, (low, high) = _widened(tosa, value), bounds_of(value)
    bounds = (low * count, high * count) if reducer == "sum" else (low, high)
    if fits(bounds):
        return _narrowed(tosa, tosa.reduction(reducer, wide, dim, bounds), value.dtype)
    if value.dtype == "int64":
        return tosa.impossible(NO_INT64, tosa.reduction("sum", wide, dim).shape, "int64", value)
    # Sums come here in blocks short enough that the sum of each half of the bits fits.
    lower, upper = (
        tosa.reduction(
            "sum", tosa.elementwise(name, [wide, wide.like(n)], wide.shape, "int32"), dim
        )
        for name, n in (("bitwise_and", 0xFFFF), ("logical_right_shift", 16))
    )
    return _narrowed(tosa, upper * 2**16 + lower, value.dtype)
