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
_longest_chain: ContextVar[float] = ContextVar("longest_chain", default=LONGEST_CHAIN)


@contextlib.contextmanager
def without_blocks() -> Iterator[None]:
    """Meanwhile, magnitudes allow for a plain loop over any number of terms."""
    token = _longest_chain.set(math.inf)
    try:
        yield
    finally:
        _longest_chain.reset(token)


def chain(count: int) -> float:
    """How many of `count` steps may be taken in a row."""
    return min(count, _longest_chain.get())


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
    return np.asarray(mixed + np.abs(total) * (chain(count) / 40))


def unless_overflowing(step: Array, dtype: DType) -> Array:
    """Infinite where a step is too large to compute, so that later scaling cannot hide that."""
    return np.where(step < np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32).max, step, np.inf)


def underflow_in(dtype: DType) -> float:
    """The magnitude of a step whose result may be flushed to zero."""
    limits = np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    return float(limits.tiny / limits.eps)
