"""What one generated call should be like, as far as the op's rules and hints allow."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from opforge.core import dtypes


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
    ANY = "any"


@dataclass(frozen=True)
class Focus:
    """One dim of a given size."""

    size: int
    place: Place
    # It is a dim that the op works along or, if the op names none, one of its first tensor.
    leading: bool = True
    rows: int | None = None  # the size of the one other dim
    # With more than 1, the tensor has at least so many such lines, each with a result of its own.
    # If the op names no dim and the place is ANY, `leading` then means the last dim.
    lines: int = 1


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
    broadcast: tuple[str, str] | None = None  # a key of `rng.BROADCASTS` for each operand
    values: str | None = None  # of `contents.STYLES` or `values.BY_LINE`; None keeps to one answer
    mask: str | None = None  # a key of `lines.MASKS`, for bool tensors
    layout: str | None = None  # a key of `layouts.LAYOUTS` or `layouts.THROUGHOUT`
    number: float | None = None  # for the first Scalar argument
    bare: bool | None = None  # whether Python numbers stand for 0-d tensors
    tuned: int | None = None  # which of the choices of a hint's `tuned`
    covering: bool = False  # chosen among attempts, for the pairs of options and ranks that it has
