"""Ops that reduce dims away."""

from __future__ import annotations

import math

import numpy as np

from .magnitudes import finite, of_sum, unless_overflowing
from .numbers import BOOL, FLOAT32, HALVES, INT64, Array, DType, convert, is_float, widen
from .table import reference

Dims = list[int] | None


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dims means all of them. A 0-d tensor accepts dim 0 or -1, and has nothing to reduce."""
    return tuple(dim if dim and x.ndim else range(x.ndim))


def _count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _of_sum(self: Array, dim: Dims, keepdim: bool, **_: object) -> list[Array]:
    terms, axes = finite(self), axes_of(self, dim)
    total, sizes = (np.sum(x, axes, keepdims=keepdim) for x in (terms, np.abs(terms)))
    return [of_sum(total, sizes, _count(self, dim))]


def _of_mean(self: Array, dim: Dims, keepdim: bool, *, dtype: DType | None) -> list[Array]:
    [summed] = _of_sum(self, dim, keepdim)
    summed = unless_overflowing(summed, self.dtype if dtype is None else dtype)
    return [summed / max(_count(self, dim), 1)]


@reference("sum.dim_IntList", magnitude=_of_sum)
def total(self: Array, dim: Dims, keepdim: bool, *, dtype: DType | None) -> Array:
    if dtype is None:
        dtype = self.dtype if is_float(self.dtype) else INT64
    return convert(widen(convert(self, dtype)).sum(axes_of(self, dim), keepdims=keepdim), dtype)


@reference("mean.dim", magnitude=_of_mean)
def mean(self: Array, dim: Dims, keepdim: bool, *, dtype: DType | None) -> Array:
    dtype = self.dtype if dtype is None else dtype
    # Unlike sum, PyTorch's mean does not round its terms to a 16-bit dtype first.
    terms = widen(convert(self, FLOAT32 if dtype in HALVES else dtype))
    return convert(terms.sum(axes_of(self, dim), keepdims=keepdim) / _count(self, dim), dtype)


@reference("any.dim")
def any_along(self: Array, dim: int, keepdim: bool) -> Array:
    found = self.astype(bool).any(axes_of(self, [dim]), keepdims=keepdim)
    return np.asarray(found, self.dtype if self.dtype == np.uint8 else BOOL)
