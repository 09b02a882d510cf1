"""A float as the integer of its bits, which XLA neither flushes nor rewrites."""

from __future__ import annotations

from opforge.core import dtypes

from ..ir.value import Shape, Value


def bitcast(value: Value, dtype: str, shape: Shape | None = None) -> Value:
    """Between two widths, the result has a `shape` of its own."""
    builder, shape = value.builder, value.shape if shape is None else shape
    types = f"({builder.type_of(value)}) -> {builder.type(shape, dtype)}"
    return builder.op(f"stablehlo.bitcast_convert %s : {types}", [value], shape, dtype)


def bits_of(value: Value) -> tuple[Value, Value]:
    """All of them as a signed integer, and those of the magnitude alone."""
    bits = bitcast(value, f"int{dtypes.DTYPES[value.dtype].bits}")
    return bits, bits.apply("bit_and", dtypes.integer_range(bits.dtype)[1])
