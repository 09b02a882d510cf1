"""Sums that do not drift. A float64 call has nothing wider to be checked in, and NumPy adds one
term after another, except along a dense last dim."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .numbers import Array

_LONGEST_DOT = 512


def summed(x: Array, axes: Sequence[int], *, keepdims: bool = False) -> Array:
    kept = x.ndim - len(axes)
    rows = np.moveaxis(x, axes, range(kept, x.ndim))
    rows = np.ascontiguousarray(rows.reshape(*rows.shape[:kept], math.prod(rows.shape[kept:])))
    totals = np.asarray(rows.sum(-1))
    return np.expand_dims(totals, tuple(axes)) if keepdims else totals


def matrix_product(a: Array, b: Array) -> Array:
    if a.shape[-1] <= _LONGEST_DOT:
        return np.asarray(a @ b)
    half = a.shape[-1] // 2
    first = matrix_product(a[..., :half], b[..., :half, :])
    return np.asarray(first + matrix_product(a[..., half:], b[..., half:, :]))
