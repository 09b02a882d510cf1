"""Running products, extremes and log-sums along a dim."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import leaning, size_of, underflow_in, unless_overflowing
from .numbers import INT64, Array, DType, convert, is_float, rounded, widen, working_dtype
from .table import reference


def _factors(self: Array, dtype: DType | None) -> Array:
    natural = self.dtype if is_float(self.dtype) else INT64
    return convert(np.atleast_1d(self), natural if dtype is None else dtype)


def _roundings(count: int) -> float:
    return 1 + max(math.sqrt(count) / 2, leaning(count))


def _of_cumprod(self: Array, dim: int, *, dtype: DType | None) -> list[Array | None]:
    """As for `prod`, the large factors so far may all meet, and so may the small ones."""
    factors = _factors(self, dtype)
    if not is_float(factors.dtype):
        return [None]
    sizes = size_of(factors)
    large, small = (
        np.cumprod(np.where(among, sizes, 1), dim)
        for among in (sizes > 1, (sizes > 0) & (sizes < 1))
    )
    underflows = small < np.finfo(working_dtype(factors.dtype)).tiny
    lost = np.where(np.logical_or.accumulate(np.isinf(widen(factors)), dim), np.inf, large)
    scale = size_of(np.cumprod(sizes, dim)) * _roundings(factors.shape[dim])
    scale += np.where(underflows, lost * underflow_in(factors.dtype), 0)
    in_range = np.isfinite(unless_overflowing(large, factors.dtype))
    return [np.where(in_range, scale, np.inf).reshape(self.shape)]


@reference("cumprod", error_scale=_of_cumprod)
def cumprod(self: Array, dim: int, *, dtype: DType | None) -> Array:
    factors = _factors(self, dtype)
    return rounded(np.cumprod(widen(factors), dim).reshape(self.shape), factors.dtype)


def _running(extreme: np.ufunc, self: Array, dim: int) -> tuple[Array, Array]:
    rows = np.atleast_1d(self).swapaxes(dim, -1)
    holds = (widen(rows) == extreme.accumulate(widen(rows), -1)) | (rows != rows)
    places = np.maximum.accumulate(holds * np.arange(rows.shape[-1]), -1)
    values, indices = (x.swapaxes(dim, -1) for x in (np.take_along_axis(rows, places, -1), places))
    return values.reshape(self.shape), indices.reshape(self.shape)


@reference("cummax", exact=True)
def cummax(self: Array, dim: int) -> tuple[Array, Array]:
    return _running(np.maximum, self, dim)


@reference("cummin", exact=True)
def cummin(self: Array, dim: int) -> tuple[Array, Array]:
    return _running(np.minimum, self, dim)


def _log_sums(self: Array, dim: int) -> Array:
    terms = np.atleast_1d(self).astype(np.longdouble)
    return np.logaddexp.accumulate(terms, dim).astype(np.float64).reshape(self.shape)


def _of_logcumsumexp(self: Array, dim: int) -> list[Array]:
    """The sum's relative error is the logarithm's absolute one. The largest term adds its own."""
    terms = np.atleast_1d(widen(self))
    top = size_of(np.maximum.accumulate(terms, dim)).reshape(self.shape)
    return [top + size_of(_log_sums(self, dim)) + _roundings(terms.shape[dim])]


@reference("logcumsumexp", error_scale=_of_logcumsumexp)
def logcumsumexp(self: Array, dim: int) -> Array:
    return rounded(_log_sums(self, dim), self.dtype)
