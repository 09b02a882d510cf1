"""The k best of each row. NaN is the largest, and ties go to the lower index."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...generator import dtypes
from .gather import take_along
from .value import Value, around, replaced

# From rows [R, N], k and `largest` to the indices [R, k], best first.
Ranking = Callable[[Value, int, bool], Value]
_Entries = tuple[Value, Value]  # keys, and what breaks their ties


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
    """For TOSA, which cannot sort. A bitonic network sorts blocks of about k, and then keeps the
    better half of each two blocks until one is left."""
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
    network = _Network(largest, worst, 2 * length)
    ties = builder.slice(network.best((key, ties), 1 << (k - 1).bit_length())[1], 1, 0, k)
    if rows.dtype in dtypes.FLOATS and largest:
        ties = (ties < 0).choose(ties + length, ties)
    elif rows.dtype in dtypes.FLOATS:
        ties = (ties < length).choose(ties, ties - length)
    return builder.convert(ties, "int64")


class _Network:
    def __init__(self, largest: bool, worst_key: float, worst_tie: int) -> None:
        self._largest = largest
        self._worst = worst_key, worst_tie

    def best(self, entries: _Entries, count: int) -> _Entries:
        """The best `count` of each row, in order. `count` is a power of two."""
        entries, run = self._padded(entries, count), 1
        while run < count:
            entries = self._cleaned(self._exchanged(entries, run, mirrors=True), run)
            run *= 2
        while entries[0].shape[1] > count:
            entries = self._padded(entries, 2 * count)
            entries = self._cleaned(self._exchanged(entries, count, True, keeps_worse=False), count)
        return entries

    def _padded(self, entries: _Entries, multiple: int) -> _Entries:
        builder, (rows, length) = entries[0].builder, entries[0].shape
        keys, ties = (
            builder.concat(
                [part, builder.constant(worst, part.dtype, (rows, -length % multiple))], 1
            )
            for part, worst in zip(entries, self._worst, strict=True)
        )
        return keys, ties

    def _cleaned(self, entries: _Entries, run: int) -> _Entries:
        """Sorts runs that are bitonic."""
        while run := run // 2:
            entries = self._exchanged(entries, run, mirrors=False)
        return entries

    def _exchanged(
        self, entries: _Entries, run: int, mirrors: bool, keeps_worse: bool = True
    ) -> _Entries:
        """Of each two runs, the first takes the better of each pair of entries."""
        builder, (rows, length) = entries[0].builder, entries[0].shape
        pairs = []
        for part in entries:
            both = builder.reshape(part, (rows * length // (2 * run), 2 * run))
            one, other = builder.slice(both, 1, 0, run), builder.slice(both, 1, run, run)
            pairs.append((one, builder.reverse(other, [1]) if mirrors else other))
        (key, other_key), (tie, other_tie) = pairs
        beats = key > other_key if self._largest else key < other_key
        stays = beats | (key.equals(other_key) & (tie < other_tie))

        def ordered(one: Value, other: Value) -> Value:
            halves = [stays.choose(one, other), stays.choose(other, one)][: 1 + keeps_worse]
            return builder.reshape(builder.concat(halves, 1), (rows, length // 2 * len(halves)))

        return ordered(*pairs[0]), ordered(*pairs[1])
