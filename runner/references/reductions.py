"""Ops that reduce dims away."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import (
    finite,
    of_product,
    of_sum,
    size_of,
    underflow_in,
    unless_overflowing,
)
from .numbers import (
    BOOL,
    INT64,
    Array,
    DType,
    Scalar,
    alone,
    convert,
    is_float,
    rounded,
    widen,
    working_dtype,
)
from .sums import summed
from .table import reference

Dims = list[int] | None


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """No dims means all of them. A 0-d tensor accepts dim 0 or -1, and has nothing to reduce."""
    return tuple(axis % x.ndim for axis in dim) if dim and x.ndim else tuple(range(x.ndim))


def _count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _accumulated(x: Array, dtype: DType | None) -> DType:
    return dtype if dtype is not None else x.dtype if is_float(x.dtype) else INT64


def _of_sum(self: Array, dim: Dims, keepdim: bool, **_: object) -> list[Array]:
    terms, axes = finite(self), axes_of(self, dim)
    total, sizes = (np.sum(x, axes, keepdims=keepdim) for x in (terms, np.abs(terms)))
    return [of_sum(total, sizes, _count(self, dim))]


def _of_mean(
    self: Array, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None
) -> list[Array]:
    [of_total] = _of_sum(self, dim, keepdim)
    of_total = unless_overflowing(of_total, self.dtype if dtype is None else dtype)
    return [of_total / max(_count(self, dim), 1)]


@reference("sum.dim_IntList", error_scale=_of_sum)
def total(self: Array, dim: Dims, keepdim: bool, *, dtype: DType | None) -> Array:
    dtype = _accumulated(self, dtype)
    return rounded(summed(widen(convert(self, dtype)), axes_of(self, dim), keepdims=keepdim), dtype)


@reference("mean", "mean.dim", error_scale=_of_mean)
def mean(self: Array, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None) -> Array:
    dtype = self.dtype if dtype is None else dtype
    # Unlike sum, PyTorch's mean does not round its terms to a 16-bit dtype first.
    terms = widen(convert(self, working_dtype(dtype)))
    return rounded(summed(terms, axes_of(self, dim), keepdims=keepdim) / _count(self, dim), dtype)


@reference("any.dims")
def any_over(self: Array, dim: Dims, keepdim: bool) -> Array:
    """Here alone, an empty list of dims reduces nothing."""
    found = alone(self).astype(bool).any(() if dim == [] else axes_of(self, dim), keepdims=keepdim)
    return np.asarray(found, self.dtype if self.dtype == np.uint8 else BOOL)


@reference("any.dim")
def any_along(self: Array, dim: int, keepdim: bool) -> Array:
    return any_over(self, [dim], keepdim)


@reference("any")
def any_of_all(self: Array) -> Array:
    return any_over(self, None, False)


@reference("amax")
def amax(self: Array, dim: Dims, keepdim: bool) -> Array:
    return convert(widen(self).max(axes_of(self, dim), keepdims=keepdim), self.dtype)


@reference("amin")
def amin(self: Array, dim: Dims, keepdim: bool) -> Array:
    return convert(widen(self).min(axes_of(self, dim), keepdims=keepdim), self.dtype)


@reference("max")
def largest(self: Array) -> Array:
    return amax(self, None, False)


@reference("min")
def smallest(self: Array) -> Array:
    return amin(self, None, False)


def _factors(self: Array, dtype: DType | None) -> Array:
    return convert(self, _accumulated(self, dtype))


def _of_product(
    self: Array, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None
) -> list[Array | None]:
    factors, dims = _factors(self, dtype), None if dim is None else [dim]
    if not is_float(factors.dtype):
        return [None]
    sizes, axes = size_of(factors), axes_of(self, dims)
    large, small = (
        np.prod(sizes, axes, keepdims=keepdim, where=among)
        for among in (sizes > 1, (sizes > 0) & (sizes < 1))
    )
    is_infinite = np.isinf(widen(factors)).any(axes, keepdims=keepdim)
    product = np.prod(sizes, axes, keepdims=keepdim)
    return [of_product(product, large, small, is_infinite, _count(self, dims), factors.dtype)]


@reference("prod", "prod.dim_int", error_scale=_of_product)
def product(
    self: Array, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None
) -> Array:
    factors, axes = _factors(self, dtype), axes_of(self, None if dim is None else [dim])
    return rounded(widen(factors).prod(axes, keepdims=keepdim), factors.dtype)


def _freedom(self: Array, dim: Dims, correction: Scalar | None) -> Array:
    """What the squares are divided by. The variance of nothing is NaN, whatever the correction."""
    count, spent = _count(self, dim), 1.0 if correction is None else float(correction)
    return np.asarray(np.fmax(count - spent, 0) if count else 0.0)


def _deviations(x: Array, dim: Dims) -> Array:
    """Taken from the first element, so that equal elements give exactly 0."""
    axes = axes_of(x, dim)
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    shifted = x - first
    return np.asarray(shifted - summed(shifted, axes, keepdims=True) / _count(x, dim))


def _of_variance(
    self: Array, dim: Dims, *, correction: Scalar | None, keepdim: bool
) -> list[Array]:
    """An error in the mean adds its square, and a running mean's error meets every deviation.

    This is far less than a mean of squares minus a squared mean would need.
    """
    x, axes, count = finite(self), axes_of(self, dim), _count(self, dim)
    deviations = np.abs(_deviations(x, dim))
    squares = np.square(deviations).sum(axes, keepdims=keepdim)
    drift = (deviations * np.abs(x)).sum(axes, keepdims=keepdim) / 4
    [of_mean] = _of_mean(self, dim, keepdim, dtype=None)
    eps = float(np.finfo(working_dtype(self.dtype)).eps)
    of_squares = of_sum(squares, 2 * squares, count) + drift + count * eps * of_mean * of_mean
    of_squares = unless_overflowing(of_squares, self.dtype) + count * underflow_in(self.dtype)
    freedom = _freedom(self, dim, correction)
    # With no freedom left, a sum that is 0 gives NaN and one that is nearly 0 gives infinity.
    undecided = (count > 1) & (squares <= eps * of_squares)
    return [np.where(freedom > 0, of_squares / freedom, np.where(undecided, np.inf, 0))]


@reference("var.correction", error_scale=_of_variance)
def variance(self: Array, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> Array:
    squares = summed(np.square(_deviations(widen(self), dim)), axes_of(self, dim), keepdims=keepdim)
    return rounded(squares / _freedom(self, dim, correction), self.dtype)


def _of_variance_by_flag(self: Array, dim: Dims, unbiased: bool, keepdim: bool) -> list[Array]:
    return _of_variance(self, dim, correction=unbiased, keepdim=keepdim)


@reference("var.dim", error_scale=_of_variance_by_flag)
def variance_by_flag(self: Array, dim: Dims, unbiased: bool, keepdim: bool) -> Array:
    return variance(self, dim, correction=unbiased, keepdim=keepdim)


def of_variance_and_mean(
    self: Array, dim: Dims, *, correction: Scalar | None, keepdim: bool
) -> list[Array]:
    of_variance = _of_variance(self, dim, correction=correction, keepdim=keepdim)
    return of_variance + _of_mean(self, dim, keepdim, dtype=None)


@reference("var_mean.correction", error_scale=of_variance_and_mean)
def variance_and_mean(
    self: Array, dim: Dims, *, correction: Scalar | None, keepdim: bool
) -> tuple[Array, Array]:
    spread = variance(self, dim, correction=correction, keepdim=keepdim)
    return spread, mean(self, dim, keepdim, dtype=None)


def _running_total(terms: Array, dim: int) -> Array:
    """NumPy adds these one by one, so float64 would drift."""
    wide = terms.astype(np.longdouble if is_float(terms.dtype) else terms.dtype)
    return np.cumsum(np.atleast_1d(wide), dim).reshape(terms.shape).astype(terms.dtype)


def _of_cumsum(self: Array, dim: int, *, dtype: DType | None) -> list[Array]:
    terms = finite(convert(self, _accumulated(self, dtype)))
    total, sizes = (_running_total(x, dim) for x in (terms, np.abs(terms)))
    return [of_sum(total, sizes, _count(self, [dim]))]


@reference("cumsum", error_scale=_of_cumsum)
def cumsum(self: Array, dim: int, *, dtype: DType | None) -> Array:
    dtype = _accumulated(self, dtype)
    return rounded(_running_total(widen(convert(self, dtype)), dim), dtype)
