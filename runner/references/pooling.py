"""Pooling over the last dims, one dim after the other."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .error_scales import finite, of_sum, size_of, unless_overflowing
from .numbers import Array, convert, is_float, rounded, widen
from .sums import summed
from .table import reference

# For each output position on one axis, a row of input positions and a row of their weights.
Taps = tuple[Array, Array]
Windows = tuple[list[Taps], Array]  # the taps of each axis, and each output's divisor


def pair(values: list[int]) -> list[int]:
    return _for_each(values, 2)


def _for_each(values: list[int], axes: int) -> list[int]:
    return values * axes if len(values) == 1 else values


def _outer(vectors: Iterable[Array]) -> Array:
    return functools.reduce(np.multiply.outer, vectors)


def taps_between(starts: Array, stops: Array, length: int, step: int = 1) -> Taps:
    """Weights are true or false. Padding is never built, since it may be far larger than the
    input."""
    first, stops = np.where(starts < 0, starts % step, starts), np.minimum(stops, length)
    most = -(-int((stops - first).max(initial=1)) // step)
    positions = first[:, None] + step * np.arange(most)
    return np.minimum(positions, length - 1), positions < stops[:, None]


def weighted_sum(x: Array, axes: Iterable[Taps]) -> Array:
    """A tap with no weight is not read, so its NaN does not spread."""
    axes = list(axes)
    for positions, weights in axes:
        terms = np.moveaxis(x, -len(axes), -1)[..., positions] * weights
        x = summed(np.where(weights != 0, terms, 0), [-1])
    return x


def _starts(length: int, reach: int, stride: int, padding: int, ceil_mode: bool) -> Array:
    """With ceil_mode the last window may stick out, but must not start beyond the input."""
    count = (length + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= length + padding:
        count -= 1
    return np.array(range(-padding, count * stride - padding, stride), np.int64)


def _regular_windows(
    rank: int,
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Windows:
    axes, counts = [], []
    geometry = (_for_each(x, rank) for x in (kernel_size, stride or kernel_size, padding or [0]))
    for length, size, step, pad in zip(self.shape[-rank:], *geometry, strict=True):
        starts = _starts(length, size, step, pad, ceil_mode)
        axes.append(taps_between(starts, starts + size, length))
        padded = np.minimum(size, length + pad - starts)
        counts.append(padded if count_include_pad else axes[-1][1].sum(-1))
    areas = _outer(count.astype(np.float64) for count in counts)
    if not is_float(self.dtype):
        areas = np.where(areas < 2.0**63, _outer(counts), np.iinfo(np.int64).max)
    return axes, np.asarray(divisor_override or areas)


def _adaptive_windows(rank: int, self: Array, output_size: list[int]) -> Windows:
    axes = []
    for length, count in zip(self.shape[-rank:], _for_each(output_size, rank), strict=True):
        edges = np.arange(count + 1) * length
        axes.append(taps_between(edges[:-1] // count, -(-edges[1:] // count), length))
    return axes, _outer(weights.sum(-1) for _, weights in axes)


def _average(self: Array, axes: list[Taps], divisor: Array) -> Array:
    total = weighted_sum(widen(self), axes)
    if is_float(self.dtype):
        return rounded(total / divisor, self.dtype)
    return convert((total - np.fmod(total, divisor)) // divisor, self.dtype)


def _of_average(windows: Callable[..., Windows]) -> Callable[..., list[Array]]:
    def error_scale(self: Array, *geometry: Any) -> list[Array]:
        axes, divisor = windows(self, *geometry)
        total, sizes = (weighted_sum(part(self), axes) for part in (finite, size_of))
        of_total = of_sum(total, sizes, math.prod(positions.shape[1] for positions, _ in axes))
        return [unless_overflowing(of_total, self.dtype) / size_of(divisor)]

    return error_scale


def _add_average(name: str, windows: Callable[..., Windows], rank: int) -> None:
    of_rank = functools.partial(windows, rank)

    @reference(name, error_scale=_of_average(of_rank))
    def average_pool(self: Array, *geometry: Any) -> Array:
        return _average(self, *of_rank(self, *geometry))


_add_average("avg_pool1d", _regular_windows, 1)
_add_average("avg_pool2d", _regular_windows, 2)
_add_average("avg_pool3d", _regular_windows, 3)
_add_average("adaptive_avg_pool1d", _adaptive_windows, 1)
_add_average("_adaptive_avg_pool2d", _adaptive_windows, 2)
_add_average("_adaptive_avg_pool3d", _adaptive_windows, 3)


def _spread(grad: Array, self: Array, axes: list[Taps], divisor: Array) -> Array:
    """Each window's gradient, shared among its taps."""
    x = grad / divisor
    for (positions, inside), length in zip(axes, self.shape[-len(axes) :], strict=True):
        windows = np.moveaxis(x, -len(axes), 0)
        totals = np.zeros((length, *windows.shape[1:]))
        np.add.at(totals, positions[inside], windows[np.nonzero(inside)[0]])
        x = np.moveaxis(totals, 0, -1)
    return x


def _add_gradient(name: str, windows: Callable[..., Windows]) -> None:
    def error_scale(grad: Array, self: Array, *geometry: Any) -> list[Array]:
        axes, divisor = windows(grad, self, *geometry)
        total = _spread(finite(grad), self, axes, divisor)
        sizes = _spread(size_of(grad), self, axes, size_of(divisor))
        overlaps = (np.bincount(positions[inside]).max(initial=1) for positions, inside in axes)
        return [unless_overflowing(of_sum(total, sizes, int(math.prod(overlaps))), self.dtype)]

    @reference(name, error_scale=error_scale)
    def gradient(grad: Array, self: Array, *geometry: Any) -> Array:
        return rounded(_spread(widen(grad), self, *windows(grad, self, *geometry)), self.dtype)


_add_gradient("avg_pool2d_backward", lambda _, *arguments: _regular_windows(2, *arguments))
_add_gradient(
    "_adaptive_avg_pool2d_backward",
    lambda grad, self: _adaptive_windows(2, self, list(grad.shape[-2:])),
)


def _winners(values: Array, origins: Array, taps: Taps, rank: int) -> tuple[Array, Array]:
    """Along the last dim, the first of the largest or else the last NaN. Then rotates the dims."""
    positions, inside = taps
    # A tap outside repeats the one before it, which changes no winner.
    positions = np.maximum.accumulate(np.where(inside, positions, 0), -1)
    candidates = values[..., positions]
    nans = np.isnan(candidates)
    last_nan = positions.shape[1] - 1 - nans[..., ::-1].argmax(-1)
    best = np.where(nans.any(-1), last_nan, candidates.argmax(-1))
    chosen = positions[np.arange(len(positions)), best]
    values, origins = (np.take_along_axis(x, chosen, -1) for x in (values, origins))
    return np.moveaxis(values, -1, -rank), np.moveaxis(origins, -1, -rank)


def _largest(self: Array, axes: list[Taps]) -> tuple[Array, Array]:
    """A dilated window may miss the input. It then gives the lowest value, at position 0."""
    size = self.shape[-len(axes) :]
    values, origins = (
        widen(self),
        np.broadcast_to(np.arange(math.prod(size)).reshape(size), self.shape),
    )
    for taps in reversed(axes):
        values, origins = _winners(values, origins, taps, len(axes))
    found = _outer(inside.any(-1) for _, inside in axes)
    lowest = -np.inf if is_float(self.dtype) else np.iinfo(self.dtype).min
    return convert(np.where(found, values, lowest), self.dtype), np.where(found, origins, 0)


def _max_pool(
    rank: int,
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[Array, Array]:
    axes, lists = [], (kernel_size, stride or kernel_size, padding or [0], dilation or [1])
    geometry = (_for_each(values, rank) for values in lists)
    for length, size, step, pad, gap in zip(self.shape[-rank:], *geometry, strict=True):
        reach = (size - 1) * gap + 1
        starts = _starts(length, reach, step, pad, ceil_mode)
        axes.append(taps_between(starts, starts + reach, length, gap))
    return _largest(self, axes)


def _adaptive_max_pool(rank: int, self: Array, output_size: list[int]) -> tuple[Array, Array]:
    return _largest(self, _adaptive_windows(rank, self, output_size)[0])


for _rank in (2, 3):
    reference(f"max_pool{_rank}d_with_indices", exact=True)(functools.partial(_max_pool, _rank))
    reference(f"adaptive_max_pool{_rank}d", exact=True)(
        functools.partial(_adaptive_max_pool, _rank)
    )
