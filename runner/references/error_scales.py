"""Pieces of the `error_scale` functions, which say how far rounding may move a result."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

import numpy as np

from .numbers import FLOAT32, FLOAT64, Array, DType, Scalar

# Errors that all lean one way are excused up to this many additions in a row. A longer sum has to
# be done in blocks, or it would hide a wrong factor or a lost term.
LONGEST_CHAIN = 4096


class Adding(Enum):
    """Which roundings of a sum the error scales allow for."""

    IN_BLOCKS = auto()
    SORTED = auto()  # in blocks, but one sign comes first, so that partial sums grow large
    IN_ONE_CHAIN = auto()  # the worst that a plain loop over all terms can do
    EXACTLY = auto()  # only those of the terms and of the total
    IN_HALVES = auto()  # those, and of a few partial sums of sorted terms, one for each thread


_adding = ContextVar("adding", default=Adding.IN_BLOCKS)


@contextlib.contextmanager
def adding(way: Adding) -> Iterator[None]:
    token = _adding.set(way)
    try:
        yield
    finally:
        _adding.reset(token)


def is_of_16_bit_steps() -> bool:
    """Whether only what a kernel may round to 16 bits counts, and not what needs float32."""
    return _adding.get() in (Adding.EXACTLY, Adding.IN_HALVES)


def leaning(count: int) -> float:
    """The relative error scale of `count` steps that all round the same way."""
    if is_of_16_bit_steps():
        return 0
    return count / 24 if _adding.get() is Adding.IN_ONE_CHAIN else min(count, LONGEST_CHAIN) / 40


def finite(x: Array | Scalar) -> Array:
    """As float64, with 0 for infinities and NaN: they decide a result without any rounding."""
    real = x.astype(FLOAT64) if isinstance(x, np.ndarray) else np.array(x, FLOAT64)
    real[~np.isfinite(real)] = 0
    return real


def size_of(x: Array | Scalar) -> Array:
    return np.asarray(np.abs(finite(x)))


def of_sum(total: Array | float, total_of_sizes: Array | float, count: int) -> Array:
    """The error scale of `count` terms added up in any order.

    With mixed signs, the partial sums stay small and their errors cancel. With one sign, each
    addition rounds a large partial sum, and equal terms all round the same way.
    """
    way = _adding.get()
    if way is Adding.EXACTLY:  # the terms' own errors are independent
        return np.asarray(np.abs(total) + total_of_sizes / math.sqrt(max(count, 1)))
    if way is Adding.IN_HALVES:
        return np.asarray((total_of_sizes + np.abs(total)) / 2)
    mixed = total_of_sizes * max(1, math.log2(max(count, 1)) / 8)
    partial: Array | float = np.abs(total)
    if way is not Adding.IN_BLOCKS:
        partial = total_of_sizes if way is Adding.IN_ONE_CHAIN else (total_of_sizes + partial) / 2
    return np.asarray(mixed + partial * leaning(count))


def _limits(dtype: DType) -> np.finfo[Any]:
    return np.finfo(FLOAT64 if dtype == FLOAT64 else FLOAT32)


def unless_overflowing(step: Array, dtype: DType) -> Array:
    """Infinite where a step is too large to compute, so that later scaling cannot hide that."""
    return np.where(step < _limits(dtype).max, step, np.inf)


def of_scaled(value: Array, of_value: Array, factor: Array) -> Array:
    """The error scale of `value * factor`. An infinite factor leaves nothing known of a value that
    rounding could move across zero."""
    has_no_sign = np.abs(value) < 8 * np.finfo(FLOAT32).eps * of_value
    return np.where(np.isinf(factor) & has_no_sign, np.inf, of_value * size_of(factor))


def underflow_in(dtype: DType) -> float:
    """The error scale of a step whose result may be flushed to zero."""
    limits = _limits(dtype)
    return float(limits.tiny / limits.eps)


def unless_lost(of_product: Array, value: Array, factor: Array, dtype: DType) -> Array:
    """Infinite where a factor that may be flushed to zero meets an infinity, and so gives NaN."""
    tiny = _limits(dtype).tiny
    return np.where(np.isinf(value) & (factor != 0) & (np.abs(factor) < tiny), np.inf, of_product)


def of_product(
    size: Array, large: Array, small: Array, is_infinite: Array, count: int, dtype: DType
) -> Array:
    """Each factor adds a rounding. In some order, the `large` or the `small` ones may all meet."""
    scale = size_of(size) * (1 + max(math.sqrt(count) / 2, leaning(count)))
    # What an underflow loses, the large factors then scale. Times infinity, it is NaN.
    lost = np.where(is_infinite, np.inf, large)
    scale = scale + np.where(small < _limits(dtype).tiny, lost * underflow_in(dtype), 0)
    return np.where(np.isfinite(unless_overflowing(large, dtype)), scale, np.inf)
