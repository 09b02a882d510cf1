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
