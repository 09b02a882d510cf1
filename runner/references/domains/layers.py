"""The domains of products, convolution, pooling and resampling."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..numbers import INT64, Array, Scalar, is_float, working_dtype
from .terms import (
    Shape,
    at_least,
    common_shape,
    domain,
    floats,
    holds,
    images,
    need,
    not_bool,
    one_dtype,
    per_axis,
    position,
    spreads_over,
    within,
)


@domain("mm")
def product(a: Array, b: Array, rank: int = 2) -> None:
    not_bool(a)
    one_dtype(a, b)
    need(a.ndim == b.ndim == rank)
    need((*a.shape[:-2], a.shape[-1]) == b.shape[:-1])


@domain("bmm")
def batched_product(a: Array, b: Array) -> None:
    product(a, b, 3)


@domain("addmm")
def addmm(self: Array, a: Array, b: Array, *factors: Scalar) -> None:
    product(a, b)
    one_dtype(self, a)
    spreads_over(self.shape, (a.shape[0], b.shape[1]))
    for factor in factors:
        holds(working_dtype(a.dtype), factor)


@domain("addmv")
def addmv(self: Array, mat: Array, vec: Array, *factors: Scalar) -> None:
    need(self.ndim <= 1 and vec.ndim == 1)
    addmm(self.reshape(self.size, 1), mat, vec[:, None], *factors)


@domain("_trilinear")
def trilinear(i1: Array, i2: Array, i3: Array, *rest: Any) -> None:
    *new_dims, sumdim, unroll_dim = rest
    floats(i1)
    one_dtype(i1, i2, i3)
    rank = i1.ndim + len(new_dims[0])
    need(0 <= unroll_dim < rank)
    for dims in (*new_dims, sumdim):
        need(len({position(dim, rank) for dim in dims}) == len(dims))
    shapes = []
    for tensor, dims in zip((i1, i2, i3), new_dims, strict=True):
        need(tensor.ndim + len(dims) == rank)
        sizes, new = iter(tensor.shape), {dim % rank for dim in dims}
        shapes.append([1 if dim in new else next(sizes) for dim in range(rank)])
    common_shape(*shapes)


@domain("convolution")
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
) -> Shape:
    not_bool(input)
    one_dtype(input, weight, bias)
    need(input.ndim == weight.ndim in (3, 4, 5) and weight.size > 0)
    need(len(input) == 0 or 0 not in input.shape[2:])
    need(groups > 0 and len(weight) % groups == 0)
    channels = (weight.shape[1] * groups, len(weight))
    taken, made = channels[::-1] if transposed else channels
    need(input.shape[1] == taken and (bias is None or bias.shape == (made,)))
    lists = ((stride, 1), (padding, 0), (dilation, 1), (output_padding, 0))
    options = [per_axis(numbers, input.ndim - 2, least) for numbers, least in lists]
    size = []
    for length, taps, step, pad, gap, extra in zip(
        input.shape[2:], weight.shape[2:], *options, strict=True
    ):
        if transposed:
            need(extra < step or extra < gap)
            size.append((length - 1) * step + (taps - 1) * gap + 1 + extra - 2 * pad)
        else:
            size.append(-(-(length + 2 * pad - (taps - 1) * gap) // step))
    at_least(1, *size)
    return (len(input), made, *size)


@domain("convolution_backward")
def convolution_backward(grad: Array, input: Array, weight: Array, _: object, *rest: Any) -> None:
    *geometry, output_mask = rest
    floats(input)
    one_dtype(grad, input)
    need(len(output_mask) == 3)
    need(grad.shape == convolution(input, weight, None, *geometry))


def _pooled(
    self: Array,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    axes: int = 2,
) -> Shape:
    images(self, axes)
    lists = ((kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1))
    options = [per_axis(numbers, axes, least) for numbers, least in lists]
    size = []
    for length, taps, step, pad, gap in zip(self.shape[-axes:], *options, strict=True):
        need(2 * pad <= taps)
        slack = length + 2 * pad - (taps - 1) * gap - 1
        last = -(-slack // step) if ceil_mode else slack // step
        starts_past_the_input = ceil_mode and last * step >= length + pad
        size.append(last + 1 - starts_past_the_input)
    at_least(1, *size)
    return (*self.shape[:-axes], *size)


def _average_pool(axes: int, self: Array, kernel_size: Any, stride: Any, *rest: Any) -> None:
    padding, ceil_mode, _, *divisor = rest
    need(is_float(self.dtype) or self.dtype == INT64)
    need(divisor != [0])
    _pooled(self, kernel_size, stride, padding or [0], [1], ceil_mode, axes)


def _max_pool(axes: int, self: Array, kernel_size: Any, stride: Any, *rest: Any) -> None:
    padding, dilation, ceil_mode = rest
    not_bool(self)
    _pooled(self, kernel_size, stride, padding or [0], dilation or [1], ceil_mode, axes)


@domain("max_pool2d_with_indices_backward")
def max_pool_backward(grad: Array, self: Array, *rest: Any) -> None:
    *geometry, indices = rest
    floats(self)
    one_dtype(grad, self)
    need(grad.shape == indices.shape == _pooled(self, *geometry) and indices.dtype == INT64)
    within(indices, 0, math.prod(self.shape[-2:]))


@domain("avg_pool2d_backward")
def average_pool_backward(grad: Array, self: Array, *rest: Any) -> None:
    kernel_size, stride, padding, ceil_mode, _, divisor = rest
    floats(self)
    one_dtype(grad, self)
    need(divisor != 0 and grad.shape == _pooled(self, kernel_size, stride, padding, [1], ceil_mode))


@domain("_adaptive_avg_pool2d_backward")
def adaptive_pool_backward(grad: Array, self: Array) -> None:
    floats(self)
    one_dtype(grad, self)
    images(self, 2)
    images(grad, 2)
    need(grad.shape[:-2] == self.shape[:-2])


@domain("col2im")
def col2im(self: Array, *geometry: list[int]) -> None:
    floats(self)
    images(self, 1)
    options = [
        per_axis(numbers, 2, least)
        for numbers, least in zip(geometry, (1, 1, 1, 0, 1), strict=True)
    ]
    counts = [
        -(-(length + 2 * pad - (taps - 1) * gap) // step)
        for length, taps, gap, pad, step in zip(*options, strict=True)
    ]
    at_least(1, *counts)
    need(self.shape[-2] % math.prod(options[1]) == 0 and self.shape[-1] == math.prod(counts))


def _adaptive_pool(axes: int, self: Array, output_size: list[int]) -> None:
    floats(self)
    need(self.ndim - axes in (1, 2) and 0 not in self.shape[-axes:])
    per_axis(output_size, axes, 0)


for _axes in (1, 2, 3):
    domain(f"avg_pool{_axes}d")(functools.partial(_average_pool, _axes))
for _axes in (2, 3):
    domain(f"max_pool{_axes}d_with_indices")(functools.partial(_max_pool, _axes))
    _names = f"_adaptive_avg_pool{_axes}d adaptive_max_pool{_axes}d"
    domain(_names)(functools.partial(_adaptive_pool, _axes))
domain("adaptive_avg_pool1d")(functools.partial(_adaptive_pool, 1))


def _resized(input: Array, size: list[int] | None, factors: list[float] | None) -> None:
    need(input.ndim == 4)
    images(input, 2)
    if factors is None:
        need(size is not None and len(size) == 2 and min(size) > 0)
    else:
        need(size is None and len(factors) == 2)
        need(all(1 <= n * f < math.inf for n, f in zip(input.shape[2:], factors, strict=True)))


@domain("upsample_nearest2d.vec")
def nearest(input: Array, size: Any, factors: Any) -> None:
    need(is_float(input.dtype) or input.dtype == np.uint8)
    _resized(input, size, factors)


@domain("upsample_bilinear2d.vec")
def bilinear(input: Array, size: Any, align_corners: bool, factors: Any) -> None:
    floats(input)
    _resized(input, size, factors)


@domain("_upsample_bilinear2d_aa")
def antialiased(self: Array, size: list[int], *_: object) -> None:
    floats(self)
    _resized(self, per_axis(size, 2, 1), None)


@domain("grid_sampler_2d")
def grid_sample(input: Array, grid: Array, interpolation: int, padding: int, _: bool) -> None:
    floats(input)
    one_dtype(input, grid)
    need(input.ndim == grid.ndim == 4 and len(input) == len(grid) and grid.shape[3] == 2)
    need(0 not in input.shape[2:])
    need(interpolation in range(3) and padding in range(3))
