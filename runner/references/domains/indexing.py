"""The domains of ops that read or write where an index or a mask says."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from ..numbers import BOOL, Array, Scalar
from .terms import (
    Shape,
    common_shape,
    dim_of,
    domain,
    floats,
    holds,
    is_index,
    need,
    one_dtype,
    position,
    sizes_of,
    spreads_over,
    within,
)

Indices = list[Array | None]


@domain("embedding")
def embedding(weight: Array, indices: Array, *_: object) -> None:
    need(weight.ndim == 2)
    within(indices, 0, len(weight))


@domain("index_select")
def index_select(self: Array, dim: int, index: Array) -> None:
    within(index, 0, sizes_of(self)[dim_of(self, dim)])
    need(index.ndim <= 1 and (self.ndim > 0 or index.size == 1))


@domain("gather")
def gather(self: Array, dim: int, index: Array, *_: object) -> None:
    along, room = dim_of(self, dim), list(sizes_of(self))
    within(index, 0, room[along])
    room[along] = index.size
    _no_larger(index, tuple(room))


def _no_larger(index: Array, room: Shape) -> None:
    if index.size:
        need(len(sizes_of(index)) == len(room))
        need(all(n <= most for n, most in zip(sizes_of(index), room, strict=True)))


@domain("scatter.src scatter_add")
def scatter(self: Array, dim: int, index: Array, src: Array) -> None:
    gather(self, dim, index)
    one_dtype(self, src)
    _no_larger(index, sizes_of(src))


@domain("scatter_reduce.two")
def scatter_reduce(self: Array, dim: int, index: Array, src: Array, reduce: str, _: bool) -> None:
    scatter(self, dim, index, src)
    need(reduce in ("sum", "prod", "amax", "amin") or (reduce == "mean" and self.dtype != bool))


@domain("_scatter_combine")
def scatter_combine(self: Array, dim: int, index: Array, src: Array, reduce: str) -> None:
    scatter(self, dim, index, src)
    need(reduce in ("prod", "amax", "amin"))


@domain("index_reduce")
def index_reduce(self: Array, dim: int, index: Array, source: Array, reduce: str, _: bool) -> None:
    index_select(self, dim, index)
    one_dtype(self, source)
    along = dim_of(self, dim)
    need(source.shape == tuple(index.size if d == along else n for d, n in enumerate(self.shape)))
    need(reduce in ("prod", "amax", "amin") or (reduce == "mean" and self.dtype != bool))


def _segments(data: Array, offsets: Array, reduce: str, initial: Scalar | None) -> None:
    floats(data)
    need(0 < offsets.ndim <= data.ndim and offsets.shape[-1] > 0)
    need(offsets.shape[:-1] == data.shape[: offsets.ndim - 1])
    within(offsets, 0, data.shape[offsets.ndim - 1] + 1)
    need((np.diff(offsets) >= 0).all() and reduce in ("sum", "mean", "prod", "max", "min"))
    holds(data.dtype, initial or 0)


@domain("_reduce_segments")
def reduce_segments(data: Array, offsets: Array, reduce: str, initial: Scalar | None) -> None:
    need(data.ndim == 3 and offsets.ndim == 2)
    _segments(data, offsets, reduce, initial)


@domain("segment_reduce")
def segment_reduce(data: Array, reduce: str, lengths: Any, indices: Any, *rest: Any) -> None:
    offsets, axis, unsafe, initial = rest
    need(indices is None and (lengths is None) != (offsets is None))
    along = position(axis, data.ndim)
    if offsets is None:
        need(lengths.ndim > 0)
        within(lengths, 0, data.shape[along] + 1)
        offsets = np.insert(np.cumsum(lengths, -1), 0, 0, -1)
        need(unsafe or (offsets[..., -1] == data.shape[along]).all())
    need(offsets.ndim == along + 1)
    _segments(data, offsets, reduce, initial)


@domain("embedding_dense_backward")
def embedding_backward(grad: Array, indices: Array, num_weights: int, *_: object) -> None:
    floats(grad)
    need(grad.ndim > 0 and grad.shape[:-1] == indices.shape and num_weights >= 0)
    within(indices, 0, num_weights)


@domain("scatter.value")
def scatter_value(self: Array, dim: int, index: Array, value: Scalar) -> None:
    gather(self, dim, index)
    if index.size:
        holds(self.dtype, value)


@domain("index.Tensor")
def index(self: Array, indices: Indices) -> Shape:
    """The shape that is selected."""
    left, picks, kept, places = self.shape, [], [], []
    for entry in indices:
        need(left)
        if entry is None:
            kept.append(left[0])
            left = left[1:]
            continue
        places.append(len(kept))
        if entry.dtype in (BOOL, np.uint8):
            need(entry.ndim > 0 and entry.shape == left[: entry.ndim])
            picks.append([int(np.count_nonzero(entry))])
            left = left[entry.ndim :]
        else:
            within(entry, -left[0], left[0])
            picks.append(list(entry.shape))
            left = left[1:]
    need(picks)
    at = places[0] if len(set(places)) == 1 else 0
    return (*kept[:at], *common_shape(*picks), *kept[at:], *left)


@domain("index_put index_put_")
def index_put(self: Array, indices: Indices, values: Array, *_: object) -> None:
    one_dtype(self, values)
    spreads_over(values.shape, index(self, indices))


@domain("masked_select")
def masked_select(self: Array, mask: Array) -> Shape:
    need(mask.dtype == BOOL)
    return common_shape(self.shape, mask.shape)


@domain("masked_scatter")
def masked_scatter(self: Array, mask: Array, source: Array) -> None:
    one_dtype(self, source)
    need(np.count_nonzero(np.broadcast_to(mask, masked_select(self, mask))) <= source.size)


@domain("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, output_size: int | None) -> None:
    need(repeats.ndim == 1)
    within(repeats, 0, 2**62)
    need(output_size is None or output_size == sum(repeats.tolist()))


@domain("fbgemm::remap_indices_update_utils")
def remap(
    iter: int,
    tables: Array,
    lengths: Array,
    offsets: Array,
    values: Array,
    lookup: Array,
    row_util: Array,
    edges: Array,
    full: list[Array] | None,
    update: bool | None,
) -> None:
    if edges.size <= 1 or values.size == 0:
        return
    need(all(t.ndim == 1 for t in (tables, lengths, offsets, values, lookup, row_util, edges)))
    need(all(t.dtype == np.int64 for t in (lengths, offsets, lookup, edges)))
    need(tables.dtype == np.int32 and row_util.dtype == np.float32 and is_index(values))
    need(len(tables) == len(lengths) == len(offsets) == len(tables if full is None else full))
    need(len(lookup) == len(row_util))
    within(edges, 0, len(lookup) + 1)
    need((np.diff(edges) >= 0).all())
    if update is None:
        update = iter < 10 or (iter < 100 and (iter + 1) % 19 == 0) or (iter + 1) % 39 == 0
    spans = []
    for feature in np.flatnonzero(lengths):
        table, start = int(tables[feature]), int(offsets[feature])
        end = start + int(lengths[feature])
        need(0 <= table < len(edges) - 1 and 0 <= start < end <= len(values))
        rows = lookup[edges[table] : edges[table + 1]]
        within(values[start:end], 0, len(rows))
        limits = np.iinfo(values.dtype)
        within(rows[values[start:end]], limits.min, limits.max + 1)
        if update and full is not None:
            need(full[feature].ndim == 1)
            within(full[feature], 0, len(rows))
        spans.append((start, end))
    need(all(earlier[1] <= later[0] for earlier, later in pairwise(sorted(spans))))
