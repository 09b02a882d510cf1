"""Ranking by StableHLO's sort, on int64 keys."""

from __future__ import annotations

from opforge.core import dtypes

from ..ir.value import Value
from ..ops.gather import take_along
from .bits import bits_of


def ranking(rows: Value, k: int, largest: bool) -> Value:
    """Each 32 bits of a key are sorted in turn, with the place in the low half."""
    builder, length = rows.builder, rows.shape[1]
    if length > 2**32:
        why = f"a row of {length} elements is too long to sort by 32-bit places"
        return builder.impossible(why, (rows.shape[0], k), "int64", rows)
    key = _ordinal(rows)
    key = builder.convert(key.apply("bit_not") if largest else key, "int64")
    places = builder.iota((1, length), 1)

    def order_of(high_half: Value) -> Value:
        return _sorted(high_half + places).apply("bit_and", 2**32 - 1)

    if dtypes.ITEM_SIZE[rows.dtype] < 8:
        return builder.slice(order_of(key * 2**32), 1, 0, k)
    by_low = order_of((key * 2**32).apply("bit_xor", -(2**63)))
    by_high = order_of(take_along(key, 1, by_low).apply("bit_and", -(2**32)))
    return take_along(by_low, 1, builder.slice(by_high, 1, 0, k))


def _ordinal(value: Value) -> Value:
    """A signed integer that sorts as the number does. NaNs are equal, and so are zeros."""
    builder, is_wide = value.builder, dtypes.ITEM_SIZE[value.dtype] == 8
    dtype = "int64" if is_wide else "int32"
    if value.dtype not in dtypes.FLOATS:
        return builder.convert(value, dtype)
    bits, size = bits_of(builder.convert(value, "float64" if is_wide else "float32"))
    highest = dtypes.integer_range(dtype)[1]
    infinity = 0x7FF << 52 if is_wide else 0xFF << 23
    return (size > infinity).choose(highest, (bits < 0).choose(-size, size))


def _sorted(rows: Value) -> Value:
    kind, whole = "tensor<i64>", rows.builder.type_of(rows)
    text = (
        f'"stablehlo.sort"(%s) <{{dimension = 1 : i64}}> ({{ ^bb0(%%a.: {kind}, %%b.: {kind}):\n'
        f"      %%less. = stablehlo.compare LT, %%a., %%b. : ({kind}, {kind}) -> tensor<i1>\n"
        f"      stablehlo.return %%less. : tensor<i1>\n"
        f"    }}) : ({whole}) -> {whole}"
    )
    work = 16 * rows.numel * rows.shape[1].bit_length()
    return rows.builder.op(text, [rows], rows.shape, rows.dtype, work=work)
