"""What drawn tensors hold, and how they lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...generator import dtypes
from ..arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from .chance import Chance
from .compare import float_limits

# Scalar arguments come from these too, so that comparisons meet equal values.
ROUND_INTEGERS = (0, 1, -1, 2, 3, -7)
ROUND_FLOATS = (0.0, 1.0, 0.5, -1.5, 2.0, 0.1)
SPECIAL_FLOATS = (math.nan, math.inf, -math.inf, -0.0)


def is_float(array: Array) -> bool:
    return DTYPE_NAMES[array.dtype] in dtypes.FLOATS


def random_array(
    rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype[Any] | str
) -> Array:
    """Everyday data: normal floats, one-digit integers, fair booleans."""
    name = dtype if isinstance(dtype, str) else DTYPE_NAMES[np.dtype(dtype)]
    size = tuple(shape)
    values: Any
    if name in dtypes.FLOATS:
        values = rng.standard_normal(size, np.float64 if name == "float64" else np.float32)
    elif name == "bool":
        values = rng.integers(0, 2, size, np.int8)
    else:
        values = rng.integers(0 if name == "uint8" else -9, 10, size, np.int8)
    return np.asarray(values).astype(NUMPY_DTYPES[name], copy=False)


def with_ties(chance: Chance, array: Array) -> Array:
    """A few round values, each many times."""
    pool = np.array(ROUND_FLOATS if is_float(array) else ROUND_INTEGERS).astype(array.dtype)
    return np.array(pool[chance.rng.integers(0, len(pool), array.shape)])


def mostly_zero(chance: Chance, array: Array) -> Array:
    return _sprinkle(chance, np.zeros_like(array), np.ones(1, array.dtype))


def with_specials(chance: Chance, array: Array) -> Array:
    """NaN, infinities and -0 among floats."""
    return _sprinkle(chance, array, np.array(SPECIAL_FLOATS).astype(array.dtype))


def with_extremes(chance: Chance, array: Array) -> Array:
    """The ends of the dtype's range."""
    name = DTYPE_NAMES[array.dtype]
    if name == "bool":
        return array
    if is_float(array):
        limits = float_limits(array.dtype)
        ends = [limits.min, limits.max, limits.smallest_normal, limits.smallest_subnormal]
        return _sprinkle(chance, array, np.array(ends, array.dtype))
    low, high = dtypes.integer_range(name)
    return _sprinkle(chance, array, np.array([low, low + 1, high - 1, high], array.dtype))


def _sprinkle(chance: Chance, array: Array, pool: Array) -> Array:
    """So few that most rows of a reduction or a product stay clear of them."""
    flat = array.flatten()
    if flat.size:
        count = chance.between(1, math.isqrt(flat.size) // 2 + 1)
        flat[chance.rng.integers(0, flat.size, count)] = chance.rng.choice(pool, count)
    return flat.reshape(array.shape)


def transposed(chance: Chance, array: Array) -> Array:
    order = chance.shuffled(range(array.ndim))
    return array.transpose(order).copy().transpose(np.argsort(order))


def sliced(chance: Chance, array: Array) -> Array:
    """A part of a larger array, whose other elements would spoil a result if they were read."""
    steps = [1] * array.ndim
    if steps:
        steps[chance.between(0, array.ndim - 1)] = chance.pick(1, 2, 3)
    spans = [n * step for n, step in zip(array.shape, steps, strict=True)]
    margins = [chance.between(0, 1) for _ in spans]
    whole = np.full(
        [span + margin for span, margin in zip(spans, margins, strict=True)],
        math.nan if is_float(array) else 101,
        array.dtype,
    )
    part: Array = whole[(*map(slice, margins, whole.shape, steps), ...)]
    part[...] = array
    return part


def reversed_(chance: Chance, array: Array) -> Array:
    flips = (*(slice(None, None, chance.pick(-1, -1, 1)) for _ in array.shape), ...)
    return array[flips].copy()[flips]


def unaligned(chance: Chance, array: Array) -> Array:
    moved: Array = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def repeated(chance: Chance, array: Array) -> Array:
    """Stride 0 in some dims. Unlike the other layouts, this one changes the values."""
    kept = (*(slice(chance.pick(1, None)) for _ in array.shape), ...)
    return np.broadcast_to(array[kept].copy(), array.shape)


WRITABLE_LAYOUTS = (transposed, transposed, sliced, sliced, reversed_, unaligned)
LAYOUTS = (*WRITABLE_LAYOUTS, repeated)
