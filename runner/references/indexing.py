"""Ops that read or write where an index or a mask says."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .error_scales import finite, leaning, of_sum, size_of, unless_overflowing
from .numbers import Array, Scalar, convert, is_float, rounded, widen
from .table import reference

Indices = list[Array | None]
# A tensor, row-major positions in it, and a value for each position.
Writes = tuple[Array, Array, Array]


def _overwritten(self: Array, positions: Array, values: Array) -> Array:
    """The last write to a position wins. NumPy's own assignment does not promise an order."""
    out = self.flatten()
    targets, last = np.unique(positions.reshape(-1)[::-1], return_index=True)
    out[targets] = values.reshape(-1)[::-1][last]
    return out.reshape(self.shape)


def _added(self: Array, positions: Array, values: Array) -> Array:
    out = widen(self).flatten()
    np.add.at(out, positions.reshape(-1), widen(values).reshape(-1))
    return rounded(out.reshape(self.shape), self.dtype)


def _of_added(writes: Callable[..., Writes]) -> Callable[..., list[Array]]:
    def error_scale(*arguments: Any) -> list[Array]:
        self, positions, values = writes(*arguments)
        total, sizes = (_added(part(self), positions, part(values)) for part in (finite, size_of))
        counts = np.bincount(positions.reshape(-1), minlength=self.size).reshape(self.shape)
        most = int(counts.max(initial=0))
        # The other terms are in half of the partial sums, on average. What was there is in all.
        of_start = 2 * size_of(self) * leaning(most) * counts / max(most, 1)
        return [of_sum(total, sizes, 1 + most) + of_start]

    return error_scale


def _positions(self: Array) -> Array:
    return np.arange(self.size).reshape(self.shape)


def _scattered(self: Array, dim: int, index: Array, src: Array | Scalar) -> Writes:
    if index.size == 0:
        return self, np.zeros(0, np.int64), np.zeros(0, self.dtype)
    picks, values = np.atleast_1d(index), convert(src, self.dtype)
    place: list[Array] = list(np.indices(picks.shape, sparse=True))
    values = values[tuple(place)] if values.ndim else np.broadcast_to(values, picks.shape)
    place[dim] = picks
    return self, np.atleast_1d(_positions(self))[tuple(place)], values


@reference("scatter.src", "scatter.value", exact=True)
def scatter(self: Array, dim: int, index: Array, src: Array | Scalar) -> Array:
    return _overwritten(*_scattered(self, dim, index, src))


@reference("scatter_add", error_scale=_of_added(_scattered))
def scatter_add(self: Array, dim: int, index: Array, src: Array) -> Array:
    return _added(*_scattered(self, dim, index, src))


def _reduced_parts(
    self: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> tuple[Writes, Array]:
    """What is added, and what each total is divided by."""
    _, positions, values = _scattered(self, dim, index, src)
    counts = np.bincount(positions.reshape(-1), minlength=self.size).reshape(self.shape)
    start = self if include_self else np.where(counts > 0, np.zeros_like(self), self)
    divisors = np.maximum(counts + include_self, 1) if reduce == "mean" else np.ones_like(counts)
    return (start, positions, values), divisors


def _of_reduced(*arguments: Any, **options: Any) -> list[Array]:
    writes, divisors = _reduced_parts(*arguments, **options)
    return [unless_overflowing(_of_added(lambda: writes)()[0], writes[0].dtype) / divisors]


@reference("scatter_reduce.two", error_scale=_of_reduced)
def scatter_reduce(
    self: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool
) -> Array:
    """The total is stored before it is divided, so an integer one wraps."""
    writes, divisors = _reduced_parts(self, dim, index, src, reduce, include_self)
    total = widen(_added(*writes))
    return rounded(total / divisors if is_float(self.dtype) else total // divisors, self.dtype)


def _unpooled(grad_output: Array, self: Array, *rest: Any) -> Writes:
    planes = np.arange(math.prod(self.shape[:-2])).reshape(*self.shape[:-2], 1, 1)
    return np.zeros_like(self), planes * math.prod(self.shape[-2:]) + rest[-1], grad_output


@reference("max_pool2d_with_indices_backward", error_scale=_of_added(_unpooled))
def max_pool_backward(grad_output: Array, self: Array, *geometry_and_indices: Any) -> Array:
    return _added(*_unpooled(grad_output, self, *geometry_and_indices))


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
    return _of_added(_put)(self, indices, values) if accumulate else [None]


@reference("index_put", error_scale=_of_put)
def index_put(self: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    return (_added if accumulate else _overwritten)(*_put(self, indices, values))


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
    return _overwritten(spread, positions, source.reshape(-1)[: len(positions)])


@reference("nonzero")
def nonzero(self: Array) -> Array:
    return np.argwhere(widen(self) != 0).astype(np.int64)


@reference("repeat_interleave.Tensor")
def repeat_interleave(repeats: Array, **_: object) -> Array:
    return np.repeat(np.arange(len(repeats), dtype=repeats.dtype), repeats)
