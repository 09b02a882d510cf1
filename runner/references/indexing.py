"""Ops that read or write where an index or a mask says."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .error_scales import finite, leaning, of_sum, size_of
from .numbers import Array, Scalar, convert, rounded, widen
from .table import reference

Indices = list[Array | None]
# A tensor, row-major positions in it, and a value for each position.
Writes = tuple[Array, Array, Array]


def overwritten(self: Array, positions: Array, values: Array) -> Array:
    """The last write to a position wins. NumPy's own assignment does not promise an order."""
    out = self.flatten()
    targets, last = np.unique(positions.reshape(-1)[::-1], return_index=True)
    out[targets] = values.reshape(-1)[::-1][last]
    return out.reshape(self.shape)


def added(self: Array, positions: Array, values: Array) -> Array:
    out = widen(self).flatten()
    np.add.at(out, positions.reshape(-1), widen(values).reshape(-1))
    return rounded(out.reshape(self.shape), self.dtype)


def of_added(writes: Callable[..., Writes]) -> Callable[..., list[Array]]:
    def error_scale(*arguments: Any) -> list[Array]:
        self, positions, values = writes(*arguments)
        total, sizes = (added(part(self), positions, part(values)) for part in (finite, size_of))
        counts = np.bincount(positions.reshape(-1), minlength=self.size).reshape(self.shape)
        most = int(counts.max(initial=0))
        # The other terms are in half of the partial sums, on average. What was there is in all.
        of_start = 2 * size_of(self) * leaning(most) * counts / max(most, 1)
        return [of_sum(total, sizes, 1 + most) + of_start]

    return error_scale


def _positions(self: Array) -> Array:
    return np.arange(self.size).reshape(self.shape)


def scattered(self: Array, dim: int, index: Array, src: Array | Scalar) -> Writes:
    if index.size == 0:
        return self, np.zeros(0, np.int64), np.zeros(0, self.dtype)
    picks, values = np.atleast_1d(index), convert(src, self.dtype)
    place: list[Array] = list(np.indices(picks.shape, sparse=True))
    values = values[tuple(place)] if values.ndim else np.broadcast_to(values, picks.shape)
    place[dim] = picks
    return self, np.atleast_1d(_positions(self))[tuple(place)], values


@reference("scatter.src", "scatter.value", exact=True)
def scatter(self: Array, dim: int, index: Array, src: Array | Scalar) -> Array:
    return overwritten(*scattered(self, dim, index, src))


@reference("scatter_add", error_scale=of_added(scattered))
def scatter_add(self: Array, dim: int, index: Array, src: Array) -> Array:
    return added(*scattered(self, dim, index, src))


def _unpooled(grad_output: Array, self: Array, *rest: Any) -> Writes:
    planes = np.arange(math.prod(self.shape[:-2])).reshape(*self.shape[:-2], 1, 1)
    return np.zeros_like(self), planes * math.prod(self.shape[-2:]) + rest[-1], grad_output


@reference("max_pool2d_with_indices_backward", error_scale=of_added(_unpooled))
def max_pool_backward(grad_output: Array, self: Array, *geometry_and_indices: Any) -> Array:
    return added(*_unpooled(grad_output, self, *geometry_and_indices))


@reference("index.Tensor", exact=True)
def index(self: Array, indices: Indices) -> Array:
    """NumPy's advanced indexing is PyTorch's, except that uint8 is a mask there."""
    key = [
        slice(None) if entry is None else entry != 0 if entry.dtype == np.uint8 else entry
        for entry in indices
    ]
    return np.asarray(self[tuple(key)])


def _put(self: Array, indices: Indices, values: Array, *_: object) -> Writes:
    positions = index(_positions(self), indices)
    return self, positions, np.broadcast_to(convert(values, self.dtype), positions.shape)


def _of_put(self: Array, indices: Indices, values: Array, accumulate: bool) -> list[Any]:
    return of_added(_put)(self, indices, values) if accumulate else [None]


@reference("index_put", error_scale=_of_put)
def index_put(self: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    return (added if accumulate else overwritten)(*_put(self, indices, values))


@reference("index_put_", error_scale=_of_put)
def index_put_into(self: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    self[...] = index_put(self, indices, values, accumulate)
    return self


@reference("masked_select", exact=True)
def masked_select(self: Array, mask: Array) -> Array:
    source, chosen = np.broadcast_arrays(self, mask)
    return np.asarray(source[chosen != 0])


@reference("masked_scatter", exact=True)
def masked_scatter(self: Array, mask: Array, source: Array) -> Array:
    spread, chosen = np.broadcast_arrays(self, mask)
    positions = np.flatnonzero(chosen)
    return overwritten(spread, positions, source.reshape(-1)[: len(positions)])


@reference("nonzero")
def nonzero(self: Array) -> Array:
    return np.argwhere(widen(self) != 0).astype(np.int64)


@reference("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, **_: object) -> Array:
    return np.repeat(np.arange(len(repeats), dtype=repeats.dtype), repeats)
