"""Seeded choices: of one thing among several, and of sizes and shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import pairwise
from typing import TypeVar

import numpy as np

T = TypeVar("T")

THREADED_ELEMENTS = 100_000
_SMALL_SIZES = (0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 5, 6, 7)
_VECTOR_SIZES = (7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 97, 127, 128, 129)
_MOST_VECTOR_ELEMENTS = 10_000


class Scale(Enum):
    PLAIN = "plain"  # small and never empty, for a person to read
    SMALL = "small"  # 0-d, zero-sized and dims of 1
    VECTOR = "vector"  # around the widths of vectors and tiles
    LARGE = "large"  # enough work for threads


class Chance:
    def __init__(self, rng: np.random.Generator, scale: Scale = Scale.SMALL) -> None:
        self.rng = rng
        self.scale = scale

    def happens(self, probability: float) -> bool:
        return self.rng.random() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends included."""
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices: T) -> T:
        if not choices:
            raise ValueError("there is nothing to pick from")
        return choices[self.between(0, len(choices) - 1)]

    def shuffled(self, items: Iterable[T]) -> list[T]:
        ordered = list(items)
        return [ordered[i] for i in self.rng.permutation(len(ordered))]

    def size(self) -> int:
        if self.scale is Scale.PLAIN:
            return self.between(2, 6)
        if self.scale is Scale.VECTOR and self.happens(0.65):
            return self.pick(*_VECTOR_SIZES)
        if self.scale is Scale.LARGE and self.happens(0.75):
            return self._threaded_count() if self.happens(0.1) else self.between(40, 500)
        return self.pick(*_SMALL_SIZES)

    def shape(self) -> list[int]:
        if self.scale is Scale.LARGE and self.happens(0.7):
            return self._factors(self._threaded_count(), self.between(1, 4))
        if self.scale is Scale.PLAIN:
            return [self.size() for _ in range(self.between(2, 3))]
        if self.scale is not Scale.VECTOR:
            rank = self.pick(0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6)
            return [self.pick(*_SMALL_SIZES) for _ in range(rank)]
        while True:
            shape = [self.size() for _ in range(self.between(1, 4))]
            if math.prod(shape) <= _MOST_VECTOR_ELEMENTS:
                return shape

    def shrunk(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        dropped = self.between(0, len(shape)) if self.happens(0.4) else 0
        return [1 if self.happens(0.35) else n for n in shape[dropped:]]

    def grown(self, shape: Sequence[int]) -> list[int]:
        """A shape that `shape` broadcasts to."""
        leading = [self.pick(1, 2, 3) for _ in range(self.pick(0, 0, 0, 1, 2))]
        return leading + [self.size() if n == 1 and self.happens(0.6) else n for n in shape]

    def partition(self, total: int) -> list[int]:
        """Sizes that add up to `total`."""
        if total == 0 and self.happens(0.3):
            return []
        count = self.pick(2, 3) if self.scale is Scale.PLAIN else self.pick(1, 2, 2, 3, 3, 5, 20)
        cuts = sorted(self.between(0, total) for _ in range(count - 1))
        return [end - start for start, end in pairwise([0, *cuts, total])]

    def _threaded_count(self) -> int:
        return self.between(THREADED_ELEMENTS, THREADED_ELEMENTS * 3 // 2)

    def _factors(self, count: int, rank: int) -> list[int]:
        """A shape of about `count` elements, often far from square."""
        shares = self.rng.dirichlet(np.ones(rank))
        shape = sorted(round(count ** float(share)) for share in shares)[:-1]
        return self.shuffled([*shape, math.ceil(count / math.prod(shape))])
