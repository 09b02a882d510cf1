"""Pooling and resampling: a dialect's pooling op where the windows slide evenly, and otherwise a
gather and a reduction for each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, converted
from opforge.core.checks import Window
from opforge.runner.backends.taps import Taps

from ..ir import constants
from ..ir.builder import Builder
from ..ir.geometry import Sliding
from ..ir.value import Shape, Value, around, replaced
from .extremes import is_extreme
from .gather import take
from .sums import LONGEST_SUM, reduce


class Pooling:
    """Windows over the last dims of `source`. None of its results may be empty."""

    def __init__(
        self, source: Value, windows: Sequence[Sequence[Window]], is_weighted: bool
    ) -> None:
        self._builder = source.builder
        self._source = source
        self._is_weighted = is_weighted
        lead = source.rank - len(windows)
        self._windows = dict(enumerate(windows, lead))
        self._axes = {d: Taps.of(w, source.shape[d], is_weighted) for d, w in self._windows.items()}
        self._shape = (*source.shape[:lead], *map(len, windows))
        self._has_taps = _outer([axis.counts > 0 for axis in self._axes.values()]).astype(bool)

    def picked(self) -> Value:
        value = self._source
        if self._has_taps.any():
            # Axes that shrink come first, so that the others have less to move.
            for dim, axis in self._by_growth():
                value = take(value, dim, axis.places()[:, 0])
        return self._or_else(value, 0)

    def summed(self) -> Value:
        value = self._source
        divisors = _outer([axis.numbers[:, 0] for axis in self._axes.values()])
        if not self._has_taps.any():
            return self._or_else(value, 0)
        total = None
        slides = None if self._is_weighted else self._slides()
        if slides and math.prod(slide.size for slide in slides) <= LONGEST_SUM:
            counts = _outer([axis.counts for axis in self._axes.values()])
            if np.array_equal(divisors, counts) and (mean := self._pool("mean", value, slides)):
                return mean
            is_whole = (divisors == math.prod(slide.size for slide in slides)).all()
            if is_whole and (mean := self._pool("padded_mean", value, slides)):
                return mean
            total = self._pool("sum", value, slides)
        if total is None:
            total = value
            for dim, axis in self._by_growth():
                total = _sum_along(total, dim, axis, self._is_weighted)
        return self._or_else(_divided(total, divisors), 0)

    def extreme(self, reducer: str) -> tuple[Value, Value]:
        """The values and their positions."""
        builder, best = self._builder, self._source
        nothing = constants.identity(reducer, best.dtype)
        if not self._has_taps.any():
            return self._or_else(best, nothing), builder.constant(0, "int64", self._shape)
        plane = best.shape[-len(self._axes) :]
        count = math.prod(plane)
        keys = builder.iota([count], 0, "int32" if count < 2**31 else "int64")
        keys = builder.reshape(keys, plane)
        # The lowest key wins: that of the first extreme, or the negative one of the last NaN.
        if best.dtype in dtypes.FLOATS:
            keys = best.apply("isnan").choose(keys.apply("bit_not"), keys)
        keys = builder.broadcast(keys, best.shape)
        pooled = found = None
        if slides := self._slides():
            pooled = self._pool(reducer, best, slides)
            pair = self._cropped(best, slides), self._cropped(keys, slides)
            found = builder.emit_pooled_keys(reducer, *pair, _without_crops(slides), self._shape)
        if pooled and found:
            best, keys = pooled, found
        else:
            best, keys = self._chosen_by_axis(reducer, keys, count - 1)
            best = pooled or best
        if best.dtype in dtypes.FLOATS:
            keys = keys.apply("max", keys.apply("bit_not"))
        return self._or_else(best, nothing), builder.convert(self._or_else(keys, 0), "int64")

    def _chosen_by_axis(self, reducer: str, keys: Value, last_key: int) -> tuple[Value, Value]:
        builder, best = self._builder, self._source
        for dim, axis in reversed(self._axes.items()):
            shape, taps = replaced(best.shape, dim, len(axis)), _taps(best, dim, axis)
            best = reduce(reducer, taps, [2])
            keys = is_extreme(taps, best).choose(_taps(keys, dim, axis), last_key)
            best, keys = (builder.reshape(part, shape) for part in (best, reduce("min", keys, [2])))
        return best, keys

    def _by_growth(self) -> list[tuple[int, Taps]]:
        lengths = self._source.shape
        return sorted(self._axes.items(), key=lambda item: len(item[1]) / lengths[item[0]])

    def _slides(self) -> list[Sliding] | None:
        lengths = self._source.shape
        slides = [s for d, each in self._windows.items() if (s := Sliding.of(each, lengths[d]))]
        is_one_window = all(len(axis) == 1 for axis in self._axes.values())  # a reduction
        return slides if len(slides) == len(self._axes) and not is_one_window else None

    def _pool(self, reducer: str, value: Value, slides: list[Sliding]) -> Value | None:
        cropped = self._cropped(value, slides)
        return self._builder.emit_pool(reducer, cropped, _without_crops(slides), self._shape)

    def _cropped(self, value: Value, slides: list[Sliding]) -> Value:
        """Less what lies after the last window."""
        for dim, slide in zip(self._axes, slides, strict=True):
            value = self._builder.slice(value, dim, 0, value.shape[dim] + min(slide.high, 0))
        return value

    def _or_else(self, value: Value, number: float) -> Value:
        """With `number` for each window that has no taps."""
        if not self._has_taps.any():
            return self._builder.constant(number, value.dtype, self._shape)
        return _table(self._builder, self._has_taps, "bool").choose(value, number)


def _without_crops(slides: list[Sliding]) -> list[Sliding]:
    return [replace(slide, high=max(slide.high, 0)) for slide in slides]


def _outer(lines: Sequence[Array]) -> Array:
    """The product of one entry from each line. A line of equal entries counts as one entry."""
    short = [line[:1] if (line == line[0]).all() else line for line in lines]
    return np.asarray(functools.reduce(np.multiply.outer, short))


def _table(builder: Builder, array: Array, dtype: str, shape: Shape | None = None) -> Value:
    array = converted(array, dtype)
    if (array == array.flat[0]).all():
        return builder.known(np.array(array.flat[0]), ())
    return builder.known(array, shape or array.shape)


def _taps(value: Value, dim: int, axis: Taps) -> Value:
    """[earlier dims, windows, taps, later dims]"""
    places = axis.places()
    taken = take(value, dim, places.reshape(-1))
    return value.builder.reshape(taken, around(value.shape, dim, *places.shape))


def _sum_along(value: Value, dim: int, axis: Taps, is_weighted: bool) -> Value:
    builder, is_tap = value.builder, np.arange(axis.most) < axis.counts[:, None]
    weights = axis.numbers[:, 1 : 1 + axis.most] if is_weighted else is_tap
    terms, shape = _taps(value, dim, axis), (*weights.shape, 1)
    if is_weighted:
        terms = terms * _table(builder, weights, value.dtype, shape)
    # A weight of 0 would not hide an infinite tap.
    terms = _table(builder, weights != 0, "bool", shape).choose(terms, 0)
    return builder.reshape(reduce("sum", terms, [2]), replaced(value.shape, dim, len(weights)))


def _divided(total: Value, divisors: Array) -> Value:
    builder = total.builder
    if total.dtype in dtypes.FLOATS:
        return total / _table(builder, divisors, total.dtype)
    if (divisors == 1).all():
        return total
    return builder.convert(total, "int64").apply("divide", _table(builder, divisors, "int64"))
