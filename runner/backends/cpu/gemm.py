"""Products and convolutions whose weights are constant, and so can be packed once.

Both become rows of an input, read in place, times a matrix. For a convolution a row is a window of
a channels-last input, so its result is channels-last too, and stays so through what follows."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.expr import Expr
from opforge.core.graph import Step
from opforge.core.layout import Layout, followed
from opforge.core.refusals import ABSENT
from opforge.core.schedule import Fused, Product, Scaling, Schedule
from opforge.runner.passes.formulas import FLOATS, LEVELS, Builder, results_of

from .channelwise import add_depthwise, add_pool
from .operands import ZERO, Operands, Summed, along, as_rows, channels_last, one_of
from .panels import fits_bytes
from .quantized import is_weighted
from .windows import Windows, as_windows

_MAX_INT32_DEPTH = 1 << 16  # of a sum of levels that cannot overflow


def add_packed(operands: Operands, schedule: Schedule, step: Step) -> list[Layout] | None:
    """The layouts of the step's results, if it is one of those, or a pool."""
    operands.schedule, operands.step = schedule, step
    family, compute = step.op.schema.family, step.plan.compute
    if family == "matmul" and compute in ("float32", "int32"):
        return _add_linear(operands)
    if compute == "float32" and is_weighted(step):
        return _add_convolution(operands)
    return add_pool(operands) if family == "window" and compute == "float32" else None


def _add_linear(operands: Operands) -> list[Layout] | None:
    step, layouts = operands.step, operands.schedule.layouts
    left, right = (followed(step.plan.operands[key], layouts) for key in (":left", ":right"))
    if left is None or right is None or any(right.strides[:-2]):
        return None
    found = operands.weights(right.seen_as(right.shape[-2:], right.strides[-2:]), left)
    is_integer, shape = step.plan.compute == "int32", [*left.shape[:-1], right.shape[-1]]
    if found is None or left.dtype not in (LEVELS if is_integer else FLOATS):
        return None
    (weights, scaling), rows = found, math.prod(shape[:-1])
    zeros = scale = None
    if is_integer:
        if scaling is None or right.dtype != "int8":
            return None
        zeros, scaling = ZERO.expanded([rows]), replace(scaling, scales=None)
    elif (
        fits_bytes(*found)
        and (levels := operands.levels(left, range(len(shape) - 1)))
        and (zeros := _without_depth(levels.zero).reshaped([rows]))
    ):
        left, scale = levels.levels, operands.as_float32(levels.scale)
        scale = scale.seen_as(shape, scale.strides)
    left = operands.as_words(left, left.dtype if zeros else operands.input_dtype(left, weights))
    depth, groups = left.shape[-1], len(scaling.zeros) if scaling else 1
    sums = Layout.new(shape, _dtype_of_sums(weights, scaling, zeros))
    runs, weights = list(range(0, depth, depth // groups)), _deepened(weights, depth, scaling)
    product = Product(
        [step],
        "product",
        as_rows(sums, shape[-1]),
        _without_depth(left),
        runs,
        depth // groups,
        weights,
    )
    summed = _add(operands, replace(product, scaling=scaling, zeros=zeros), sums, -1, scale)
    builder, ((_, value, _),) = results_of(step, layouts, shape, summed)
    out = Layout.declared(step.plan.outputs[0])
    if value == builder.load(sums) and out.dtype == sums.dtype:
        return [sums.seen_as(out.shape, out.strides)]
    formula = builder.finish({out.seen_as(shape, sums.strides): value})
    operands.schedule.nodes.append(Fused([step], sums.shape, (), step.plan.compute, formula))
    return [out]


def _add_convolution(operands: Operands) -> list[Layout] | None:
    step, schedule = operands.step, operands.schedule
    out, *tensors, stride, padding, dilation, transposed, groups = step.plan.operands.values()
    image, weight, bias = (followed(tensor, schedule.layouts) for tensor in tensors)
    if transposed or step.plan.outputs != [out] or (bias is None and tensors[2] is not ABSENT):
        return None
    if image is None or weight is None or image.dtype not in FLOATS:
        return None
    is_depthwise = groups == image.shape[1] == out.shape[1]
    windows = Windows(out.shape[2:], weight.shape[2:], stride, dilation, padding, padding)
    if (groups > 1 and not is_depthwise) or windows.is_mostly_padding(image):
        return None
    if (found := operands.weights(weight.permuted([*range(2, out.rank), 1, 0]), image)) is None:
        return None
    weights, scaling = found
    if is_depthwise:
        return [add_depthwise(operands, image, windows, weights, scaling, bias)]

    filler, zeros, scale, dtype = ZERO, None, None, operands.input_dtype(image, weights)
    if fits_bytes(*found) and (levels := operands.levels(image)):
        image, dtype, filler = levels.levels, levels.levels.dtype, one_of(levels.zero)
        zeros = filler.expanded([out.numel // out.shape[1]])
        scale = operands.as_float32(one_of(levels.scale)).expanded(out.shape)
    word = 4 // dtypes.ITEM_SIZE[dtype]
    starts, runs, length = as_windows(schedule, step, image, windows, dtype, filler, word)
    weights, across = _deepened(weights, length, scaling), windows.taps[-1]
    if across > 1 and runs[1] - runs[0] == length:  # a row of taps is one run
        runs, length = runs[::across], length * across
    sums = channels_last(out, _dtype_of_sums(weights, scaling, zeros))
    product = Product([step], "product", as_rows(sums, out.shape[1]), starts, runs, length, weights)
    product = replace(product, bias=bias, scaling=scaling, zeros=zeros)
    return [operands.as_image(out, sums, _add(operands, product, sums, 1, scale), bias)]


def _dtype_of_sums(weights: Array, scaling: Scaling | None, zeros: Layout | None) -> str:
    """Levels are summed in int32 throughout, unless groups have scales of their own."""
    if not (scaling and zeros) or len(scaling.zeros) > 1:
        return "float32"
    is_short = weights.size // weights.shape[-1] <= _MAX_INT32_DEPTH
    return "int32" if is_short or scaling.scales is None else "float32"


def _add(
    operands: Operands, product: Product, sums: Layout, columns: int, scale: Layout | None
) -> Summed:
    """`columns` is that dim of the sums, and `scale` is the input's."""
    factors = [scale] if scale else []
    if (scaling := product.scaling) and sums.dtype == "int32" and scaling.scales is not None:
        factors.append(along(Layout.of(scaling.scales[0].astype(np.float32)), columns, sums))
        product = replace(product, scaling=replace(scaling, scales=None))
    operands.schedule.nodes.append(product)

    def summed(builder: Builder) -> Expr:
        value, loads = builder.load(sums), [builder.load(each) for each in factors]
        if len(loads) == 2:
            loads = [builder.apply("mul", *loads)]
        return builder.apply("mul", value, *loads) if loads else value

    return summed


def _deepened(weights: Array, length: int, scaling: Scaling | None) -> Array:
    """With the dim before the columns completed by weights that stand for 0."""
    if weights.shape[-2] == length:
        return weights
    deeper = np.empty((*weights.shape[:-2], length, weights.shape[-1]), weights.dtype)
    deeper[...] = scaling.zeros[0] if scaling else 0
    deeper[..., : weights.shape[-2], :] = weights
    return deeper


def _without_depth(rows: Layout) -> Layout:
    return rows.seen_as(rows.shape[:-1], rows.strides[:-1])
