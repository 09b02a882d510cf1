"""The gradients of a convolution."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from ..ir.geometry import Geometry
from ..ir.value import Shape, Value
from ..ops.sums import matmul, reduce
from ..steps import StepLowering
from .convolution import convolved, unfolded


def convolution_backward(step: StepLowering, *arguments: Any) -> None:
    """A gradient that is not wanted is empty."""
    grad_input, grad_weight, grad_bias = arguments[:3]
    grad_output, image, weight = map(step.computable, arguments[3:6])
    geometry, builder = Geometry(image.shape, *arguments[6:]), step.builder
    if grad_input.numel:
        step.write(grad_input, _of_input(grad_output, weight, geometry))
    if grad_weight.numel:
        wide, narrow = (grad_output, image) if geometry.transposed else (image, grad_output)
        step.write(grad_weight, _of_weight(wide, narrow, weight.shape, geometry))
    if grad_bias.numel:
        totals = reduce("sum", grad_output, [0, *range(2, grad_output.rank)])
        step.write(grad_bias, builder.reshape(totals, grad_bias.shape))


def _of_input(grad_output: Value, weight: Value, geometry: Geometry) -> Value:
    if not geometry.transposed:
        return convolved(grad_output, weight, None, replace(geometry, transposed=True))
    # With output padding, more windows may fit than the input had elements.
    steps = geometry.stride, geometry.padding, geometry.dilation
    axes = zip(grad_output.shape[2:], weight.shape[2:], *steps, strict=True)
    windows = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
    forward = replace(geometry, shape=(*geometry.shape[:2], *windows), transposed=False)
    result = convolved(grad_output, weight, None, forward)
    for dim, size in enumerate(geometry.shape):
        result = result.builder.slice(result, dim, 0, size)
    return result


def _of_weight(wide: Value, narrow: Value, shape: Shape, geometry: Geometry) -> Value:
    """`narrow` has an element for each window of `wide`. A product sums over the windows."""
    builder, groups = wide.builder, geometry.groups
    if narrow.numel == 0 or wide.numel == 0:
        return builder.constant(0, wide.dtype, shape)
    order = (1, 0, *range(2, wide.rank))
    wide, narrow = builder.transpose(wide, order), builder.transpose(narrow, order)
    wide = unfolded(wide, 0, shape[2:], narrow.shape[2:], geometry)
    depth = math.prod(narrow.shape[1:])
    left = builder.reshape(narrow, (groups, shape[0] // groups, depth))
    right = builder.reshape(wide, (groups, math.prod(shape[1:]), depth))
    return builder.reshape(matmul(left, builder.transpose(right, (0, 2, 1))), shape)
