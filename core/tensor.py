"""A tensor as the generated Python checks see it: a shape and a dtype, and perhaps data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


def dense_strides(shape: Sequence[int], dim_order: Sequence[int] | None = None) -> list[int]:
    """`dim_order` lists the dims from outermost to innermost; row-major by default."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(dim_order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, step in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and step != expected:
            return 0 in shape
        expected *= size
    return True


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the last element is from the first."""
    return sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class View:
    """How a view was made, for targets that have no strides."""

    kind: str  # permute, reshape, slice, flip, expand, flat, strided or parts
    base: Tensor
    # permute and flip: the dims; slice: dim, start, count, step; strided: offset, each stride
    args: tuple[int, ...] = ()


@dataclass(frozen=True)
class Threshold:
    """An element is whether its offset is at most `limit`."""

    limit: int


@dataclass(frozen=True)
class Noise:
    """An element is the top 24 bits, as a fraction, of one word of Threefry-2x32-20. The seed is
    the key, and the element's offset is the counter."""

    seed: int
    word: int


@dataclass(eq=False)
class Tensor:
    shape: list[int]
    dtype: str
    strides: list[int]  # in elements of the root, or of the nearest flat view
    name: str = ""  # of the argument
    data: Any = None  # a NumPy array, when the values are known
    number: bool | int | float | None = None  # the Python number that this stands for
    is_positions: bool = False  # has no data: each element follows from its offset, by the strides
    view: View | None = None
    made_from: Threshold | Noise | None = None  # None: the element is the offset itself
    # Each inclusive range that the rules demanded of some of its values.
    bounds: list[tuple[int, int]] = field(default_factory=list)

    @staticmethod
    def dense(shape: list[int], dtype: str, dim_order: list[int] | None = None) -> Tensor:
        return Tensor(list(shape), dtype, dense_strides(shape, dim_order))

    @staticmethod
    def of_number(number: bool | int | float) -> Tensor:
        dtype = {bool: "bool", int: "int64", float: "float32"}[number.__class__]
        return Tensor([], dtype, [], number=number)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def root(self) -> Tensor:
        return self.view.base.root if self.view else self

    @property
    def is_row_major(self) -> bool:
        return is_row_major(self.shape, self.strides)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
