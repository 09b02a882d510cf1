"""A float's bits, as the low bits of an int32. TOSA has no bitcast, and works them out."""

from __future__ import annotations

import math

from opforge.core import dtypes

from ..ir.value import Value
from ..stablehlo.bits import bitcast
from .fields import Field


def to_bits(real: Field, dtype: str) -> Field:
    value, width = real.converted(dtype).value, dtypes.DTYPES[dtype].bits
    builder = value.builder
    if not builder.HAS_BITCAST:
        return Field(_encoded(builder.convert(value, "float32"), dtype), real.axes)
    bits = builder.convert(bitcast(value, f"int{width}"), "int32")
    return Field.of(bits.apply("bit_and", 2**width - 1) if width < 32 else bits, real.axes)


def from_bits(bits: Field, dtype: str) -> Field:
    if not bits.value.builder.HAS_BITCAST:
        return Field(_decoded(bits.value, dtype), bits.axes)
    narrow = bits.converted(f"int{dtypes.DTYPES[dtype].bits}")
    return Field(bitcast(narrow.value, dtype), bits.axes)


def _format(dtype: str) -> tuple[int, int, int]:
    """How many bits the fraction and the exponent have, and the exponent's bias."""
    row = dtypes.DTYPES[dtype]
    exponent = row.bits - row.digits
    return row.digits - 1, exponent, 2 ** (exponent - 1) - 1


def _decoded(bits: Value, dtype: str) -> Value:
    builder, (fraction_bits, exponent_bits, bias) = bits.builder, _format(dtype)
    fraction = bits.apply("bit_and", 2**fraction_bits - 1)
    exponent = bits.apply("bare_shift_right", fraction_bits).apply("bit_and", 2 * bias + 1)
    digits = exponent.equals(0).choose(fraction, fraction + 2**fraction_bits)
    size = builder.convert(digits, "float32") * 2.0**-fraction_bits * 2.0 ** (1 - bias)
    doublings = exponent.apply("max", 1) - 1
    for bit in range(exponent_bits):
        # In two halves, since 2^128 is no float32.
        grown = size * 2.0 ** (2**bit // 2) * 2.0 ** (2**bit - 2**bit // 2)
        size = doublings.apply("bit_and", 1 << bit).equals(0).choose(size, grown)
    special = fraction.equals(0).choose(size.like(math.inf), math.nan)
    size = exponent.equals(2 * bias + 1).choose(special, size)
    sign = bits.apply("bare_shift_right", fraction_bits + exponent_bits).apply("bit_and", 1)
    return sign.equals(0).choose(size, size * -1)


def _encoded(value: Value, dtype: str) -> Value:
    """Of a float32 that the dtype holds exactly. Every NaN becomes the positive quiet one."""
    builder, (fraction_bits, exponent_bits, bias) = value.builder, _format(dtype)
    is_finite = abs(value) < math.inf
    size, halvings = is_finite.choose(abs(value), 0), builder.constant(0, "int32")
    for bit in reversed(range(exponent_bits)):  # until it is below twice the smallest normal
        is_large = size >= 2.0 ** (1 - bias + 2**bit)
        shrunk = size * 2.0 ** -(2**bit // 2) * 2.0 ** -(2**bit - 2**bit // 2)
        size = is_large.choose(shrunk, size)
        halvings = is_large.choose(halvings + 2**bit, halvings)
    digits = builder.convert(size * 2.0 ** (bias - 1) * 2.0**fraction_bits, "int32")
    digits = builder.clamp_index(digits, 0, 2 ** (fraction_bits + 1) - 1)
    bits = halvings.apply("min", 2 * bias - 1) * 2**fraction_bits + digits
    infinity = (2 * bias + 1) << fraction_bits
    special = value.apply("isnan").choose(bits.like(infinity + 2 ** (fraction_bits - 1)), infinity)
    bits = is_finite.choose(bits, special)
    sign = 2 ** (fraction_bits + exponent_bits)
    is_negative = (value < 0) | (1 / value < 0)
    return is_negative.choose(bits.apply("bit_or", sign if sign < 2**31 else -sign), bits)
