"""Ops that find where the extremes are. Ties go to the lower index."""

from __future__ import annotations

import numpy as np

from .numbers import Array, widen
from .table import reference


@reference("argmax")
def argmax(self: Array, dim: int | None, keepdim: bool) -> Array:
    """In NumPy too, the first NaN wins."""
    return np.asarray(np.argmax(widen(self), dim if self.ndim else None, keepdims=keepdim))


@reference("argmin")
def argmin(self: Array, dim: int | None, keepdim: bool) -> Array:
    return np.asarray(np.argmin(widen(self), dim if self.ndim else None, keepdims=keepdim))


def _with_values(self: Array, indices: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    if self.ndim == 0:
        return self, indices
    values = np.take_along_axis(self, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@reference("max.dim")
def largest_along(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _with_values(self, argmax(self, dim, True), dim, keepdim)


@reference("min.dim")
def smallest_along(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _with_values(self, argmin(self, dim, True), dim, keepdim)


@reference("topk", exact=True)
def topk(self: Array, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Array, Array]:
    """Always sorted. NaN is the largest, as it is in NumPy's order."""
    if self.ndim == 0:
        return self, np.zeros((), np.int64)
    rows = widen(self).swapaxes(dim, -1)
    if largest:  # negating would not do for NaN or the lowest integer
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    return _with_values(self, order[..., :k].swapaxes(dim, -1), dim, True)


@reference("sort", "sort.stable", exact=True)
def sort(self: Array, dim: int, descending: bool, **_: object) -> tuple[Array, Array]:
    return topk(self, self.shape[dim] if self.ndim else 1, dim, descending, True)


def _at_rank(self: Array, rank: Array | int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """`rank` has size 1 in that dim, or is the same for all rows."""
    if self.ndim == 0:
        return self, np.zeros((), np.int64)
    order = np.argsort(widen(self), dim, kind="stable")
    ranks = np.full([1] * self.ndim, rank) if isinstance(rank, int) else rank
    return _with_values(self, np.take_along_axis(order, ranks, dim), dim, keepdim)


def _numbers(self: Array, dim: int) -> tuple[Array, int]:
    """How many of each row are not NaN, and how many there are."""
    rows = np.atleast_1d(self)
    return np.sum(rows == rows, dim, keepdims=True), rows.shape[dim]


@reference("kthvalue", exact=True)
def kthvalue(self: Array, k: int, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _at_rank(self, k - 1, dim, keepdim)


@reference("median.dim", exact=True)
def median(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    numbers, count = _numbers(self, dim)
    return _at_rank(self, np.where(numbers < count, numbers, (count - 1) // 2), dim, keepdim)


@reference("nanmedian.dim", exact=True)
def nanmedian(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _at_rank(self, np.maximum(_numbers(self, dim)[0] - 1, 0) // 2, dim, keepdim)


@reference("mode", exact=True)
def mode(self: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """No NaN equals another."""
    rows = np.sort(np.atleast_1d(widen(self)).swapaxes(dim, -1))
    is_first = np.ones(rows.shape, bool)
    is_first[..., 1:] = rows[..., 1:] != rows[..., :-1]
    runs = np.cumsum(is_first).reshape(rows.shape)
    counts = np.bincount(runs.ravel())[runs]
    ranks = np.argmax(counts, -1, keepdims=True) + counts.max(-1, keepdims=True) - 1
    return _at_rank(self, ranks.swapaxes(dim, -1), dim, keepdim)
