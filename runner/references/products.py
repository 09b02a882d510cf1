"""Matrix products and convolution."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .magnitudes import finite, of_sum, size_of
from .numbers import Array, Scalar, convert, operand, widen
from .table import reference


def _of_product(a: Array, b: Array) -> list[Array]:
    return [of_sum(finite(a) @ finite(b), size_of(a) @ size_of(b), a.shape[-1])]


@reference("mm", "bmm", magnitude=_of_product)
def matmul(self: Array, mat2: Array) -> Array:
    return convert(widen(self) @ widen(mat2), self.dtype)


def _of_addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar, alpha: Scalar) -> list[Array]:
    return [size_of(beta) * size_of(self) + size_of(alpha) * _of_product(mat1, mat2)[0]]


@reference("addmm", magnitude=_of_addmm)
def addmm(self: Array, mat1: Array, mat2: Array, *, beta: Scalar, alpha: Scalar) -> Array:
    """As in BLAS, a term with a factor of zero is not read, so its NaNs do not spread."""
    product = widen(mat1) @ widen(mat2)
    of_self, of_product = operand(beta, self.dtype), operand(alpha, self.dtype)
    out = np.zeros_like(product)
    if of_self != 0:
        out += of_self * widen(self)
    if of_product != 0 and mat1.shape[1] > 0:
        out += of_product * product
    return convert(out, self.dtype)


def _window(tap: tuple[int, ...], counts: Array, stride: Array, dilation: Array) -> tuple[Any, ...]:
    """The positions that one element of the kernel meets on its way over the larger image."""
    steps = zip(tap * dilation, counts, stride, strict=True)
    return (..., *(slice(first, first + n * step, step) for first, n, step in steps))


def _mix_channels(matrices: Array, image: Array) -> Array:
    """[groups, out, in] applied at each position of [batch, groups * in, *space]."""
    (groups, outputs, inputs), (batch, _, *space) = matrices.shape, image.shape
    columns = image.reshape(batch, groups, inputs, math.prod(space))
    mixed = matrices * columns if inputs == 1 else np.ascontiguousarray(matrices) @ columns
    return np.reshape(mixed, (batch, groups * outputs, *space))


def _of_convolution(input: Array, weight: Array, bias: Array | None, *geometry: Any) -> list[Array]:
    total, sizes = (
        convolution(part(input), part(weight), None if bias is None else part(bias), *geometry)
        for part in (finite, size_of)
    )
    return [of_sum(total, sizes, weight.size // max(total.shape[1], 1))]


@reference("convolution", magnitude=_of_convolution)
def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    """A sum over the kernel's elements, each a product of channels at shifted positions."""
    x, (batch, _, *space), kernel = widen(input), input.shape, weight.shape[2:]
    step, pad, gap, extra = (
        np.broadcast_to(values or [default], len(kernel))
        for values, default in ((stride, 1), (padding, 0), (dilation, 1), (output_padding, 0))
    )
    reach = gap * np.subtract(kernel, 1) + 1
    taps = widen(weight).reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    if transposed:
        size = np.subtract(space, 1) * step + reach + extra
        uncropped = np.zeros((batch, groups * weight.shape[1], *size), x.dtype)
        for tap in np.ndindex(kernel):
            spread = _mix_channels(taps[(..., *tap)].swapaxes(1, 2), x)
            uncropped[_window(tap, np.array(space), step, gap)] += spread
        out = uncropped[(slice(None), slice(None), *map(slice, pad, size - pad))]
    else:
        size = (space + 2 * pad - reach) // step + 1
        padded = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad, strict=True)])
        out = np.zeros((batch, weight.shape[0], *size), x.dtype)
        for tap in np.ndindex(kernel):
            out += _mix_channels(taps[(..., *tap)], padded[_window(tap, size, step, gap)])
    if bias is not None:
        out += widen(bias).reshape(bias.shape + (1,) * len(kernel))
    return convert(out, input.dtype)
