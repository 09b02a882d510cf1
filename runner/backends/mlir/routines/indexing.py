"""Advanced indexing, as one gather or scatter along the picked dims, merged into rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import OpError
from opforge.core.tensor import Tensor
from opforge.runner.backends.advanced_indexing import Indexing

from ..ir.builder import aligned
from ..ir.value import Value
from ..ops.gather import take_along
from ..ops.scatter import scatter
from ..steps import StepLowering
from .compaction import checked_between, counting_dtype, first_above, running_counts


def index(step: StepLowering, out: Tensor, self: Tensor, indices: Sequence[Tensor]) -> None:
    if out.numel and self.numel:
        indexing = Indexing.of(self.rank, indices)
        rows = _rows(step, indexing, self, indexing.picks_in(out.shape))
        picked = take_along(_as_table(step.read(self), indexing), 1, rows)
        step.write(out, step.builder.reshape(picked, out.shape))


def index_put(step: StepLowering, out: Tensor, *arguments: Any) -> None:
    step.write(out, _put(step, *arguments))


def _put(
    step: StepLowering, self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool
) -> Value:
    builder, indexing = step.builder, Indexing.of(self.rank, indices)
    onto, updates = step.read(self), step.read_as(values, self.dtype)
    picks = indexing.pick_shape()
    rank = len(indexing.result_shape(self.shape, picks))
    # How many elements a mask has set is data, unless it must match a size other than 1.
    if indexing.masks and picks[-1] == 1 and updates.rank <= rank:
        picks[-1] = indexing.picks_in(aligned(updates.shape, rank))[-1]
    for entry in indexing.entries:
        if not entry.is_mask:
            _require_broadcast(step, entry.tensor, picks)
    _require_broadcast(step, values, indexing.result_shape(self.shape, picks))
    if onto.numel == 0 or 0 in picks:
        return onto

    updates = builder.reshape(updates, aligned(updates.shape, rank))
    is_open = bool(indexing.masks) and picks[-1] == 1
    if is_open and len(indexing.entries) == 1:
        return _put_where(onto, indexing, step.read(indexing.masks[0].tensor), updates, accumulate)
    if is_open:
        picks[-1] = max(entry.tensor.numel for entry in indexing.masks)

    table, rows = _as_table(onto, indexing), _rows(step, indexing, self, picks)
    outer, length, inner = table.shape
    if is_open:  # the picks that are too many go to a spare row
        is_real = builder.broadcast(_real_picks(step, indexing, picks[-1]), picks)
        rows = builder.reshape(is_real, rows.shape).choose(rows, length)
        table = builder.pad(table, 1, 0, 1)
    updates = builder.broadcast(updates, indexing.result_shape(self.shape, picks))
    updates = builder.reshape(updates, (outer, rows.numel, inner))
    combine = "add" if accumulate else "set"
    table = scatter(table, 1, rows, updates, combine=combine, may_drift=indexing.has_long_sums)
    table = builder.slice(table, 1, 0, length)
    order = [*indexing.before, *indexing.picked, *indexing.after]
    table = builder.reshape(table, [self.shape[d] for d in order])
    return builder.transpose(table, [order.index(d) for d in range(self.rank)])


def _require_broadcast(step: StepLowering, tensor: Tensor, shape: list[int]) -> None:
    """Beside a mask, the rules check shapes with the data, which may come after lowering."""
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.rank > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        current = step.builder.step
        assert current is not None
        with current.blamed():
            raise OpError(f"{current.op.schema.short_name}: {tensor} does not broadcast to {shape}")


def _as_table(value: Value, indexing: Indexing) -> Value:
    groups = indexing.before, indexing.picked, indexing.after
    moved = value.builder.transpose(value, [dim for dims in groups for dim in dims])
    return value.builder.reshape(moved, [math.prod(value.shape[d] for d in g) for g in groups])


def _rows(step: StepLowering, indexing: Indexing, self: Tensor, picks: list[int]) -> Value:
    """The row of the table for each pick, as [1, picks, 1]."""
    builder = step.builder
    dtype = counting_dtype(math.prod(self.shape[d] for d in indexing.picked))
    rows = builder.constant(0, dtype)
    for entry in indexing.entries:
        size, given = math.prod(self.shape[d] for d in entry.dims), step.read(entry.tensor)
        if entry.is_mask:
            totals = running_counts(given)
            # Staying on the last one broadcasts a mask that has only one set.
            ranks = builder.iota(picks[-1:], 0, totals.dtype).apply("min", _last(totals) - 1)
            place = builder.convert(first_above(totals, ranks), dtype)
        else:
            place = checked_between(given, -size, size - 1, dtype)
            place = (place < 0).choose(place + size, place)
        rows = rows * size + place
    return builder.reshape(builder.broadcast(rows, picks), (1, math.prod(picks), 1))


def _last(totals: Value) -> Value:
    return totals.builder.slice(totals, 0, totals.numel - 1, 1)


def _real_picks(step: StepLowering, indexing: Indexing, most: int) -> Value:
    """Which of `most` picks are within the length that the masks broadcast to."""
    builder, dtype = step.builder, counting_dtype(most)
    length = builder.constant(1, dtype)
    for entry in indexing.masks:
        count = builder.convert(_last(running_counts(step.read(entry.tensor))), dtype)
        length = count.equals(1).choose(length, count)
    return builder.iota([most], 0, dtype) < length


def _put_where(
    onto: Value, indexing: Indexing, mask: Value, updates: Value, accumulate: bool
) -> Value:
    """One mask, whose picks all get the same values, is a select."""
    builder, at = onto.builder, len(indexing.before)
    mask = builder.reshape(builder.convert(mask, "bool"), mask.shape + (1,) * len(indexing.after))
    spread = (*updates.shape[:at], *(1,) * len(indexing.picked), *updates.shape[at + 1 :])
    updates = builder.reshape(updates, spread)
    if accumulate:
        wide = dtypes.compute_dtype(onto.dtype)
        total = builder.convert(onto, wide) + builder.convert(updates, wide)
        updates = builder.convert(total, onto.dtype)
    return mask.choose(updates, onto)
