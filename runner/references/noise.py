"""Random ops. An element's bits follow from the seed and its row-major position alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opforge.core.dtypes import DTYPES, NARROW_FLOATS

from .numbers import FLOAT32, INT64, Array, DType, convert, operand, rounded, widen, working_dtype
from .table import reference

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_WORD = 2**32
_DIGITS = {name: DTYPES[name].digits for name in ("float32", *NARROW_FLOATS)}


def threefry(seed: int, counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds. The low halves of the seed and a counter are their word 0."""
    high, low = divmod(seed % _WORD**2, _WORD)
    keys = (low, high, low ^ high ^ _KEY_PARITY)
    a, b = counters.astype(np.uint32) + low, (counters >> 32).astype(np.uint32) + high
    for done in range(1, 21):
        rotation = _ROTATIONS[(done - 1) % 8]
        a += b
        b = (b << rotation | b >> (32 - rotation)) ^ a
        if done % 4 == 0:
            injection = done // 4
            a += keys[injection % 3]
            b += (keys[(injection + 1) % 3] + injection) % _WORD
    return a, b


def _uniforms(size: Sequence[int], seed: int) -> list[Array]:
    words = threefry(seed, np.arange(math.prod(size), dtype=np.uint64))
    return [((word >> 8) * 2.0**-24).reshape(size) for word in words]


@reference("rand", exact=True)
def rand(size: list[int], *, dtype: DType | None, seed: int, **_: object) -> Array:
    """Cut, not rounded, to the dtype's digits, so that it stays below 1."""
    (u, v), dtype = _uniforms(size, seed), FLOAT32 if dtype is None else dtype
    if dtype.name not in _DIGITS:
        return np.asarray(u + v * 2.0**-24)
    levels = 2.0 ** _DIGITS[dtype.name]
    return convert(np.floor(u * levels) / levels, dtype)


def _polar(size: list[int], seed: int) -> tuple[Array, Array]:
    u, v = _uniforms(size, seed)
    return np.sqrt(-2 * np.log1p(-u)), 2 * np.pi * v


def _of_randn(size: list[int], *, seed: int, **_: object) -> list[Array]:
    """Near a zero of the cosine, the angle's rounding is all that is left."""
    radius, angle = _polar(size, seed)
    return [radius * (1 + angle / 4)]


@reference("randn", error_scale=_of_randn)
def randn(size: list[int], *, dtype: DType | None, seed: int, **_: object) -> Array:
    radius, angle = _polar(size, seed)
    return rounded(radius * np.cos(angle), FLOAT32 if dtype is None else dtype)


@reference("native_dropout")
def dropout(input: Array, p: float, train: bool | None, *, seed: int) -> tuple[Array, Array]:
    """A dropped element is multiplied by 0, so a NaN or an infinity there gives NaN."""
    if train is not None and not train:
        return input, np.ones(input.shape, bool)
    mask = np.asarray(_uniforms(input.shape, seed)[0] >= p)
    return rounded(widen(input) * mask * (0 if p == 1 else 1 / (1 - p)), input.dtype), mask


@reference("randint.low", exact=True)
def randint(
    low: int, high: int, size: list[int], *, dtype: DType | None, seed: int, **_: object
) -> Array:
    """The remainder of 31 bits, or of 63 for more than 2**16 choices."""
    a, b, c = (_uniforms([3, math.prod(size)], seed)[0] * 2**24).astype(INT64)
    bits = (a * 2**24 + b) * 2**15 + c // 2**9
    drawn = low + (bits if high - low > 2**16 else bits // 2**32) % (high - low)
    return convert(drawn.reshape(size), INT64 if dtype is None else dtype)


@reference("randperm", exact=True)
def randperm(n: int, *, dtype: DType | None, seed: int, **_: object) -> Array:
    first, second = _uniforms([2, n], seed)[0]
    return convert(np.lexsort((second, first)), INT64 if dtype is None else dtype)


@reference("bernoulli.p", exact=True)
def bernoulli(self: Array, p: float, *, seed: int) -> Array:
    return convert(_uniforms(self.shape, seed)[0] < p, self.dtype)


def _waits(like: Array, seed: int) -> Array:
    u, v = _uniforms(like.shape, seed)
    is_wide = like.dtype.itemsize == 8
    share = np.maximum(u + v * 2.0**-24, 2.0**-49) if is_wide else np.maximum(u, 2.0**-25)
    return np.asarray(-np.log1p(-share))


@reference("exponential")
def exponential(self: Array, lambd: float, *, seed: int) -> Array:
    return rounded(_waits(self, seed) / operand(lambd, self.dtype), self.dtype)


@reference("multinomial")
def multinomial(self: Array, num_samples: int, replacement: bool, *, seed: int) -> Array:
    """Without replacement, the positions race, each at its weight's rate."""
    weights = widen(self) / widen(self).max(-1, keepdims=True)
    if not replacement:
        return np.argsort(_waits(self, seed) / np.abs(weights), kind="stable")[..., :num_samples]
    size, totals = [*self.shape[:-1], num_samples], np.cumsum(weights, -1)
    marks = rand(size, dtype=working_dtype(self.dtype), seed=seed) * totals[..., -1:]
    drawn = np.empty(size, INT64)
    for row in np.ndindex(self.shape[:-1]):
        drawn[row] = np.searchsorted(totals[row], marks[row], "right")
    return drawn
