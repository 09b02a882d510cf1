"""Norms, and distances between rows."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import of_sum, size_of, underflow_in, unless_overflowing
from .numbers import Array, DType, Scalar, rounded, working_dtype
from .reductions import Dims, axes_of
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
    "_cdist_forward",
    "opforge::_cdist_by_rows",
    error_scale=lambda x1, x2, p, _: _of_norm(_gaps_across(x1, x2), p, x1.dtype),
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


def _sizes_in_rows(self: Array, dim: Dims, keepdim: bool) -> Array:
    """With all that one norm covers in the last dim."""
    axes = axes_of(self, dim)
    kept = [1 if d in axes else n for d, n in enumerate(self.shape) if keepdim or d not in axes]
    moved = np.moveaxis(self.astype(np.float64), axes, range(self.ndim - len(axes), self.ndim))
    return np.asarray(np.abs(moved).reshape([*kept, math.prod(self.shape[d] for d in axes)]))


def _of_vector_norm(
    self: Array, ord: Scalar, dim: Dims, keepdim: bool, *, dtype: DType | None
) -> list[Array | None]:
    """A norm of negative order is the reciprocal of that of the reciprocals."""
    sizes, dtype = _sizes_in_rows(self, dim, keepdim), self.dtype if dtype is None else dtype
    if not ord < 0:
        return _of_norm(sizes, ord, dtype)
    (of_inverse,), inverse = _of_norm(1 / sizes, -ord, dtype), _norm(1 / sizes, -ord)
    return [
        None
        if of_inverse is None
        else np.where(np.isinf(of_inverse), np.inf, of_inverse / inverse**2)
    ]


@reference("linalg_vector_norm", error_scale=_of_vector_norm)
def vector_norm(
    self: Array, ord: Scalar, dim: Dims, keepdim: bool, *, dtype: DType | None
) -> Array:
    sizes = _sizes_in_rows(self, dim, keepdim)
    if ord == 0:
        norm = (sizes != 0).sum(-1).astype(np.float64)
    elif math.isinf(ord):
        norm = sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1, initial=np.inf)
    else:
        norm = (sizes**ord).sum(-1) ** (1 / ord)
    return rounded(np.asarray(norm), self.dtype if dtype is None else dtype)
