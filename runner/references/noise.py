"""Random ops. An element's bits follow from the seed and its row-major position alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opforge.core.dtypes import DTYPES, NARROW_FLOATS

from .numbers import FLOAT32, Array, DType, convert, rounded, widen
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
