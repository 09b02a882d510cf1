"""Ops that find each element's bin, or count the elements in each."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import finite, of_sum
from .numbers import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    Scalar,
    convert,
    in_common_dtype,
    widen,
    working_dtype,
)
from .table import reference


@reference("searchsorted.Tensor")
def searchsorted(
    sorted_sequence: Array,
    self: Array,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Array | None,
) -> Array:
    """By PyTorch's bisection, which decides the answer for NaN and for rows that are not sorted."""
    rows, keys = map(widen, in_common_dtype(sorted_sequence, self))
    if sorter is not None:
        rows = np.take_along_axis(rows, sorter, -1)
    keys = keys.reshape(-1) if rows.ndim == 1 else keys
    low, high = np.zeros(keys.shape, INT64), np.full(keys.shape, rows.shape[-1])
    while (is_open := low < high).any():
        middle = (low + high) // 2
        held = np.take_along_axis(rows, middle * is_open, -1)
        is_past = held > keys if right or side == "right" else held >= keys
        low = np.where(is_open & ~is_past, middle + 1, low)
        high = np.where(is_open & is_past, middle, high)
    return low.reshape(self.shape).astype(np.int32 if out_int32 else INT64)


def _of_bincount(self: Array, weights: Array | None, minlength: int) -> list[Array | None]:
    if weights is None or self.size == 0:
        return [None]
    total, sizes = (
        np.bincount(self, x, minlength) for x in (finite(weights), abs(finite(weights)))
    )
    return [of_sum(total, sizes, int(np.bincount(self).max()))]


@reference("bincount", error_scale=_of_bincount)
def bincount(self: Array, weights: Array | None, minlength: int) -> Array:
    counts = np.bincount(self, minlength=minlength)
    if weights is None or self.size == 0:
        return counts
    totals = np.zeros(counts.shape, np.longdouble)
    np.add.at(totals, self, weights.astype(FLOAT64))
    return totals.astype(FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)


@reference("histc", exact=True)
def histc(self: Array, bins: int, min: Scalar, max: Scalar) -> Array:
    """A bin is found in the kernel's precision, as PyTorch finds it."""
    dtype = working_dtype(self.dtype)
    x = convert(self, dtype).ravel()
    ends = (min, max) if min < max else (x.min(initial=math.inf), x.max(initial=-math.inf))
    low, high = (convert(end, dtype) for end in ends)
    if low == high:
        low, high = low - 1, high + 1
    x, count = x[(low <= x) & (x <= high)], dtype.type(bins)
    if np.isinf((high - low) * count):
        x, low, high = (np.ldexp(each, -40) for each in (x, low, high))
    places = convert((x - low) * count / (high - low), INT64) + (bins // 2 if low == high else 0)
    return convert(np.bincount(np.clip(places, 0, bins - 1), minlength=bins), self.dtype)
