"""An SSA value. Its operators build more of them, so that lowerings read as formulas."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opforge.core.graph import Step

    from .builder import Builder

Shape = tuple[int, ...]
Bounds = tuple[int, int]
Ends = list[tuple[int, int]]  # how many elements go before and after each dim


class Made(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    OP = enum.auto()
    ALIAS = enum.auto()  # its operand under another dtype, which the dialect stores the same way
    IMPOSSIBLE = enum.auto()  # an error only if a result needs it
    # A loop or a branch. Its operands are the first states or the predicate, then all else it uses.
    CONTROL = enum.auto()
    PART = enum.auto()  # one of its results


@dataclass(frozen=True)
class Body:
    values: list[Value]
    results: list[Value]


@dataclass(frozen=True)
class Loop:
    arguments: list[Value]  # the states
    test: Body
    body: Body  # gives the next states


@dataclass(eq=False, slots=True)
class Value:
    builder: Builder
    made: Made
    shape: Shape
    dtype: str
    text: str = ""  # an op, with %s for each operand; or why it is impossible
    operands: tuple[Value, ...] = ()
    known: Any = None  # a constant's array, which is 0-d when all of its elements are equal
    bounds: Bounds | None = None  # of an integer's elements, where the dialect needs them proved
    step: Step | None = None  # the first one to ask for it
    name: str = ""
    work: int = 0  # scalar operations, where that is not one for each element
    reshaped_from: Value | None = None
    transposed_from: tuple[Value, Shape] | None = None  # and the dims, where the dialect notes it
    padded_from: tuple[Value, Value, Ends] | None = None  # and the fill
    looked_up_from: tuple[Value, Any] | None = None  # int8, and the array of its table
    widened_from: Value | None = None  # by a conversion that lost nothing
    rounded: Value | None = None  # the float32 nearest to a float64 that the dialect cannot hold
    limits: tuple[float, float] = (-math.inf, math.inf)  # of a float's elements, other than NaN
    is_second_result: bool = False  # of an op that has two
    is_either_zero: bool = False  # a zero whose sign does not matter
    stays_inline: bool = False  # a constant that its op cannot take from a parameter
    loop: Loop | None = None
    branches: tuple[Body, ...] = ()  # for true, and for false

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_splat(self) -> bool:
        return self.known is not None and self.known.ndim == 0

    def is_all(self, number: float) -> bool:
        return self.is_splat and bool(self.known.item() == number)

    def like(self, number: float) -> Value:
        """A 0-d constant of the same dtype."""
        return self.builder.constant(number, self.dtype)

    def apply(self, name: str, *others: Value | float) -> Value:
        return self.builder.apply(name, self, *others)

    def choose(self, then: Value | float, otherwise: Value | float) -> Value:
        return self.builder.apply("select", self, then, otherwise)

    def equals(self, other: Value | float) -> Value:
        return self.apply("eq", other)

    def __add__(self, other: Value | float) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.apply("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("div", other)

    def __radd__(self, other: float) -> Value:
        return self.like(other) + self

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Value:
        return self.like(other) * self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __lt__(self, other: Value | float) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.apply("gt", other)

    def __ge__(self, other: Value | float) -> Value:
        return self.apply("ge", other)

    def __and__(self, other: Value) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Value) -> Value:
        return self.apply("xor", other)

    def __invert__(self) -> Value:
        return self.apply("not")


def replaced(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def around(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`sizes` in place of one dim, between all earlier dims merged and all later ones merged."""
    return (math.prod(shape[:dim]), *sizes, math.prod(shape[dim + 1 :]))
