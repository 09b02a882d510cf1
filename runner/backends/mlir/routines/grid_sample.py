"""Sampling images at the points of a grid: a gather for each tap, of all channels at once."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..ops.gather import take_along
from ..steps import StepLowering

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


@dataclass(frozen=True)
class _Tap:
    index: Value  # always inside
    is_inside: Value
    weight: Value


@dataclass(frozen=True)
class _Axis:
    size: int
    interpolation: int
    padding: int
    align_corners: bool

    @property
    def _span(self) -> int:
        return self.size - self.align_corners

    @property
    def _edge(self) -> float:
        return 0 if self.align_corners else 0.5

    def taps(self, coordinate: Value) -> list[_Tap]:
        x = (coordinate + 1) * (self._span / 2) - self._edge
        if self.interpolation == _NEAREST:
            return [self._tap(self._padded(x).apply("round"), x.like(1))]
        if self.interpolation != _BICUBIC:
            x = self._padded(x)
        whole = x.apply("floor")
        past = x - whole
        if self.interpolation != _BICUBIC:
            return [self._tap(whole, 1 - past), self._tap(whole + 1, past)]
        weights = _far(past + 1), _near(past), _near(1 - past), _far(2 - past)
        return [self._tap(self._padded(whole + k), weight) for k, weight in enumerate(weights, -1)]

    def _padded(self, x: Value) -> Value:
        """Brought inside, unless the padding is zeros. NaN becomes 0."""
        if self.padding == _ZEROS:
            return x
        if self.padding == _REFLECTION and self._span:
            # A quotient that is one off does no harm, as the reflection is continuous.
            period, distance = 2 * self._span, abs(x + self._edge)
            within = abs(distance - (distance * (1 / period)).apply("floor") * period)
            x = within.apply("min", period - within) - self._edge
        return (x > 0).choose(x, 0).apply("min", self.size - 1)

    def _tap(self, place: Value, weight: Value) -> _Tap:
        builder, is_inside = place.builder, place.builder.constant(1, "bool")
        if self.padding == _ZEROS or self.interpolation not in (_NEAREST, _BICUBIC):
            is_inside = (place >= 0) & (place <= self.size - 1)
        index = builder.convert(place, "int32" if self.size < 2**30 else "int64")
        index = builder.convert(index.apply("max", 0).apply("min", self.size - 1), "int64")
        return _Tap(index, is_inside, weight)


def _near(distance: Value) -> Value:
    """Keys' cubic with a = -0.75, up to 1; `_far` is the rest. In factors, its zeros are exact."""
    return (distance - 1) * ((distance * 1.25 - 1) * distance - 1)


def _far(distance: Value) -> Value:
    return (distance - 1) * (distance - 2) * (distance - 2) * -0.75


def grid_sample(step: StepLowering, out: Tensor, self: Tensor, grid: Tensor, *modes: Any) -> None:
    """`modes` are the interpolation, the padding and align_corners."""
    builder, image, points = step.builder, step.computable(self), step.computable(grid)
    (batch, channels, height, width), shape = image.shape, out.shape
    if out.numel == 0:
        return
    pixels = builder.transpose(builder.reshape(image, (batch, channels, height * width)), (0, 2, 1))
    points = builder.reshape(points, (batch, shape[2] * shape[3], 2))
    across, down = (
        _Axis(size, *modes).taps(builder.slice(points, 2, axis, 1))
        for axis, size in enumerate((width, height))
    )
    total = builder.either_zero(image.dtype)
    for y, x in itertools.product(down, across):
        found = take_along(pixels, 1, y.index * width + x.index)
        total = total + (y.is_inside & x.is_inside).choose(found, 0) * (y.weight * x.weight)
    step.write(out, builder.reshape(builder.transpose(total, (0, 2, 1)), shape))
