"""Seeded choices: of one thing among several, and of sizes and shapes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from .recipe import Focus, Place, Recipe, Scale

T = TypeVar("T")

THREADED_ELEMENTS = 100_000
VECTOR_SIZES = (7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 97, 127, 128, 129)
_SMALL_SIZES = (0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 5, 6, 7)
_MOST_VECTOR_ELEMENTS = 10_000
_MOST_FOCUSED_ELEMENTS = 200_000
_MOST_OPTIONS = 12  # more choices than this are a range, of which the ends matter

# Shapes that broadcast to a given one.
BROADCASTS: dict[str, Callable[[list[int]], list[int]]] = {
    "whole": lambda shape: shape,
    "0-d": lambda shape: [],
    "ones": lambda shape: [1] * len(shape),
    "row": lambda shape: shape[-1:],
    "column": lambda shape: [*shape[:-1], 1][: len(shape)],
    "even": lambda shape: [1 if (len(shape) - d) % 2 else n for d, n in enumerate(shape)],
    "odd": lambda shape: [n if (len(shape) - d) % 2 else 1 for d, n in enumerate(shape)],
}


class Rng:
    """For one attempt at a call."""

    def __init__(self, np_rng: np.random.Generator, recipe: Recipe | None = None) -> None:
        self.numpy = np_rng
        self.recipe = recipe or Recipe(Scale.SMALL, "float32")
        self.scale = self.recipe.scale
        self._unplaced = self.recipe.focus
        size = max(self._unplaced.size if self._unplaced else 1, 1)
        # The most that the sizes beside the focus may multiply to.
        self._room = min(max(_MOST_VECTOR_ELEMENTS // size, 40), _MOST_FOCUSED_ELEMENTS // size)
        self._lines = self._unplaced.lines if self._unplaced else 1  # that no size has given yet
        self._operands = 0

    def happens(self, probability: float) -> bool:
        return self.numpy.random() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends included."""
        return int(self.numpy.integers(low, high + 1))

    def pick(self, *choices: T) -> T:
        if not choices:
            raise ValueError("there is nothing to pick from")
        return choices[int(self.numpy.random() * len(choices))]

    def option(self, name: str, choices: Sequence[T]) -> T:
        """Among n choices, turns 0 to n - 1 take each once, and so do the next n."""
        turn = self.recipe.turn
        if len(choices) > _MOST_OPTIONS and self.happens(0.4):
            return self.pick(*choices[:2], *choices[-2:])
        if turn is None or not 0 < len(choices) <= _MOST_OPTIONS:
            return self.pick(*choices)
        # Each round starts elsewhere, so that options do not move in step.
        start = zlib.adler32(str(zlib.crc32(f"{name} {turn // len(choices)}".encode())).encode())
        return choices[(start + turn) % len(choices)]

    def shuffled(self, items: Iterable[T]) -> list[T]:
        ordered = list(items)
        return [ordered[i] for i in self.numpy.permutation(len(ordered))]

    def size(self) -> int:
        if self.recipe.focus:
            if self._unplaced and self.happens(0.5):
                return self._place_focus()
            # Such sizes seldom all meet in one tensor, and a 1 often picks a simpler path.
            return self._beside() if self._room > 1 else self.pick(1, 2, 2)
        if self.scale is Scale.PLAIN:
            return self.between(2, 6)
        if self.scale is Scale.VECTOR and self.happens(0.65):
            return self.pick(*VECTOR_SIZES)
        if self.scale is Scale.BLOCKS:
            return self.between(9, 80)
        if self.scale is Scale.LARGE and self.happens(0.75):
            return self._threaded_count() if self.happens(0.1) else self.between(40, 500)
        return self.pick(*_SMALL_SIZES)

    def shape(self) -> list[int]:
        if self.recipe.focus:
            return self._shape_around(self.recipe.focus)
        if self.scale is Scale.BLOCKS:
            outer = [self.between(2, 5) for _ in range((self.recipe.rank or 3) - 2)]
            return [*self.shuffled([*outer, self.between(9, 40)]), self.size()]
        if self.recipe.rank is not None:
            return [self.pick(*_SMALL_SIZES[1:-4]) for _ in range(self.recipe.rank)]
        if self.scale is Scale.LARGE and self.happens(0.7):
            return self._factors(self._threaded_count(), self.between(1, 4))
        if self.scale is Scale.PLAIN:
            return [self.size() for _ in range(self.between(2, 3))]
        if self.scale is not Scale.VECTOR:
            rank = self.pick(0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6)
            return [self.pick(*_SMALL_SIZES) for _ in range(rank)]
        while True:
            shape = [self.size() for _ in range(self.pick(1, 2, 2, 3, 3, 4))]
            if math.prod(shape) <= _MOST_VECTOR_ELEMENTS:
                return shape

    def operand(self, shape: Sequence[int]) -> list[int]:
        """The shape of the next operand, by the recipe's pattern."""
        pattern = self.recipe.broadcast
        if pattern is None:
            return self._thinned(shape)
        self._operands += 1
        name = pattern[self._operands - 1] if self._operands <= 2 else self.pick(*pattern)
        return BROADCASTS[name](list(shape))

    def shrunk(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        if self.recipe.broadcast is None or self.happens(0.2):
            return self._thinned(shape)
        return self.operand(shape)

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

    def _thinned(self, shape: Sequence[int]) -> list[int]:
        dropped = self.between(0, len(shape)) if self.happens(0.4) else 0
        return [1 if self.happens(0.35) else n for n in shape[dropped:]]

    def _place_focus(self) -> int:
        assert self._unplaced is not None
        size, self._unplaced = self._unplaced.size, None
        return size

    def _beside(self) -> int:
        if self._lines > 1 and self.happens(0.7):
            size, self._lines = self._lines + self.pick(0, 1, 2, 4), 1
            self._room = max(self._room // size, 1)
            return size
        sizes = VECTOR_SIZES if self._room >= 9 and self.happens(0.4) else (1, 2, 2, 3, 3, 5)
        size = self.pick(*(n for n in sizes if n <= self._room))
        self._room //= size
        return size

    def _shape_around(self, focus: Focus) -> list[int]:
        place = focus.place
        if place is Place.ANY:
            place = self.pick(Place.INNER, Place.INNER, Place.OUTER, Place.OUTER, Place.MIDDLE)
        fewest = {Place.INNER: 0, Place.OUTER: 1, Place.MIDDLE: 2}[place]
        if focus.rows and self._unplaced:
            return [focus.rows, self._place_focus()]
        shape = [self._beside() for _ in range(max(fewest, self.pick(0, 1, 1, 2, 2, 3)))]
        if self._unplaced and self.happens(0.75):
            at = {Place.INNER: len(shape), Place.OUTER: 0, Place.MIDDLE: 1}[place]
            shape.insert(at, self._place_focus())
        return shape

    def _threaded_count(self) -> int:
        return self.between(THREADED_ELEMENTS, THREADED_ELEMENTS * 3 // 2)

    def _factors(self, count: int, rank: int) -> list[int]:
        """A shape of about `count` elements, often far from square."""
        shares = self.numpy.dirichlet(np.ones(rank))
        shape = sorted(round(count ** float(share)) for share in shares)[:-1]
        return self.shuffled([*shape, math.ceil(count / math.prod(shape))])
