"""What is known of a tensor in terms of integers. No op is chosen for a form until it is quantized,
since the scale that it is quantized with decides the ops' constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opforge.core.arrays import Array

from ...ir.value import Shape, Value

# Of one form. Steps that reuse each other's results could otherwise make it exponentially large.
MOST_OPS = 256


@dataclass(frozen=True)
class Grid:
    """An int8 level stands for `(level - zero) * scale`."""

    scale: float
    zero: int

    def __str__(self) -> str:
        return f"scale {np.float32(self.scale)!s} and zero point {self.zero}"

    def values(self, levels: Array) -> Array:
        return (levels.astype(np.float32) - np.float32(self.zero)) * np.float32(self.scale)

    @property
    def farthest(self) -> int:
        """How far a level may be from the zero point."""
        return max(127 - self.zero, self.zero + 128)


@dataclass(frozen=True)
class Mapped:
    """A function of each element of an int8 value."""

    levels: Value
    values: Array  # at each of LEVELS, in the tensor's dtype
    grid: Grid | None = None  # that the levels were dequantized with; the values may have left it


@dataclass(frozen=True)
class Weights:
    """A dequantized constant. The arrays have the tensor's shape, by broadcasting."""

    levels: Array  # int8
    zero: Array
    scale: Array


@dataclass(frozen=True)
class Term:
    """`(integers - zero) * scale`."""

    integers: Value  # int32, or int8 levels
    scale: Array  # one number, or one for each channel, all of one sign
    largest: Array  # a bound on `abs(integers - zero)`, likewise
    zero: int = 0
    # The integers with an int32 added to each channel, where the op that makes them does that too.
    biased: Callable[[Array], Value] | None = None
    # A count, and what gives int8 `round(integers / count) + zero` for a zero point in one op.
    averaged: tuple[int, Callable[[int], Value | None]] | None = None

    def moved(self, move: Callable[[Value], Value]) -> Term:
        """The scale must broadcast to the result as it is."""
        biased, averaged = self.biased, self.averaged
        return replace(
            self,
            integers=move(self.integers),
            biased=biased and (lambda bias: move(biased(bias))),
            averaged=averaged and (averaged[0], lambda zero: (x := averaged[1](zero)) and move(x)),
        )


@dataclass(frozen=True)
class Sum:
    """Its parts broadcast to the shape."""

    shape: Shape
    terms: tuple[Term, ...]
    constant: Array

    @staticmethod
    def of(term: Term) -> Sum:
        return Sum(term.integers.shape, (term,), np.zeros(()))

    @staticmethod
    def known(array: Array | float, shape: Shape | None = None) -> Sum:
        return Sum(np.shape(array) if shape is None else shape, (), np.asarray(array, np.float64))

    @property
    def number(self) -> float | None:
        return self.constant.item() if not self.terms and self.constant.size == 1 else None

    def times(self, factor: float) -> Sum:
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms if factor)
        return Sum(self.shape, terms, self.constant * factor)

    def plus(self, other: Sum) -> Sum:
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Sum(shape, self.terms + other.terms, self.constant + other.constant)


@dataclass(frozen=True)
class Arranged:
    """Elements chosen from its parts, by position or by size. Quantizing keeps their order, so the
    parts can be quantized first."""

    parts: Sequence[Form]
    arrange: Callable[[list[Value]], Value]  # given the levels of each part

    @cached_property
    def size(self) -> int:
        return 1 + sum(map(size_of, self.parts))


@dataclass(frozen=True)
class Limited:
    """The "min" or "max" of a form and a number."""

    form: Form
    name: str
    limit: float


Form = Mapped | Weights | Sum | Arranged | Limited


def size_of(form: Form) -> int:
    """About how many ops it takes."""
    if isinstance(form, Limited):
        return 1 + size_of(form.form)
    if isinstance(form, Sum):
        return len(form.terms)
    return form.size if isinstance(form, Arranged) else 1


def grid_in(form: Form) -> Grid | None:
    """The first that any of its levels were dequantized with."""
    match form:
        case Mapped():
            return form.grid
        case Limited():
            return grid_in(form.form)
        case Arranged():
            return next(filter(None, map(grid_in, form.parts)), None)
        case Weights():
            return Grid(float(form.scale.flat[0]), int(form.zero.flat[0]))
    return None


def constant_of(weights: Weights) -> Sum:
    return Sum.known((weights.levels.astype(np.float32) - weights.zero) * weights.scale)


def may_hold_nan(form: Form) -> bool:
    """NaN wins a maximum, but its level does not."""
    match form:
        case Mapped(values=values) | Sum(constant=values):
            return bool(np.isnan(values).any())
        case Arranged():
            return any(map(may_hold_nan, form.parts))
        case Limited():
            return math.isnan(form.limit) or may_hold_nan(form.form)
    return False
