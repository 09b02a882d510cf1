"""Distances between rows."""

from __future__ import annotations

import numpy as np

from .error_scales import of_sum, size_of, underflow_in, unless_overflowing
from .numbers import Array, DType, rounded, working_dtype
from .table import reference

_LARGEST_POWER = float(np.finfo(np.float32).max)  # any above it counts as infinite


def _norm(gaps: Array, p: float) -> Array:
    if p == 0:
        return np.asarray(np.sign(gaps).sum(-1))
    if p > _LARGEST_POWER:
        return np.asarray(gaps.max(-1, initial=0))
    return np.asarray((gaps**p).sum(-1) ** (1 / p))


def _of_norm(gaps: Array, p: float, dtype: DType) -> list[Array | None]:
    """The root divides the sum's relative error by p. A rounded exponent costs a logarithm."""
    if p == 0 or p > _LARGEST_POWER or gaps.size == 0:
        return [None]
    powers, count = (size_of(gaps) ** p).sum(-1), gaps.shape[-1]
    norm, eps = powers ** (1 / p), float(np.finfo(working_dtype(dtype)).eps)
    relative = 1 + of_sum(1, 1, count) / p + size_of(np.log(norm)) / 4
    flushed = (powers + count * underflow_in(dtype) * eps) ** (1 / p) - norm
    in_range = np.isfinite(unless_overflowing(powers, dtype))
    return [np.where(in_range, norm * relative + flushed / eps, np.inf)]


def _gaps_across(x1: Array, x2: Array) -> Array:
    rows, others = (x.astype(np.float64, order="C") for x in (x1, x2))
    return np.asarray(np.abs(rows[..., :, None, :] - others[..., None, :, :]))


@reference(
    "_cdist_forward", error_scale=lambda x1, x2, p, _: _of_norm(_gaps_across(x1, x2), p, x1.dtype)
)
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None) -> Array:
    return rounded(_norm(_gaps_across(x1, x2), p), x1.dtype)


def _gaps_within(self: Array) -> Array:
    rows, (first, second) = self.astype(np.float64, order="C"), np.triu_indices(len(self), 1)
    return np.asarray(np.abs(rows[first] - rows[second]))


@reference(
    "_pdist_forward", error_scale=lambda self, p: _of_norm(_gaps_within(self), p, self.dtype)
)
def pdist(self: Array, p: float) -> Array:
    return rounded(_norm(_gaps_within(self), p), self.dtype)
