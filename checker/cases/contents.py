"""What generated tensors hold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array, finfo

from ..tensors import is_float
from .rng import Rng

# Scalar arguments come from these too, so that comparisons meet equal values.
ROUND_INTEGERS = (0, 1, -1, 2, 3, -7)
ROUND_FLOATS = (0.0, 1.0, 0.5, -1.5, 2.0, 0.1)
SPECIAL_FLOATS = (math.nan, math.inf, -math.inf, -0.0)
MOST_EDGES = 33  # a tensor of this many squared holds every pair

Style = Callable[[Rng, Array], Array]


def random_array(
    np_rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype[Any] | str
) -> Array:
    """Everyday data: normal floats, one-digit integers, fair booleans."""
    name = dtype if isinstance(dtype, str) else DTYPE_NAMES[np.dtype(dtype)]
    size = tuple(shape)
    values: Any
    if dtypes.is_float(name):
        values = np_rng.standard_normal(size, np.float64 if name == "float64" else np.float32)
    elif name == "bool":
        values = np_rng.integers(0, 2, size, np.int8)
    elif name in dtypes.INTEGERS:
        values = np_rng.integers(0 if name in dtypes.UNSIGNED else -9, 10, size, np.int8)
    else:
        values = np_rng.standard_normal(size) + 1j * np_rng.standard_normal(size)
    return np.asarray(values).astype(NUMPY_DTYPES[name], copy=False)


def integers_with_ends(
    np_rng: np.random.Generator, low: int, high: int, shape: Sequence[int]
) -> Array:
    """From `low` up to, but not including, `high`. Both ends occur, given a few elements."""
    values = np.asarray(np_rng.integers(low, high, tuple(shape)))
    if values.size >= 4:
        values.flat[np_rng.choice(values.size, 2, replace=False)] = low, high - 1
    return values


def rounding_ties(np_rng: np.random.Generator, dtype: str, shape: Sequence[int]) -> Array:
    """The float32 at and next to the midpoints of neighbouring floats of `dtype`. The first are
    where it turns zero, denormal and infinite, and the others have every exponent."""
    limits, count = finfo(NUMPY_DTYPES[dtype]), math.prod(shape)
    tiny, least, eps = map(float, (limits.smallest_normal, limits.smallest_subnormal, limits.eps))
    top = 2.0 ** (limits.maxexp - 1)
    ends = [least / 2, 1.5 * least, tiny - least / 2, tiny + least / 2, (2 - eps / 2) * top]
    exponents = np_rng.integers(limits.minexp - limits.nmant, limits.maxexp, count)
    units = np.maximum(np.ldexp(eps, exponents), least)
    ties = (np.ldexp(np_rng.uniform(1, 2, count), exponents) // units + 0.5) * units
    middles = np.concatenate([ends, ties]).astype(np.float32)
    beside = (middles.view(np.int32)[:, None] + np.array([-1, 0, 1], np.int32)).view(np.float32)
    return np.resize(np.hstack([beside, -beside]), tuple(shape))


def restyled(style: Style, rng: Rng, array: Array) -> Array:
    """A new row-major array. Each half of a complex number takes the style by itself."""
    if array.dtype.kind == "c":
        both = np.empty_like(array)
        both.real, both.imag = (restyled(style, rng, x) for x in (array.real, array.imag))
        return both
    with np.errstate(all="ignore"):
        return np.array(style(rng, array), order="C").astype(array.dtype, copy=False)


def with_ties(rng: Rng, array: Array) -> Array:
    """A few round values, each many times."""
    pool = np.array(ROUND_FLOATS if is_float(array) else ROUND_INTEGERS).astype(array.dtype)
    return np.array(pool[rng.numpy.integers(0, len(pool), array.shape)])


def mostly_zero(rng: Rng, array: Array) -> Array:
    return sprinkle(rng, np.zeros_like(array), np.ones(1, array.dtype))


def with_specials(rng: Rng, array: Array) -> Array:
    """NaN, infinities and -0 among floats."""
    if not is_float(array):
        return with_extremes(rng, array)
    return sprinkle(rng, array, np.array(SPECIAL_FLOATS).astype(array.dtype))


def with_extremes(rng: Rng, array: Array, largest: float = math.inf) -> Array:
    """The ends of the dtype's range, or for floats of the range up to `largest`."""
    name = DTYPE_NAMES[array.dtype]
    if name == "bool":
        return array
    if is_float(array):
        limits = finfo(array.dtype)
        highest = min(float(limits.max), largest)
        ends = [-highest, highest, limits.smallest_normal, limits.smallest_subnormal]
        return sprinkle(rng, array, np.array(ends, array.dtype))
    low, high = dtypes.integer_range(name)
    return sprinkle(rng, array, np.array([low, low + 1, high - 1, high], array.dtype))


def with_denormals(rng: Rng, array: Array) -> Array:
    if not is_float(array):
        return with_ties(rng, array)
    tiny = float(finfo(array.dtype).smallest_normal)
    return sprinkle(rng, array, (np.array([0.75, -0.25, 0.01, 1]) * tiny).astype(array.dtype))


def far_from_zero(rng: Rng, array: Array) -> Array:
    """A large mean with a small variance."""
    if not is_float(array):
        return np.asarray(array.astype(np.int64) + 110)
    return np.asarray(array + np.float32(rng.pick(1, -1) * (1000 if array.itemsize > 2 else 30)))


def off_centre(rng: Rng, array: Array) -> Array:
    """Ordinary values whose sum grows with their count."""
    return np.asarray(array.astype(np.float64) / 2 + 1) if is_float(array) else array


def scaled(rng: Rng, array: Array, factor: float) -> Array:
    """Ordinary values in another unit, as far as the dtype has room."""
    if not is_float(array):
        return array
    limits = finfo(array.dtype)
    factor = min(max(factor, 4 * float(limits.smallest_normal)), float(limits.max) / 8)
    return np.asarray(array.astype(np.float64) * factor)


def spread(rng: Rng, array: Array) -> Array:
    """Sizes from 0.001 to 300: where series end, and exponentials saturate and overflow."""
    if not is_float(array):
        return any_bits(rng, array)
    return np.copysign(10 ** rng.numpy.uniform(-3, 2.5, array.shape), array.astype(np.float32))


def any_bits(rng: Rng, array: Array) -> Array:
    """Every exponent of a float, and every bit of an integer."""
    if array.dtype == bool:
        return array
    bits = rng.numpy.integers(0, 256, array.nbytes, np.uint8).view(array.dtype)
    return np.where(bits == bits, bits, array.reshape(-1)).reshape(array.shape)  # no signalling NaN


def near_one(rng: Rng, array: Array) -> Array:
    """So that a long product neither vanishes nor overflows."""
    if not is_float(array):
        return np.asarray(array.astype(np.int64) | 1)
    return np.asarray(1 + array.astype(np.float64) / 64)


def halves(rng: Rng, array: Array) -> Array:
    """Whole numbers, and the ties of rounding."""
    return np.asarray(np.round(array.astype(np.float64) * 6) / 2) if is_float(array) else array


def one_sign(rng: Rng, array: Array, sign: int) -> Array:
    """Shows up a maximum or a minimum that starts from zero."""
    if array.dtype.kind in "bu":
        return np.asarray(array.astype(np.int64) + 1) if sign > 0 else np.zeros_like(array)
    return np.asarray(sign * (np.abs(array.astype(np.float64)) + (not is_float(array))))


def ramp(rng: Rng, array: Array) -> Array:
    """Along every dim, the extremes lie at the two ends."""
    ends = rng.pick((-4, 4), (4, -4)) if is_float(array) else rng.pick((0, 120), (120, 0))
    return np.linspace(*ends, array.size).reshape(array.shape)


def constant(rng: Rng, array: Array) -> Array:
    """A variance of 0, and sums whose every step rounds the same way."""
    choices = (0.1, -0.1, 3.0, -3.0) if is_float(array) else ROUND_INTEGERS
    return np.full(array.shape, rng.pick(*choices))


def huge_constant(rng: Rng, array: Array, largest: float = math.inf) -> Array:
    if not is_float(array):
        return far_from_zero(rng, constant(rng, array))
    highest = min(float(finfo(array.dtype).max), largest)
    # The mean of a power of two is exact, so its variance is 0 in any arithmetic.
    size = rng.pick(0.3 * highest, 2.0 ** math.floor(math.log2(highest) - 1))
    return np.full(array.shape, rng.pick(1, -1) * size)


def edges(rng: Rng, array: Array, operand: int = 0) -> Array:
    """Between any two operands, every pair of edge values meets in one element."""
    pool = _edge_values(DTYPE_NAMES[array.dtype])
    across, down = np.divmod(np.arange(array.size), MOST_EDGES)[::-1]
    position = across if operand == 0 else down + (operand - 1) * across
    return np.reshape(pool[position % MOST_EDGES % len(pool)], array.shape)


@functools.cache
def _edge_values(name: str) -> Array:
    dtype = NUMPY_DTYPES[name]
    if name == "bool":
        return np.array([False, True])
    if name in dtypes.INTEGERS:
        low, high = dtypes.integer_range(name)
        bits = 8 * dtype.itemsize
        wanted = [low, -1, high, low + 1, high - 1, *ROUND_INTEGERS, -2, 7, bits - 1, bits, 100]
        wanted += [bits + 1, 128, 256, 2**24 + 1, 2**31, 2**32, -(2**32) - 1, 2**53 + 1]
        return np.array([n for n in dict.fromkeys(wanted) if low <= n <= high], dtype)
    limits = finfo(dtype)
    eps, denormal = float(limits.eps), float(limits.smallest_subnormal)
    signed = [math.inf, float(limits.max), denormal, 0.5, 1, 1.5, 2, 2.5, 3, 100, 1 / eps + 1]
    others = [math.nan, 0.0, -0.0, float(limits.smallest_normal), 1 + eps, 1 - eps / 2, 0.1]
    others += [0.5 - eps / 4, math.pi, 2.0**31, 2.0**63]
    return np.array([*others, *signed, *(-x for x in signed)]).astype(dtype)


def sprinkle(rng: Rng, array: Array, pool: Array) -> Array:
    """So few that most rows of a reduction or a product stay clear of them. Often at an end."""
    flat = array.flatten()
    if flat.size:
        count = rng.between(1, math.isqrt(flat.size) // 2 + 1)
        places = rng.numpy.integers(0, flat.size, count)
        places[0] = rng.pick(0, -1, -1, places[0])
        flat[places] = np.resize(rng.numpy.permutation(pool), count)
    return flat.reshape(array.shape)


STYLES: dict[str, Style] = {
    "everyday": lambda rng, array: array,
    "ties": with_ties,
    "mostly zero": mostly_zero,
    "specials": with_specials,
    "extremes": with_extremes,
    "denormals": with_denormals,
    "far from zero": far_from_zero,
    "off centre": off_centre,
    "spread": spread,
    "any bits": any_bits,
    "near one": near_one,
    "halves": halves,
    "negative": functools.partial(one_sign, sign=-1),
    "positive": functools.partial(one_sign, sign=1),
    "ramp": ramp,
    "constant": constant,
    "huge constant": huge_constant,
    "edges": edges,
}
