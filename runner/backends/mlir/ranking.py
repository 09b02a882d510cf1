"""The k best of each row. NaN is the largest, and ties go to the lower index."""

from __future__ import annotations

import math
from collections.abc import Callable

from opforge.core import dtypes

from .gather import take_along
from .sorting import Entries, Network
from .value import Value, around, replaced

# From rows [R, N], k and `largest` to the indices [R, k], best first.
Ranking = Callable[[Value, int, bool], Value]


def topk(source: Value, k: int, dim: int, largest: bool, ranking: Ranking) -> tuple[Value, Value]:
    builder, shape = source.builder, replaced(source.shape, dim, k)
    if 0 in shape:
        return builder.constant(0, source.dtype, shape), builder.constant(0, "int64", shape)
    outer, length, inner = around(source.shape, dim, source.shape[dim])
    if length == 1:
        return source, builder.constant(0, "int64", shape)
    rows = builder.transpose(builder.reshape(source, (outer, length, inner)), (0, 2, 1))
    rows = builder.reshape(rows, (outer * inner, length))
    order = ranking(rows, k, largest)

    def restored(value: Value) -> Value:
        value = builder.transpose(builder.reshape(value, (outer, inner, k)), (0, 2, 1))
        return builder.reshape(value, shape)

    return restored(take_along(rows, 1, order)), restored(order)


def by_sorting(rows: Value, k: int, largest: bool) -> Value:
    """For StableHLO. Each 32 bits of a key are sorted in turn, with the place in the low half."""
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
    value = builder.convert(value, "float64" if is_wide else "float32")
    types = f"({builder.type_of(value)}) -> {builder.type(value.shape, dtype)}"
    bits = builder.op(f"stablehlo.bitcast_convert %s : {types}", [value], value.shape, dtype)
    highest = dtypes.integer_range(dtype)[1]
    size = bits.apply("bit_and", highest)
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


def by_network(rows: Value, k: int, largest: bool) -> Value:
    """For TOSA, which cannot sort. An entry is a key, and what breaks its ties."""
    builder, length = rows.builder, rows.shape[1]
    ties = builder.broadcast(builder.iota((1, length), 1, "int32"), rows.shape)
    if rows.dtype in dtypes.FLOATS:
        # A NaN becomes an infinity that wins or loses every tie.
        key = builder.convert(rows, "float32" if rows.dtype != "float64" else rows.dtype)
        is_number = key.equals(key)
        ties = is_number.choose(ties, ties + (-length if largest else length))
        key, worst = is_number.choose(key, math.inf), -math.inf if largest else math.inf
    else:
        key = rows if rows.dtype == "int64" else builder.convert(rows, "int32")
        worst = dtypes.integer_range("int32")[not largest]

    def order(one: Entries, other: Entries) -> tuple[Entries, Entries]:
        beats = one[0] > other[0] if largest else one[0] < other[0]
        stays = beats | (one[0].equals(other[0]) & (one[1] < other[1]))
        return list(map(stays.choose, one, other)), list(map(stays.choose, other, one))

    _, ties = Network((worst, 2 * length), order).best((key, ties), k)
    if rows.dtype in dtypes.FLOATS and largest:
        ties = (ties < 0).choose(ties + length, ties)
    elif rows.dtype in dtypes.FLOATS:
        ties = (ties < length).choose(ties, ties - length)
    return builder.convert(ties, "int64")
