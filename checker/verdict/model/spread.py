"""The error to allow in each element, from how far a few probes strayed from the float64 answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import Array

from ..bounds import last_place

DEVIATIONS = 6  # of a probe, which strays some 1.4 times as far as rounding to nearest does
_GROUP = 32  # elements of like size that pool their deviations
_GAP = 256  # a jump in size that sets a mask's values apart from the data
_SHORTEST_ROW = 8


def allowed_errors(centre: Array, probes: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """Always finite: a NaN or an infinity on either side adds nothing."""
    squares, is_noisy = np.zeros(centre.shape), np.ones(centre.shape, bool)
    size = np.abs(finite_part(centre))
    unit = np.where(size > 1, size, 1)  # so that no square overflows
    for probe in probes:
        error = finite_part(probe.astype(np.float64) - centre)
        squares += np.square(error / unit)
        is_noisy &= error != 0
    deviation = finite_part(np.sqrt(squares / len(probes)) * unit)
    # An element that moved in some probes only has jumped, which says nothing of the others.
    usual = _pooled(np.where(is_noisy, deviation, 0), size)
    # The worst of many elements lies further out.
    reach = max(DEVIATIONS, 2 * math.log10(max(size.size, 1)))
    return finite_part(reach * np.maximum(deviation, usual) + last_place(size, dtype))


def finite_part(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def gaps_in(sizes: Array) -> Array:
    """The places in ascending sizes at which a much larger kind of value starts."""
    return np.flatnonzero((sizes[:-1] > 0) & (sizes[1:] / _GAP > sizes[:-1])) + 1


def _pooled(deviation: Array, size: Array) -> Array:
    """Among a million elements, some barely move in any of a few probes. So each counts as moving
    no less than is usual for its size, or than that times the excess of a row that it lies in."""
    usual = _usual_for_size(deviation.ravel(), size.ravel()).reshape(size.shape)
    excess = np.divide(deviation, usual, out=np.ones(size.shape), where=deviation * usual > 0)
    factor = np.ones(size.shape)
    for axis, length in enumerate(size.shape):
        if length >= _SHORTEST_ROW and size.size:
            factor = np.maximum(factor, np.median(excess, axis, keepdims=True))
    return np.asarray(usual * factor)


def _usual_for_size(deviation: Array, size: Array) -> Array:
    """Medians, so that a few wild elements loosen no others."""
    moved = np.flatnonzero(deviation)
    if not moved.size:
        return deviation
    order = moved[np.argsort(size[moved])]
    sizes, deviations = size[order], deviation[order]
    cuts = gaps_in(sizes)
    medians = np.concatenate([_group_medians(part) for part in np.split(deviations, cuts)])
    usual = np.zeros(size.shape)
    usual[order] = medians
    # An element that never moved, such as a zero of relu, is like the next smaller one that did.
    still = deviation == 0
    below = np.maximum(np.searchsorted(sizes, size[still], "right") - 1, 0)
    is_like = sizes[below] / _GAP <= np.where(size[still] > 0, size[still], np.inf)
    usual[still] = np.where(is_like, medians[below], 0)
    return usual


def _group_medians(values: Array) -> Array:
    """The last group takes what is left over."""
    whole = max(values.size // _GROUP - 1, 0) * _GROUP
    medians = np.repeat(np.median(values[:whole].reshape(-1, _GROUP), 1), _GROUP)
    return np.concatenate([medians, np.full(values.size - whole, np.median(values[whole:]))])
