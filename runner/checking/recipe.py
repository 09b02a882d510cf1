"""What one drawn call should be like, as far as the op's rules and hints allow."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from ...generator import dtypes


class Scale(Enum):
    PLAIN = "plain"  # small and never empty, for a person to read
    SMALL = "small"  # 0-d, zero-sized and dims of 1
    VECTOR = "vector"  # around the widths of vectors and tiles
    BLOCKS = "blocks"  # several dims at once that are longer than a tile
    LARGE = "large"  # enough work for threads


class Place(Enum):
    INNER = "inner"
    MIDDLE = "middle"
    OUTER = "outer"


@dataclass(frozen=True)
class Focus:
    """One dim of a given size."""

    size: int
    place: Place
    # It is a dim that the op works along or, if the op names none, one of its first tensor.
    leading: bool = True
    rows: int | None = None  # the size of the one other dim


@dataclass(frozen=True)
class Recipe:
    """Whatever is None is left to chance."""

    scale: Scale
    dtype: str
    dtypes: tuple[str, ...] = dtypes.ALL  # the others that it may use
    mixed: bool = False
    turn: int | None = None  # successive turns go round the values of each option
    rank: int | None = None
    focus: Focus | None = None
    broadcast: tuple[str, str] | None = None  # a key of `chance.BROADCASTS` for each operand
    values: str | None = None  # a key of `contents.STYLES`; None keeps to a single right answer
    layout: str | None = None  # a key of `layouts.LAYOUTS`
    number: float | None = None  # for the first Scalar argument
    tuned: int | None = None  # which of the choices of a hint's `tuned`
