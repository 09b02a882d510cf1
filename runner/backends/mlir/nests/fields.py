"""Values whose dims are loops. An expression is computed for all turns of its loops at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir.value import Value


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop of two turns or more, as a dim."""

    size: int
    depth: int  # how many loops are round it


Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Field:
    """It has a dim for each loop that it depends on, in whatever order it was made."""

    value: Value
    axes: Axes = ()

    @staticmethod
    def of(value: Value, axes: Sequence[Axis]) -> Field:
        """`value` has the axes' elements in row-major order, in any shape."""
        if value.is_splat:
            return Field(value.builder.known(value.known, ()))
        return Field(value.builder.reshape(value, sizes_of(axes)), tuple(axes))

    def aligned(self, axes: Sequence[Axis]) -> Value:
        """It broadcasts to those axes, which include its own."""
        builder = self.value.builder
        order = [self.axes.index(axis) for axis in axes if axis in self.axes]
        shape = [axis.size if axis in self.axes else 1 for axis in axes]
        return builder.reshape(builder.transpose(self.value, order), shape if self.axes else ())

    def spread(self, axes: Sequence[Axis]) -> Value:
        return self.value.builder.broadcast(self.aligned(axes), sizes_of(axes))

    def grouped(self, *groups: Sequence[Axis]) -> Value:
        """With one dim for each group of axes."""
        spread = self.spread([axis for group in groups for axis in group])
        return spread.builder.reshape(spread, [count_of(group) for group in groups])

    def converted(self, dtype: str) -> Field:
        return Field(self.value.builder.convert(self.value, dtype), self.axes)

    def like(self, number: float) -> Field:
        return Field(self.value.like(number))


def sizes_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def count_of(axes: Iterable[Axis]) -> int:
    return math.prod(sizes_of(axes))


def in_loop_order(axes: Iterable[Axis]) -> Axes:
    return tuple(sorted(dict.fromkeys(axes), key=lambda axis: axis.depth))


def joint_axes(fields: Sequence[Field]) -> Axes:
    """A field that has them all keeps its order, and so is not transposed."""
    axes = in_loop_order(axis for field in fields for axis in field.axes)
    return next((field.axes for field in fields if len(field.axes) == len(axes)), axes)


def apply(name: str, *given: Field | float) -> Field:
    fields = [each for each in given if isinstance(each, Field)]
    axes = joint_axes(fields)
    args = (each.aligned(axes) if isinstance(each, Field) else each for each in given)
    return Field.of(fields[0].value.builder.apply(name, *args), axes)


def joined(name: str, fields: Iterable[Field]) -> Field:
    return functools.reduce(functools.partial(apply, name), fields)


def masked(masks: Sequence[Field], field: Field, otherwise: Field | float) -> Field:
    return apply("select", joined("and", masks), field, otherwise) if masks else field
