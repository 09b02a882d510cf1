"""Masks and repeats, whose results have a length that is known by the time of lowering.

A running total says where each element's results end, and a binary search in it finds the element
behind each result. Neither needs a scatter, which TOSA can only do in quadratic time.
"""

from __future__ import annotations

from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..ops.gather import take_along
from ..steps import StepLowering
from .cumsum import running_sums


def counting_dtype(most: int) -> str:
    """With room for the sum of two counts."""
    return "int32" if most < 2**30 else "int64"


def checked_between(value: Value, low: int, high: int, dtype: str) -> Value:
    """Integers that the rules keep in that range. TOSA is shown so, and may then narrow them."""
    return value.builder.convert(value.builder.clamp_index(value, low, high), dtype)


def flat(value: Value) -> Value:
    return value.builder.reshape(value, [value.numel])


def running_counts(mask: Value) -> Value:
    """How many elements are set, up to and with each one, in row-major order."""
    builder = mask.builder
    truths = flat(builder.is_set(mask))
    return running_sums(builder.convert(truths, counting_dtype(mask.numel)), 0)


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


def masked_select(step: StepLowering, out: Tensor, self: Tensor, mask: Tensor) -> None:
    truths, source = step.read(mask), step.read_as(self, out.dtype)
    if out.numel:
        step.write(out, take_along(flat(source), 0, set_positions(truths, out.numel)))


def masked_scatter(
    step: StepLowering, out: Tensor, self: Tensor, mask: Tensor, source: Tensor
) -> None:
    builder, truths = step.builder, step.read(mask)
    result, updates = step.read_as(self, out.dtype), step.read_as(source, out.dtype)
    if out.numel and source.numel:
        ranks = (running_counts(truths) - 1).apply("max", 0)
        ranks = ranks.apply("min", min(source.numel, mask.numel) - 1)
        taken = builder.reshape(take_along(flat(updates), 0, ranks), result.shape)
        result = builder.convert(truths, "bool").choose(taken, result)
    step.write(out, result)


def nonzero(step: StepLowering, out: Tensor, self: Tensor) -> None:
    builder, value, count = step.builder, step.read(self), out.shape[0]
    if out.numel == 0:
        return
    rest = builder.reshape(set_positions(value, count), (count, 1))
    columns = []
    for size in reversed(value.shape[1:]):
        above = rest.apply("quotient", size) if size > 1 else rest
        columns.append(rest - above * size)
        rest = above
    step.write(out, builder.concat([rest, *reversed(columns)], 1))


def repeat_interleave(step: StepLowering, out: Tensor, repeats: Tensor) -> None:
    counts, total, dtype = step.read(repeats), out.numel, counting_dtype(out.numel)
    if total:
        totals = running_sums(checked_between(flat(counts), 0, total, dtype), 0)
        step.write(out, first_above(totals, step.builder.iota([total], 0, dtype)))
