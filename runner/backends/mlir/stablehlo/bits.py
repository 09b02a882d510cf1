"""A float as the integer of its bits, which XLA neither flushes nor rewrites."""

from __future__ import annotations

from opforge.core import dtypes

from ..ir.value import Value


def bitcast(value: Value, dtype: str) -> Value:
    builder = value.builder
    types = f"({builder.type_of(value)}) -> {builder.type(value.shape, dtype)}"
    return builder.op(f"stablehlo.bitcast_convert %s : {types}", [value], value.shape, dtype)


def bits_of(value: Value) -> tuple[Value, Value]:
    """All of them as a signed integer, and those of the magnitude alone."""
    bits = bitcast(value, f"int{dtypes.DTYPES[value.dtype].bits}")
    return bits, bits.apply("bit_and", dtypes.integer_range(bits.dtype)[1])
