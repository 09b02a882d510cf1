"""Discrete Fourier transforms, by NumPy's, in a wider float than the operand's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .error_scales import underflow_in, unless_overflowing
from .numbers import Array
from .table import reference


def as_parts(x: Array) -> Array:
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else np.asarray(x)[..., None]


@reference("view_as_complex_copy", exact=True)
def as_complex(self: Array) -> Array:
    return np.asarray(self.copy(order="C").view(f"c{2 * self.itemsize}")[..., 0])


def _used(self: Array, dim: list[int], kind: str, length: int) -> tuple[Array, list[int]]:
    """The operand as complex numbers, and the signal's size along each dim."""
    x = self[..., 0].astype(np.clongdouble if self.itemsize == 8 else np.complex128)
    if kind != "from_real":
        x.imag = self[..., 1]
    sizes = [x.shape[d] for d in dim]
    if kind == "to_real":
        return np.take(x, range(length // 2 + 1), dim[-1]), [*sizes[:-1], length]
    return x, sizes


def _factor(sizes: list[int], normalization: int) -> float:
    return float(math.prod(sizes) ** (-normalization / 2))


def _transform(self: Array, dim: list[int], normalization: int, kind: str, length: int) -> Array:
    x, sizes = _used(self, dim, kind, length)
    y: Array
    if kind == "to_real":
        y = np.fft.irfftn(x, sizes, dim, norm="forward")
    elif kind == "inverse":
        y = np.fft.ifftn(x, sizes, dim, norm="forward")
    else:
        y = np.take(np.fft.fftn(x, sizes, dim), range(length), dim[-1])
    return as_parts(y) * _factor(sizes, normalization)


def _of_fft(self: Array, dim: list[int], normalization: int, kind: str, length: int) -> list[Array]:
    """Each pass's rounding spreads over all frequencies, so it follows the signal's 2-norm. A root
    that is a little off leaks a share of the largest result into the others."""
    x, sizes = _used(self, dim, kind, length)
    result, count = _transform(self, dim, normalization, kind, length), math.prod(sizes)
    norm = np.sqrt((np.abs(x) ** 2).sum(tuple(dim), keepdims=True))[..., None].astype(np.float64)
    peak = np.abs(result).max((*(d % x.ndim for d in dim), -1), keepdims=True).astype(np.float64)
    spread = norm * (1 + math.log2(count) / 2) + underflow_in(self.dtype) * count
    in_range = np.isfinite(unless_overflowing(norm * 16.0 * count**1.5, self.dtype))
    scale = peak + spread * _factor(sizes, normalization) + underflow_in(self.dtype)
    return [np.broadcast_to(np.where(in_range, scale, np.inf), result.shape)]


@reference("_fft_parts", error_scale=_of_fft)
def fft(self: Array, dim: list[int], normalization: int, kind: str, length: int) -> Array:
    return _transform(self, dim, normalization, kind, length).astype(self.dtype)


def _c2c(self: Array, dim: list[int], normalization: int, forward: bool) -> tuple[Any, ...]:
    kind = "forward" if forward else "inverse"
    return as_parts(self), dim, normalization, kind, self.shape[dim[-1]]


def _r2c(self: Array, dim: list[int], normalization: int, onesided: bool) -> tuple[Any, ...]:
    size = self.shape[dim[-1]]
    return as_parts(self), dim, normalization, "from_real", size // 2 + 1 if onesided else size


def _c2r(self: Array, dim: list[int], normalization: int, last_dim_size: int) -> tuple[Any, ...]:
    return as_parts(self), dim, normalization, "to_real", last_dim_size


@reference("_fft_c2c", error_scale=lambda *call: _of_fft(*_c2c(*call)) if call[1] else [None])
def complex_to_complex(self: Array, dim: list[int], normalization: int, forward: bool) -> Array:
    return as_complex(fft(*_c2c(self, dim, normalization, forward))) if dim else self


@reference("_fft_r2c", error_scale=lambda *call: _of_fft(*_r2c(*call)))
def real_to_complex(self: Array, dim: list[int], normalization: int, onesided: bool) -> Array:
    return as_complex(fft(*_r2c(self, dim, normalization, onesided)))


@reference("_fft_c2r", error_scale=lambda *call: [_of_fft(*_c2r(*call))[0][..., 0]])
def complex_to_real(self: Array, dim: list[int], normalization: int, last_dim_size: int) -> Array:
    return fft(*_c2r(self, dim, normalization, last_dim_size))[..., 0]
