"""Depthwise convolutions and pools of a channels-last image, whose lanes are its channels."""

from __future__ import annotations

import math

import numpy as np

from opforge.core.arrays import Array, converted
from opforge.core.expr import Expr
from opforge.core.layout import Layout, followed
from opforge.core.schedule import Product, Routine, Scaling
from opforge.core.sizes import is_at_least, must_stay_symbolic
from opforge.runner.passes.formulas import FLOATS, Builder

from .operands import ZERO, Operands, along, as_rows, channels_last, one_of
from .quantized import Levels
from .windows import Windows, as_windows, pool_windows

_MAX_EXACT_TAPS = 256  # of levels, whose sum a float32 holds


def add_depthwise(
    operands: Operands,
    image: Layout,
    windows: Windows,
    weights: Array,
    scaling: Scaling | None,
    bias: Layout | None,
) -> Layout:
    """The weights are few, so they become float32 whatever they were."""
    levels = scales = None
    if scaling and scaling.scales is not None:
        weights = weights.astype(np.float32) - scaling.zeros[0].astype(np.float32)
        scales = scaling.scales[0].astype(np.float32)
        if math.prod(windows.taps) <= _MAX_EXACT_TAPS and scaling.rounded_to == "float32":
            levels = operands.levels(image)
        weights = weights if levels else converted(weights * scales, scaling.rounded_to)
    return _add(operands, "depthwise", image, windows, weights, levels, scales, bias)


def add_pool(operands: Operands) -> list[Layout] | None:
    """A maximum of a channels-last image, or a maximum or an average of levels."""
    plan = operands.step.plan
    (out, *others), given = plan.outputs, plan.operands
    image, reducer = followed(given["from"], operands.schedule.layouts), given["reducer"]
    if image is None or given["to"] is not out or not operands.read.isdisjoint(others):
        return None
    if len(image.shape) != given["axes"] + 2 or image.dtype not in FLOATS or given["weighted"]:
        return None
    is_large = image.shape[1] >= operands.least_columns and is_at_least(image.numel, operands.least)
    if not is_large or image.dtype != out.dtype:
        return None
    levels = operands.levels(image)
    if levels and not (levels.scale.is_constant and one_of(levels.scale).array() > 0):
        levels = None
    if not (levels and reducer in ("max", "sum")) and (reducer, image.strides[1]) != ("max", 1):
        return None
    if must_stay_symbolic(*image.shape[2:]):  # its windows could not be listed
        return None
    if (found := pool_windows(plan.windows(), image)) is None:
        return None
    windows, divisor = found
    if windows.is_mostly_padding(image) or math.prod(windows.taps) > _MAX_EXACT_TAPS:
        return None
    ones = np.ones((*windows.taps, 1, image.shape[1]), np.float32)
    if reducer == "max":
        result = _add(operands, "maximum", image, windows, ones, levels)
    else:
        scales = np.full(image.shape[1], 1 / divisor, np.float32)
        result = _add(operands, "depthwise", image, windows, ones, levels, scales)
    return [result, *map(Layout.declared, others)]


def _add(
    operands: Operands,
    routine: Routine,
    image: Layout,
    windows: Windows,
    weights: Array,
    levels: Levels | None,
    scales: Array | None = None,
    bias: Layout | None = None,
) -> Layout:
    """With `levels`, the weights are whole numbers, and `scales` has one for each channel."""
    step, out = operands.step, operands.step.plan.outputs[0]
    image, filler = (levels.levels, one_of(levels.zero)) if levels else (image, ZERO)
    if routine == "maximum":
        filler = Layout.of(np.array(np.iinfo(image.dtype).min if levels else -np.inf, np.float32))
    starts, runs, channels = as_windows(
        operands.schedule, step, image, windows, image.dtype, filler, 1
    )
    sums = channels_last(out, "float32")
    operands.schedule.nodes.append(
        Product([step], routine, as_rows(sums, channels), starts, runs, channels, weights)
    )
    if levels is None:
        return operands.as_image(out, sums, lambda builder: builder.load(sums), bias)
    zero, scale = (
        operands.as_float32(one_of(x)).expanded(out.shape) for x in (levels.zero, levels.scale)
    )

    def summed(builder: Builder) -> Expr:
        terms = [builder.load(zero), builder.load(scale)]
        if scales is not None:
            for i, factors in enumerate((weights.reshape(-1, channels).sum(0), scales)):
                each = builder.load(along(Layout.of(factors), 1, sums))
                terms[i] = builder.apply("mul", each, terms[i])
        return builder.apply("mul", builder.apply("sub", builder.load(sums), terms[0]), terms[1])

    return operands.as_image(out, sums, summed, bias)
