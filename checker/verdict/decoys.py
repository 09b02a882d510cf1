"""Wrong answers that a bound must reject, or else passing it is inconclusive."""

from __future__ import annotations

import numpy as np

from opforge.core.arrays import Array

DECOYS = {"zeros": 0.0, "values 10% too small": 0.9}  # as multiples of the right answer
# For a program's result, the side that is scaled may itself be the one that is too small.
TWO_SIDED_DECOYS = {**DECOYS, "values 10% too large": 1 / 0.9}
_SURELY_SHARP = 0.04  # an element with less than this share of itself allowed rejects them all


def is_surely_sharp(allowed: Array, centre: Array) -> Array:
    """Where one element is enough, so that no decoy need be tried."""
    return np.asarray(allowed < _SURELY_SHARP * np.abs(centre))


def decoy_of(x: Array, factor: float) -> Array:
    return np.where(np.isfinite(x), np.asarray(factor * x.astype(np.float64)).astype(x.dtype), x)
