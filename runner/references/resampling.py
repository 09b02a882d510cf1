"""Ops that read an image between its pixels."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from .error_scales import is_of_16_bit_steps, of_sum, size_of
from .numbers import Array, DType, convert, rounded, widen, working_dtype
from .pooling import Taps, pair, taps_between, weighted_sum
from .table import reference

Axis = tuple[int, int, float | None]  # the input's length, the output's, and the scale if given

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


def _of_coordinates(sample: Callable[[float, float], Array], dtype: DType) -> Array:
    """What rounding the source coordinates does, found by moving them as far as it could.

    `sample` takes a relative error for each axis. The error scale is infinite where that decides
    whether a NaN or an infinity is read.
    """
    eps = float(np.finfo(working_dtype(dtype)).eps)
    centre = sample(0, 0)
    worst = np.zeros(centre.shape)
    if is_of_16_bit_steps():  # in bfloat16, a coordinate past 128 has no fraction left
        return worst
    for errors in product((-2 * eps, 2 * eps), repeat=2):
        moved = sample(*errors)
        same = (moved == centre) | (np.isnan(moved) & np.isnan(centre))
        worst = np.maximum(worst, np.where(same, 0, np.abs(moved - centre)))
    return np.where(np.isnan(worst), np.inf, worst / (4 * eps))


def _axes(input: Array, size: list[int] | None, scales: list[Any] | None) -> list[Axis]:
    lengths, scales = input.shape[-2:], scales or [None, None]
    if size is None:
        size = [int(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    return list(zip(lengths, pair(size), scales, strict=True))


def _spacing(length: int, count: int, scale: float | None, align_corners: bool) -> float:
    """How far apart the outputs are, in input pixels."""
    if align_corners:
        return (length - 1) / (count - 1) if count > 1 else 0
    return 1 / scale if scale is not None and scale > 0 else length / count


@reference("upsample_nearest2d.vec", exact=True)
def upsample_nearest(
    input: Array, output_size: list[int] | None, scale_factors: list[float] | None
) -> Array:
    """The source jumps, so PyTorch's float32 steps are part of the meaning. So is its disregard of
    the scale when a length stays or doubles."""
    for dim, (length, count, scale) in enumerate(_axes(input, output_size, scale_factors), -2):
        spacing = _spacing(length, count, None if count in (length, 2 * length) else scale, False)
        source = np.arange(count).astype(np.float32) * np.float32(spacing)
        input = np.take(input, np.minimum(source.astype(np.int64), length - 1), dim)
    return input


def _unchanged(length: int) -> Taps:
    return np.arange(length)[:, None], np.ones((length, 1))


def _linear_taps(axis: Axis, align_corners: bool, error: float) -> Taps:
    length, count, _ = axis
    if count == length:
        return _unchanged(length)
    half = 0 if align_corners else 0.5
    source = (np.arange(count) + half) * _spacing(*axis, align_corners) - half
    source = np.clip(source + error * (np.abs(source) + 1), 0, length - 1)[:, None]
    positions = source.astype(np.int64) + np.arange(2)
    return np.minimum(positions, length - 1), np.where([0, 1], source % 1, 1 - source % 1)


def _of_bilinear(
    input: Array, size: list[int] | None, align_corners: bool, scales: list[float] | None
) -> list[Array]:
    def sample(*errors: float) -> Array:
        return weighted_sum(widen(input), taps(*errors))

    def taps(*errors: float) -> list[Taps]:
        axes = zip(_axes(input, size, scales), errors, strict=True)
        return [_linear_taps(axis, align_corners, error) for axis, error in axes]

    # In 16 bits, a small weight is what is left of 1 minus a rounded one.
    raised = [(at, w + (w > 0) * is_of_16_bit_steps() / 4) for at, w in taps(0, 0)]
    return [weighted_sum(size_of(input), raised) + _of_coordinates(sample, input.dtype)]


@reference("upsample_bilinear2d.vec", error_scale=_of_bilinear)
def upsample_bilinear(
    input: Array, output_size: list[int] | None, align_corners: bool, scales: list[float] | None
) -> Array:
    taps = [_linear_taps(axis, align_corners, 0) for axis in _axes(input, output_size, scales)]
    return rounded(weighted_sum(widen(input), taps), input.dtype)


def _triangle_taps(axis: Axis, align_corners: bool, error: float) -> Taps:
    """A triangle that widens when the image shrinks. What lies inside the input adds up to 1."""
    length, count, _ = axis
    if count == length:
        return _unchanged(length)
    spacing = _spacing(*axis, align_corners)
    radius, centres = max(spacing, 1), (np.arange(count) + 0.5) * spacing
    centres += error * (centres + radius)
    starts, stops = (np.clip(centres + side + 0.5, 0, length) for side in (-radius, radius))
    positions, inside = taps_between(starts.astype(np.int64), stops.astype(np.int64), length)
    weights = inside * np.maximum(1 - np.abs(positions + 0.5 - centres[:, None]) / radius, 0)
    totals = weights.sum(-1, keepdims=True)
    return positions, weights / np.where(totals == 0, 1, totals)


def _of_antialiased(self: Array, size: list[int], align_corners: bool, *scales: Any) -> list[Array]:
    def sample(*errors: float) -> Array:
        return weighted_sum(widen(self), taps(*errors))

    def taps(*errors: float) -> list[Taps]:
        axes = zip(_axes(self, size, list(scales)), errors, strict=True)
        return [_triangle_taps(axis, align_corners, error) for axis, error in axes]

    # A small weight is what is left of 1 - distance, so it is as uncertain as the largest.
    raised = [(at, w + (w > 0) * w.max(-1, keepdims=True) / 4) for at, w in taps(0, 0)]
    count = raised[0][0].shape[1] * raised[1][0].shape[1]
    summed = of_sum(size_of(sample(0, 0)), weighted_sum(size_of(self), raised), count)
    return [summed + _of_coordinates(sample, self.dtype)]


@reference("_upsample_bilinear2d_aa", error_scale=_of_antialiased)
def upsample_antialiased(self: Array, size: list[int], align_corners: bool, *scales: Any) -> Array:
    taps = [_triangle_taps(axis, align_corners, 0) for axis in _axes(self, size, list(scales))]
    return rounded(weighted_sum(widen(self), taps), self.dtype)


def _in_pixels(grid: Array, length: int, align_corners: bool) -> Array:
    return (grid + 1) * ((length - 1) / 2) if align_corners else (grid + 1) * (length / 2) - 0.5


def _padded(source: Array, length: int, padding_mode: int, align_corners: bool) -> Array:
    """Brought inside the image, unless it is padded with zeros. NaN goes to the first pixel."""
    if padding_mode == _ZEROS:
        return source
    if padding_mode == _REFLECTION:
        edge, span = (0, length - 1) if align_corners else (-0.5, length)
        along = np.abs(source - edge) % (2 * span)
        source = edge + np.minimum(along, 2 * span - along)
    return np.asarray(np.fmin(np.fmax(source, 0), length - 1))


def _cubic(distance: Array) -> Array:
    """Keys' kernel with a = -0.75, in factors, so that its zeros are exact."""
    near = (distance - 1) * (1.25 * distance**2 - distance - 1)
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _grid_taps(source: Array, length: int, mode: int, *padding: Any) -> list[Taps]:
    """A position and a weight for each tap. A position outside the image becomes `length`."""
    if mode == _BICUBIC:  # here each tap is padded, not the coordinate
        left, past = np.floor(source), source - np.floor(source)
        taps = [(_padded(left + k, length, *padding), _cubic(abs(past - k))) for k in (-1, 0, 1, 2)]
    elif mode == _NEAREST:
        taps = [(np.rint(_padded(source, length, *padding)), np.ones(source.shape))]
    else:
        source = _padded(source, length, *padding)
        left, past = np.floor(source), source - np.floor(source)
        taps = [(left, 1 - past), (left + 1, past)]
    return [(np.where((at >= 0) & (at < length), at, length).astype(np.int64), w) for at, w in taps]


def _read_grid(image: Array, rows: list[Taps], columns: list[Taps]) -> Array:
    """Every tap is read, so an infinity beside a coordinate gives NaN even with no weight."""
    pixels = np.pad(image.transpose(0, 2, 3, 1), [(0, 0), (0, 1), (0, 1), (0, 0)])
    batch = np.arange(len(image))[:, None, None]
    terms = (
        pixels[batch, row, column] * (of_row * of_column)[..., None]
        for (row, of_row), (column, of_column) in product(rows, columns)
    )
    return np.asarray(sum(terms)).transpose(0, 3, 1, 2)


def _sources(input: Array, grid: Array, mode: int, align_corners: bool) -> list[tuple[Array, int]]:
    """For the rows and the columns, the coordinates in pixels and the image's length.

    The nearest pixel jumps, so there the precision of the steps is part of the meaning.
    """
    grid = convert(grid, working_dtype(grid.dtype)) if mode == _NEAREST else widen(grid)
    axes = zip((grid[..., 1], grid[..., 0]), input.shape[2:], strict=True)
    return [(widen(_in_pixels(part, length, align_corners)), length) for part, length in axes]


def _of_grid_sample(
    input: Array, grid: Array, mode: int, padding_mode: int, align_corners: bool
) -> list[Array | None]:
    if grid.size == 0:
        return [None]
    limits, sources = (
        np.finfo(working_dtype(input.dtype)),
        _sources(input, grid, mode, align_corners),
    )
    # Coordinates with few digits are computed exactly, so their ties have one answer.
    short = ((widen(grid) % 2**-8 == 0) & (size_of(grid) * max(input.shape[2:]) < 2**12)).all(-1)
    uncertain = ~short if mode == _NEAREST else True

    def taps(*errors: float) -> list[list[Taps]]:
        return [
            _grid_taps(
                source + error * uncertain * (np.abs(source) + (length if reflects else 1)),
                *(length, mode, padding_mode, align_corners),
            )
            for (source, length), error in zip(sources, errors, strict=True)
        ]

    reflects = padding_mode == _REFLECTION
    # A cubic weight is what is left of terms as large as 6.
    raised = [[(at, np.abs(w) + (mode == _BICUBIC)) for at, w in axis] for axis in taps(0, 0)]
    moved = _of_coordinates(lambda *errors: _read_grid(widen(input), *taps(*errors)), input.dtype)
    # PyTorch defines nothing for a coordinate that overflows, or whose reflection has no digits.
    farthest = 0.1 / float(limits.eps) if reflects else float(limits.max) / 4
    defined = (np.abs(sources[0][0]) < farthest) & (np.abs(sources[1][0]) < farthest)
    return [np.where(defined[:, None], _read_grid(size_of(input), *raised) + moved, np.inf)]


@reference("grid_sampler_2d", error_scale=_of_grid_sample)
def grid_sample(
    input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    rows, columns = (
        _grid_taps(source, length, interpolation_mode, padding_mode, align_corners)
        for source, length in _sources(input, grid, interpolation_mode, align_corners)
    )
    return rounded(_read_grid(widen(input), rows, columns), input.dtype)
