"""Convolution: by the dialect's own op where it has one, and otherwise as a matrix product."""

from __future__ import annotations

import math
from typing import Any

from opforge.core.checks import ABSENT
from opforge.core.tensor import Tensor

from ..ir.geometry import Geometry, with_bias
from ..ir.value import Shape, Value, replaced
from ..ops.sums import matmul
from ..steps import StepLowering


def convolution(
    step: StepLowering, out: Tensor, image: Tensor, weight: Tensor, bias: Tensor, *geometry: Any
) -> None:
    operands = step.computable(image), step.computable(weight)
    added = None if bias is ABSENT else step.computable(bias)
    step.write(out, convolved(*operands, added, Geometry(tuple(out.shape), *geometry)))


def convolved(image: Value, weight: Value, bias: Value | None, geometry: Geometry) -> Value:
    """Everything is laid out as in PyTorch."""
    builder = image.builder
    if 0 in geometry.shape:
        return builder.constant(0, image.dtype, geometry.shape)
    if (native := builder.emit_convolution(image, weight, bias, geometry)) is not None:
        return native
    by_product = _transposed if geometry.transposed else _forward
    return with_bias(by_product(image, weight, geometry), bias)


def _mix_channels(matrices: Value, image: Value) -> Value:
    """[groups, out, in] applied at each position of [batch, groups * in, *space]."""
    builder = image.builder
    (groups, outputs, inputs), (batch, _, *space) = matrices.shape, image.shape
    channels_first = builder.transpose(image, (1, 0, *range(2, image.rank)))
    columns = builder.reshape(channels_first, (groups, inputs, batch * math.prod(space)))
    mixed = builder.reshape(matmul(matrices, columns), (groups * outputs, batch, *space))
    return builder.transpose(mixed, (1, 0, *range(2, image.rank)))


def unfolded(image: Value, at: int, kernel: Shape, windows: Shape, geometry: Geometry) -> Value:
    """Each spatial dim in turn has its window unfolded into the channels, which are dim `at`.
    `windows` says how many each has."""
    builder = image.builder
    axes = zip(kernel, windows, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    for dim, (taps, count, stride, padding, dilation) in enumerate(axes, 2):
        padded = builder.pad(image, dim, padding, padding)
        shifted = [builder.slice(padded, dim, k * dilation, count, stride) for k in range(taps)]
        shape = shifted[0].shape
        flat = (*shape[: at + 1], math.prod(shape[at + 1 :]))
        joined = builder.concat([builder.reshape(part, flat) for part in shifted], at + 1)
        image = builder.reshape(joined, replaced(shape, at, shape[at] * taps))
    return image


def _forward(image: Value, weight: Value, geometry: Geometry) -> Value:
    builder, groups = image.builder, geometry.groups
    image = unfolded(image, 1, weight.shape[2:], geometry.shape[2:], geometry)
    shape = (groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    return _mix_channels(builder.reshape(weight, shape), image)


def _transposed(image: Value, weight: Value, geometry: Geometry) -> Value:
    """What each element of the kernel contributes is a channel at first. Then each spatial dim in
    turn has those added up, each spread out and moved to its place."""
    builder, groups = image.builder, geometry.groups
    shape = (groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    image = _mix_channels(builder.transpose(builder.reshape(weight, shape), (0, 2, 1)), image)
    for dim in reversed(range(2, weight.rank)):
        taps, stride = weight.shape[dim], geometry.stride[dim - 2]
        batch, channels, *space = image.shape
        by_tap = builder.reshape(image, (batch, channels // taps, taps, *space))
        spare = geometry.shape[dim] - (image.shape[dim] - 1) * stride - 1
        image = builder.either_zero(image.dtype)
        for k in range(taps):
            part = builder.slice(by_tap, 2, k, 1)
            part = builder.reshape(part, (batch, channels // taps, *space))
            low = k * geometry.dilation[dim - 2] - geometry.padding[dim - 2]
            image = image + builder.pad(part, dim, low, spare - low, stride)
    return image
