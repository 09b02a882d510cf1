"""Masks and repeats, whose results have a length that is known by the time of lowering.

A running total says where each element's results end, and a binary search in it finds the element
behind each result. Neither needs a scatter, which TOSA can only do in quadratic time.
"""

from __future__ import annotations

from . import tosa_dtypes
from .gather import take_along
from .scan import cumsum
from .tosa import Tosa
from .value import Value


def counting_dtype(most: int) -> str:
    """With room for the sum of two counts."""
    return "int32" if most < 2**30 else "int64"


def checked_between(value: Value, low: int, high: int, dtype: str) -> Value:
    """Integers that the rules keep in that range. TOSA is shown so, and may then narrow them."""
    builder = value.builder
    if isinstance(builder, Tosa):
        value = tosa_dtypes.as_int32(builder, value)
        value = value.apply("max", max(low, -(2**31))).apply("min", min(high, 2**31 - 1))
    return builder.convert(value, dtype)


def flat(value: Value) -> Value:
    return value.builder.reshape(value, [value.numel])


def running_counts(mask: Value) -> Value:
    """How many elements are set, up to and with each one, in row-major order."""
    builder = mask.builder
    truths = flat(builder.convert(mask, "bool"))
    return cumsum(builder.convert(truths, counting_dtype(mask.numel)), 0)


def first_above(totals: Value, ranks: Value) -> Value:
    """For each rank, the first position whose total is larger, or else the last position."""
    builder, last = totals.builder, totals.numel - 1
    found = builder.constant(0, counting_dtype(last), ranks.shape)
    for bit in reversed(range(last.bit_length())):
        further = (found + (1 << bit)).apply("min", last)
        found = (take_along(totals, 0, further - 1) <= ranks).choose(further, found)
    return found


def set_positions(mask: Value, count: int) -> Value:
    """The row-major positions of the `count` elements that are set."""
    totals = running_counts(mask)
    return first_above(totals, mask.builder.iota([count], 0, totals.dtype))


def masked_select(source: Value, mask: Value, count: int) -> Value:
    if count == 0:
        return source.builder.constant(0, source.dtype, (0,))
    return take_along(flat(source), 0, set_positions(mask, count))


def masked_scatter(onto: Value, mask: Value, source: Value) -> Value:
    builder = onto.builder
    if onto.numel == 0 or source.numel == 0:
        return onto
    ranks = (running_counts(mask) - 1).apply("max", 0)
    ranks = ranks.apply("min", min(source.numel, mask.numel) - 1)
    taken = builder.reshape(take_along(flat(source), 0, ranks), onto.shape)
    return builder.convert(mask, "bool").choose(taken, onto)


def nonzero(value: Value, count: int) -> Value:
    builder = value.builder
    if count == 0 or value.rank == 0:
        return builder.constant(0, "int64", (count, value.rank))
    rest = builder.reshape(set_positions(value, count), (count, 1))
    columns = []
    for size in reversed(value.shape[1:]):
        above = rest.apply("quotient", size) if size > 1 else rest
        columns.append(rest - above * size)
        rest = above
    return builder.convert(builder.concat([rest, *reversed(columns)], 1), "int64")


def repeat_interleave(repeats: Value, total: int) -> Value:
    builder, dtype = repeats.builder, counting_dtype(total)
    if total == 0:
        return builder.constant(0, repeats.dtype, (0,))
    totals = cumsum(checked_between(flat(repeats), 0, total, dtype), 0)
    return builder.convert(first_above(totals, builder.iota([total], 0, dtype)), repeats.dtype)
