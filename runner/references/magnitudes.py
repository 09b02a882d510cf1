"""Pieces of the `magnitude` functions, which say how far rounding may move a result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from .numbers import FLOAT32, FLOAT64, Array, DType, Scalar

# Errors that all lean one way are excused up to this many additions in a row. A longer sum has to
# be done in blocks, or it would hide a wrong factor or a lost term.
LONGEST_CHAIN = 4096
_in_one_chain = ContextVar("in_one_chain", default=False)


@contextlib.contextmanager
def in_one_chain() -> Iterator[None]:
    """Meanwhile, magnitudes allow for the worst that a plain loop over all terms can do."""
    token = _in_one_chain.set(True)
    try:
        yield
    finally:
        _in_one_chain.reset(token)


def leaning(count: int) -> float:
    """The relative magnitude of `count` steps that all round the same way."""
    return count / 24 if _in_one_chain.get() else min(count, LONGEST_CHAIN) / 40


def finite(x: Array | Scalar) -> Array:
    """As float64, with 0 for infinities and NaN: they decide a result without any rounding."""
    real = x.astype(FLOAT64) if isinstance(x, np.ndarray) else np.array(x, FLOAT64)
    real[~np.isfinite(real)] = 0
    return real


def size_of(x: Array | Scalar) -> Array:
    return np.asarray(np.abs(finite(x)))


def of_sum(total: Array | float, total_of_sizes: Array | float, count: int) -> Array:
    """The magnitude of `count` terms added up in any order.

    With mixed signs, the partial sums stay small and their errors cancel. With one sign, each
    addition rounds a large partial sum, and equal terms all round the same way.
    """
    mixed = total_of_sizes * max(1, math.log2(max(count, 1)) / 8)
    partial = total_of_sizes if _in_one_chain.get() else np.abs(total)  # the signs may be sorted
    return np.asarray(mixed + partial * leaning(count))


def unless_overflowing(step: Array, dtype: DType) -> Array:
    """Infinite where a step is too large to compute, so that later scaling cannot hide that."""
    return np.where(step < np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32).max, step, np.inf)


def of_scaled(value: Array, of_value: Array, factor: Array) -> Array:
    """The magnitude of `value * factor`. An infinite factor leaves nothing known of a value that
    rounding could move across zero."""
    has_no_sign = np.abs(value) < 8 * np.finfo(FLOAT32).eps * of_value
    return np.where(np.isinf(factor) & has_no_sign, np.inf, of_value * size_of(factor))


def underflow_in(dtype: DType) -> float:
    """The magnitude of a step whose result may be flushed to zero."""
    limits = np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    return float(limits.tiny / limits.eps)
