"""Ops that pad, repeat, reverse or overwrite, by working out where each element comes from."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .indexing import overwritten
from .movement import slice_along
from .numbers import Array, Scalar, convert
from .table import reference


def _sides(self: Array, padding: list[int]) -> list[tuple[int, int, int]]:
    """The dim, and what is added before and after it. The list starts at the last dim."""
    pairs = zip(padding[::2], padding[1::2], strict=True)
    return [(self.ndim - 1 - back, *pair) for back, pair in enumerate(pairs)]


@reference("constant_pad_nd", exact=True)
def pad_with_constant(self: Array, pad: list[int], value: Scalar) -> Array:
    """Negative padding cuts."""
    shape, kept, place = list(self.shape), self, [slice(None)] * self.ndim
    for dim, before, after in _sides(self, pad):
        kept = slice_along(kept, dim, max(-before, 0), self.shape[dim] + min(after, 0), 1)
        place[dim] = slice(max(before, 0), max(before, 0) + kept.shape[dim])
        shape[dim] += before + after
    out = np.full(shape, convert(value, self.dtype))
    out[tuple(place)] = kept
    return out


def _pad_from_itself(self: Array, padding: list[int], *, dims: int, reflect: bool) -> Array:
    """Negative padding cuts only afterwards, so the other side may still show what was cut."""
    for dim, before, after in _sides(self, padding * 2 * dims if len(padding) == 1 else padding):
        last = self.shape[dim] - 1
        source = np.arange(last + 1 + before + after) - before
        source = last - np.abs(last - np.abs(source)) if reflect else np.clip(source, 0, last)
        self = np.take(self, source, dim)
    return self


for _dims in (1, 2, 3):
    _pad = partial(_pad_from_itself, dims=_dims)
    reference(f"reflection_pad{_dims}d", exact=True)(partial(_pad, reflect=True))
    reference(f"replication_pad{_dims}d", exact=True)(partial(_pad, reflect=False))


@reference("flip", exact=True)
def flip(self: Array, dims: list[int]) -> Array:
    return np.flip(self, tuple(dims)) if self.ndim else self


@reference("roll", exact=True)
def roll(self: Array, shifts: list[int], dims: list[int]) -> Array:
    """With no dims, the elements roll in row-major order."""
    if self.size <= 1:
        return self
    rolled = self if dims else self.reshape(-1)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = np.roll(rolled, shift % rolled.shape[dim], dim)
    return rolled.reshape(self.shape)


@reference("repeat", exact=True)
def repeat(self: Array, repeats: list[int]) -> Array:
    return np.tile(self, repeats)


@reference("tril", exact=True)
def lower_triangle(self: Array, diagonal: int) -> Array:
    if self.size == 0:
        return self
    row, column = np.indices(self.shape[-2:], sparse=True)
    return np.where(column - row <= diagonal, self, np.zeros((), self.dtype))


@reference("diagonal_copy", exact=True)
def diagonal(self: Array, offset: int, dim1: int, dim2: int) -> Array:
    matrices = np.moveaxis(self, (dim1, dim2), (-2, -1))
    return matrices[..., max(-offset, 0) :, max(offset, 0) :].diagonal(0, -2, -1)


@reference("unfold_copy", exact=True)
def unfold(self: Array, dimension: int, size: int, step: int) -> Array:
    if self.ndim == 0:
        return self.reshape(1)[:size]
    bits = self.view(f"u{self.itemsize}")  # NumPy's stride tricks know no float8
    windows = np.lib.stride_tricks.sliding_window_view(bits, size, dimension).view(self.dtype)
    return slice_along(windows, dimension % self.ndim, None, None, step)


@reference("as_strided_copy", exact=True)
def as_strided(
    self: Array, size: list[int], stride: list[int], storage_offset: int | None
) -> Array:
    """The storage is the elements of `self` in row-major order, whatever its own strides."""
    if 0 in size:
        return np.zeros(size, self.dtype)
    steps = zip(np.indices(size, sparse=True), stride, strict=True)
    offsets = sum((index * step for index, step in steps), storage_offset or 0)
    return np.asarray(self.reshape(-1)[offsets])


@reference("pixel_shuffle", exact=True)
def pixel_shuffle(self: Array, upscale_factor: int) -> Array:
    (*batch, channels, height, width), factor = self.shape, upscale_factor
    out = np.zeros((*batch, channels // factor**2, height * factor, width * factor), self.dtype)
    for channel in range(factor**2 if out.size else 0):
        row, column = divmod(channel, factor)
        out[..., row::factor, column::factor] = self[..., channel :: factor**2, :, :]
    return out


@reference("pixel_unshuffle", exact=True)
def pixel_unshuffle(self: Array, downscale_factor: int) -> Array:
    (*batch, channels, height, width), factor = self.shape, downscale_factor
    out = np.zeros((*batch, channels * factor**2, height // factor, width // factor), self.dtype)
    for channel in range(factor**2 if out.size else 0):
        row, column = divmod(channel, factor)
        out[..., channel :: factor**2, :, :] = self[..., row::factor, column::factor]
    return out


@reference("slice_scatter", exact=True)
def slice_scatter(
    self: Array, src: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    out = self.copy()
    slice_along(out, dim, start, end, step)[...] = convert(src, self.dtype)
    return out


@reference("select_scatter", exact=True)
def select_scatter(self: Array, src: Array, dim: int, index: int) -> Array:
    out = self.copy()
    np.moveaxis(out, dim, 0)[index, ...] = convert(src, self.dtype)
    return out


def _through(view: Callable[..., Array], self: Array, src: Array, *geometry: Any) -> Array:
    positions = view(np.arange(self.size).reshape(self.shape), *geometry)
    return overwritten(self, positions, convert(src, self.dtype))


reference("diagonal_scatter", exact=True)(partial(_through, diagonal))
reference("as_strided_scatter", exact=True)(partial(_through, as_strided))


@reference("view_copy.dtype", exact=True)
def view_as(self: Array, dtype: np.dtype[np.generic]) -> Array:
    return np.array(self, self.dtype.newbyteorder("="), order="C").view(dtype)


@reference("view_as_real_copy", exact=True)
def view_as_real(self: Array) -> Array:
    return np.stack([self.real, self.imag], -1)


@reference("_conj_physical", exact=True)
def conjugate(self: Array) -> Array:
    return np.asarray(np.conj(self)) if self.dtype.kind == "c" else self
