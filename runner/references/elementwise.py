"""Arithmetic on pairs of elements."""

from __future__ import annotations

import numpy as np

from .error_scales import size_of
from .numbers import (
    Array,
    DType,
    Scalar,
    convert,
    float_or_default,
    in_common_dtype,
    is_float,
    operand,
    promote,
    rounded,
    widen,
    working_dtype,
)
from .table import reference

Operand = Array | Scalar


def _two_terms(self: Operand, other: Operand, alpha: Scalar) -> list[Array]:
    return [size_of(self) + size_of(alpha) * size_of(other)]


@reference("add.Tensor", "add.Scalar", error_scale=_two_terms)
def add(self: Array, other: Operand, alpha: Scalar) -> Array:
    dtype = promote(self, other)
    return rounded(operand(self, dtype) + operand(alpha, dtype) * operand(other, dtype), dtype)


@reference("sub.Tensor", "sub.Scalar", error_scale=_two_terms)
def sub(self: Operand, other: Operand, alpha: Scalar) -> Array:
    dtype = promote(self, other)
    return rounded(operand(self, dtype) - operand(alpha, dtype) * operand(other, dtype), dtype)


@reference("rsub.Scalar", error_scale=lambda self, other, alpha: _two_terms(other, self, alpha))
def rsub(self: Array, other: Scalar, alpha: Scalar) -> Array:
    return sub(other, self, alpha)


@reference("mul.Tensor", "mul.Scalar")
def mul(self: Array, other: Operand) -> Array:
    dtype = promote(self, other)
    return rounded(operand(self, dtype) * operand(other, dtype), dtype)


@reference("div.Tensor", "div.Scalar")
def divide(self: Array, other: Operand) -> Array:
    dtype = float_or_default(promote(self, other))
    return rounded(operand(self, dtype) / operand(other, dtype), dtype)


def _dividend_and_divisor(self: Array, other: Operand, dtype: DType) -> tuple[Array, Array]:
    """Not widened: a rounded quotient jumps, so the precision of its steps is part of its meaning.

    16-bit floats are divided in float32. A 0-d operand is not rounded to 16 bits on the way,
    though PyTorch does that to a dividend.
    """
    working = working_dtype(dtype)
    return convert(operand(self, dtype), working), convert(operand(other, dtype), working)


@reference("floor_divide")
def floor_divide(self: Array, other: Operand) -> Array:
    """NumPy and PyTorch both take Python's steps, from the exact remainder: 1.0 // 0.1 is 9."""
    dtype = promote(self, other)
    return rounded(np.floor_divide(*_dividend_and_divisor(self, other, dtype)), dtype)


def _trunc_divide(self: Array, other: Operand) -> Array:
    dtype = promote(self, other)
    a, b = _dividend_and_divisor(self, other, dtype)
    return rounded(np.trunc(a / b) if is_float(dtype) else (a - np.fmod(a, b)) // b, dtype)


@reference("div.Tensor_mode", "div.Scalar_mode")
def divide_and_round(self: Array, other: Operand, *, rounding_mode: str | None) -> Array:
    by_mode = {None: divide, "floor": floor_divide, "trunc": _trunc_divide}
    return by_mode[rounding_mode](self, other)


@reference("fmod.Tensor", "fmod.Scalar")
def fmod(self: Array, other: Operand) -> Array:
    """Exact once both operands are rounded to the result's dtype, as even a number is here."""
    a, b = in_common_dtype(self, other)
    return convert(np.fmod(widen(a), widen(b)), a.dtype)


@reference("remainder.Tensor", "remainder.Scalar")
def remainder(self: Array, other: Operand) -> Array:
    """fmod, moved to the divisor's side. Unlike in Python, a zero keeps the dividend's sign."""
    a, b = in_common_dtype(self, other)
    rest, divisor = widen(fmod(a, b)), widen(b)
    other_side = (rest != 0) & ((rest < 0) != (divisor < 0))
    return rounded(np.where(other_side, rest + divisor, rest), a.dtype)


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative power is a fraction cut to 0, unless the base is 1 or -1."""
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (base != 1) & (base != -1), 0, power)


def _of_power(self: Operand, exponent: Operand) -> list[Array]:
    """Half an ulp in the exponent moves the result by its own logarithm's worth of them."""
    size = size_of(power(self, exponent))
    return [size * np.maximum(1, size_of(np.log(size)) / 8)]


@reference("pow.Tensor_Tensor", "pow.Scalar")
def power(self: Operand, exponent: Operand) -> Array:
    a, b = in_common_dtype(self, exponent)
    raised = np.power if is_float(a.dtype) else _integer_power
    return rounded(raised(widen(a), widen(b)), a.dtype)


@reference("pow.Tensor_Scalar", error_scale=_of_power)
def power_of_number(self: Array, exponent: Scalar) -> Array:
    dtype = promote(self, exponent)
    if abs(exponent) == 0.5 and dtype != np.float16:
        # PyTorch takes the square root, which differs from the power at -0 and -inf.
        root = np.sqrt(widen(convert(self, dtype)))
        return rounded(root if exponent > 0 else 1 / root, dtype)
    return power(self, exponent)


@reference("atan2")
def atan2(self: Array, other: Array) -> Array:
    dtype = float_or_default(promote(self, other))
    return rounded(np.arctan2(widen(convert(self, dtype)), widen(convert(other, dtype))), dtype)


@reference("maximum")
def maximum(self: Array, other: Array) -> Array:
    a, b = in_common_dtype(self, other)
    return convert(np.maximum(widen(a), widen(b)), a.dtype)


@reference("minimum")
def minimum(self: Array, other: Array) -> Array:
    a, b = in_common_dtype(self, other)
    return convert(np.minimum(widen(a), widen(b)), a.dtype)


@reference("fmax")
def fmax(self: Array, other: Array) -> Array:
    a, b = in_common_dtype(self, other)
    return convert(np.fmax(widen(a), widen(b)), a.dtype)


@reference("fmin")
def fmin(self: Array, other: Array) -> Array:
    a, b = in_common_dtype(self, other)
    return convert(np.fmin(widen(a), widen(b)), a.dtype)


@reference("copysign.Tensor", exact=True)
def copysign(self: Array, other: Array) -> Array:
    dtype = float_or_default(promote(self, other))
    size, sign = operand(self, dtype), operand(other, dtype)
    return convert(np.copysign(size, np.where(np.isnan(sign), 1, sign)), dtype)


@reference("hypot")
def hypot(self: Array, other: Array) -> Array:
    dtype = promote(self, other)
    return rounded(np.hypot(operand(self, dtype), operand(other, dtype)), dtype)


@reference("nextafter", exact=True)
def nextafter(self: Array, other: Array) -> Array:
    a, b = in_common_dtype(self, other)
    return np.where(a == b, b, np.nextafter(a, b))
