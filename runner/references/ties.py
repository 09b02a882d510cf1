"""The divisions that decide on which side of a rounding tie a quantized value falls.

A kernel may divide, or multiply by a reciprocal, and a device may miss either by a few ulp. The
checker finds the levels that this can change by asking the reference again with `nudged` quotients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from .numbers import FLOAT32, Array

_NUDGE = 4 * float(np.finfo(FLOAT32).eps)
_direction = ContextVar("direction", default=0)


@contextlib.contextmanager
def nudged(direction: int) -> Iterator[None]:
    """Meanwhile, quotients are a few float32 ulp too large, or with -1 too small."""
    token = _direction.set(direction)
    try:
        yield
    finally:
        _direction.reset(token)


def quotient(dividend: Array | float, divisor: Array | float, way: int = 1) -> Array:
    """A division by a power of two is exact everywhere, so its ties show the rounding mode."""
    return _nudged(np.asarray(np.divide(dividend, divisor)), divisor, way)


def scaled(values: Array, scale: Array) -> Array:
    """Likewise for a product."""
    return _nudged(np.asarray(values * scale), scale, 1)


def _nudged(exact: Array, scale: Array | float, way: int) -> Array:
    if not (direction := _direction.get()):
        return exact
    is_power_of_two = np.abs(np.frexp(scale)[0]) == 0.5
    return np.where(is_power_of_two, exact, exact * (1 + way * direction * _NUDGE))
