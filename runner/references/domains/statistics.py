"""The domains of ranks, bins, scans and random draws."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opforge.core.arrays import finfo

from ..numbers import BOOL, INT64, Array, DType, Scalar, is_float, widen
from .elementwise import made
from .reductions import cumsum, extreme, place_of_extreme, topk, variance
from .terms import at_least, dim_of, domain, floats, need, not_bool, within

domain("cumprod")(cumsum)
domain("cummax cummin")(dim_of)
domain("logcumsumexp")(variance)
domain("median.dim nanmedian.dim")(place_of_extreme)
domain("mode")(extreme)


@domain("kthvalue")
def kthvalue(self: Array, k: int, dim: int, _: bool) -> None:
    at_least(1, k)
    topk(self, k, dim)


@domain("searchsorted.Tensor")
def searchsorted(
    rows: Array, self: Array, _: bool, right: bool, side: str | None, sorter: Array | None
) -> None:
    not_bool(rows, self)
    need(rows.ndim == 1 or (rows.ndim > 1 and rows.shape[:-1] == self.shape[:-1]))
    need(side in (None, "right") or (side == "left" and not right))
    if sorter is not None:
        need(sorter.dtype == INT64 and sorter.shape == rows.shape)
        within(sorter, 0, rows.shape[-1])


@domain("bincount")
def bincount(self: Array, weights: Array | None, minlength: int) -> None:
    need(self.dtype.kind in "iu" and self.ndim == 1 and minlength >= 0)
    need(weights is None or weights.shape == self.shape)
    need(self.min(initial=0) >= 0 and int(self.max(initial=0)) < 2**62)


@domain("histc")
def histc(self: Array, bins: int, low: Scalar, high: Scalar) -> None:
    floats(self)
    need(bins > 0 and math.isfinite(low) and math.isfinite(high))
    need(low < high or (low == high and np.isfinite(widen(self)).all()))


def _counts(dtype: DType | None, low: int, high: int) -> None:
    """The dtype has each whole number between these."""
    dtype = INT64 if dtype is None else dtype
    if is_float(dtype):
        need(max(-low, high) <= 2 / float(finfo(dtype).eps))
    else:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        need(least <= low and high <= most)


@domain("randint.low")
def randint(low: int, high: int, size: list[int], dtype: DType | None, *options: Any) -> None:
    made(size, dtype, *options)
    need(low < high)
    _counts(dtype, low, high - 1)


@domain("randperm")
def randperm(n: int, dtype: DType | None, *options: Any) -> None:
    made([n], dtype, *options)
    need(dtype is None or dtype != BOOL)
    _counts(dtype, 0, n - 1)


@domain("bernoulli.p")
def bernoulli(self: Array, p: float, _: int) -> None:
    need(0 <= p <= 1)


@domain("exponential")
def exponential(self: Array, rate: float, _: int) -> None:
    floats(self)
    need(rate > 0)


@domain("multinomial")
def multinomial(self: Array, count: int, replacement: bool, _: int) -> None:
    floats(self)
    need(self.ndim in (1, 2) and self.shape[-1] > 0 and count > 0)
    need(replacement or count <= self.shape[-1])
    weights = widen(self)
    need((np.isfinite(weights) & (weights >= 0)).all() and weights.any(-1).all())
