"""The error function's relatives and the modified Bessel functions, from their series."""

from __future__ import annotations

import math
from functools import partial
from statistics import NormalDist

import numpy as np

from .maths import of_reals, on_each
from .numbers import FLOAT64, Array
from .table import reference

PI = 4 * np.arctan(np.longdouble(1))


def longer(x: Array) -> Array:
    """With at least 11 more bits than float64, on x86-64 and AArch64."""
    return np.asarray(x, np.longdouble)


def _erfcx(x: Array) -> Array:
    y = longer(x)
    far = np.where(x > 25, np.minimum(y, 1e300), 25)  # as x87 is slow on NaN and infinities
    term = total = np.ones_like(y)
    for k in range(1, 10):
        term = term * (1 - 2 * k) / (2 * far * far)
        total = total + term
    return np.where(x > 25, total / (y * np.sqrt(PI)), np.exp(y * y) * on_each(math.erfc, x))


def _inverse(centre: Array, tail: Array) -> Array:
    """The y whose erf is `centre`, and whose erfc is `tail`, by Newton's method. Either is exact
    if it is the smaller."""
    is_inside = (tail > 0) & (tail <= 1)
    start = on_each(NormalDist().inv_cdf, np.where(is_inside, np.maximum(tail / 2, 5e-324), 0.5))
    y = np.abs(start) / math.sqrt(2)
    limit = np.where(tail == 0, np.inf, np.nan)
    centre, tail = np.where(is_inside, centre, 0), np.where(is_inside, tail, 1)
    for _ in range(2):
        square, scaled = np.square(longer(y)), _erfcx(y)
        by_centre = (centre - on_each(math.erf, y)) * np.exp(square)
        by_tail = (np.log(scaled / tail) - square) * scaled
        y = (y + np.where(centre < 0.5, by_centre, by_tail) * np.sqrt(PI) / 2).astype(FLOAT64)
    return np.where(is_inside, y, limit)


def _erfinv(x: Array) -> Array:
    return np.asarray(np.copysign(_inverse(np.abs(x), 1 - np.abs(x)), x))


def _ndtri(p: Array) -> Array:
    size = _inverse(np.abs(2 * p - 1), 2 * np.minimum(p, 1 - p))
    return np.asarray(np.copysign(size * np.sqrt(np.longdouble(2)), p - 0.5))


def _scaled_bessel(order: int, x: Array) -> Array:
    y = np.abs(longer(x))
    is_near, is_far = y < 25, (y >= 25) & np.isfinite(y)
    near, far = y[is_near], y[is_far]
    term = series = np.exp(-near) * (near / 2) ** order
    for k in range(1, 50):
        term = term * (near * near / (4 * k * (k + order)))
        series = series + term
    term = expansion = 1 / np.sqrt(2 * PI * far)
    for k in range(1, 25):
        term = term * (((2 * k - 1) ** 2 - 4 * order) / (8 * k * far))
        expansion = expansion + term
    size = np.where(np.isnan(y), y, 0)
    size[is_near], size[is_far] = series, expansion
    return np.asarray(np.copysign(size, x) if order else size)


def _i0(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, _scaled_bessel(0, x) * np.exp(np.abs(longer(x))))


reference("erfc")(of_reals(partial(on_each, math.erfc)))
reference("special_erfcx")(of_reals(_erfcx))
reference("erfinv")(of_reals(_erfinv))
reference("special_ndtri")(of_reals(_ndtri))
reference("special_i0e")(of_reals(partial(_scaled_bessel, 0)))
reference("special_i1e")(of_reals(partial(_scaled_bessel, 1)))
reference("i0")(of_reals(_i0))
