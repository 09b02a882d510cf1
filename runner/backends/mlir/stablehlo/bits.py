"""A float as the integer of its bits, which XLA neither flushes nor rewrites."""

from __future__ import annotations

from opforge.core import dtypes

from ..ir.value import Value


def bits_of(value: Value) -> tuple[Value, Value]:
    """All of them as a signed integer, and those of the magnitude alone."""
    builder, dtype = value.builder, f"int{dtypes.DTYPES[value.dtype].bits}"
    types = f"({builder.type_of(value)}) -> {builder.type(value.shape, dtype)}"
    bits = builder.op(f"stablehlo.bitcast_convert %s : {types}", [value], value.shape, dtype)
    return bits, bits.apply("bit_and", dtypes.integer_range(dtype)[1])
