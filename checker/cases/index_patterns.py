"""What tensors of indices, offsets and lengths hold.

A pattern takes a generator, a shape, a lowest value and a top. For one seed, its values grow with
the top, so that the highest top which an op accepts can be found by bisection."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opforge.core.arrays import Array

Shape = tuple[int, ...]
Pattern = Callable[[np.random.Generator, Shape, int, int], Array]


def _between(shares: Array, low: int, top: int) -> Array:
    return np.minimum(low + (shares * (top - low + 1)).astype(np.int64), top)


def _cuts(rng: np.random.Generator, count: int) -> Array:
    """Ascending from 0 to 1. The runs between them are even, or some are empty and some long."""
    runs = rng.exponential(size=max(count - 1, 1)) ** rng.choice([0, 1, 1, 3])
    runs[rng.random(len(runs)) < rng.choice([0, 0.2, 0.2, 0.7])] = 0
    runs[rng.integers(len(runs))] += not runs.any()
    ends = np.cumsum(runs)
    return np.asarray(np.concatenate([[0], ends / ends[-1]])[:count])


def scattered(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    shares = rng.random(math.prod(shape))
    shares[rng.permutation(len(shares))[:2]] = (1, 0 if len(shares) > 2 else 0.5)[: len(shares)]
    return _between(shares, low, top).reshape(shape)


def repeating(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """Three values, each many times."""
    shares = np.resize([1, 1, rng.random(), 0, 1], math.prod(shape))
    return _between(rng.permutation(shares), low, top).reshape(shape)


def offsets(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """From the lowest to the top."""
    return _between(_cuts(rng, math.prod(shape)), low, top).reshape(shape)


def starts(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """Offsets without the last, and perhaps without the first."""
    skipped = int(rng.integers(2))
    cuts = _cuts(rng, math.prod(shape) + 1 + skipped)[skipped:-1]
    return _between(cuts, low, top).reshape(shape)


def increasing(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """Offsets with no empty run."""
    count = math.prod(shape)
    spare = offsets(rng, shape, low, max(top - count + 1, low))
    return np.asarray(spare + np.arange(count).reshape(shape))


def lengths(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """Their sum is the top."""
    count = math.prod(shape)
    spare = np.diff(offsets(rng, (count + 1,), 0, max(top - low * count, 0)))
    return np.asarray(spare + low).reshape(shape)


def distinct(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    """A permutation, if there is no room to spare."""
    return rng.permutation(increasing(rng, shape, low, top).reshape(-1)).reshape(shape)


def distinct_in_rows(rng: np.random.Generator, shape: Shape, low: int, top: int) -> Array:
    row = increasing(rng, shape[-1:], low, top).reshape(-1)
    rows = np.tile(row, (math.prod(shape[:-1]), 1))
    turned = (rows - low + rng.integers(2**31, size=(len(rows), 1))) % (row[-1] - low + 1) + low
    return rng.permuted(turned, axis=1).reshape(shape)


# How often each pattern is tried first.
FOR_INDICES: dict[Pattern, float] = {
    scattered: 12,
    repeating: 2,
    distinct: 3,
    distinct_in_rows: 1,
    offsets: 1,
    increasing: 0.5,
    starts: 0.5,
    lengths: 0.5,
}
FOR_OFFSETS = FOR_INDICES | {offsets: 60, starts: 15, increasing: 5, scattered: 4, distinct: 0.5}
FOR_COUNTS = FOR_INDICES | {lengths: 5, distinct: 1}
