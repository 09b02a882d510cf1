"""Products and convolutions whose float32 weights are constant, and so can be packed once.

Both become rows of an input, read in place, times a matrix. For a convolution a row is a window of
a channels-last input, so its result is channels-last too, and stays so through what follows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from opforge.core.graph import Step
from opforge.core.layout import Layout, followed
from opforge.core.refusals import ABSENT
from opforge.core.schedule import Copy, Fused, Product, Schedule
from opforge.runner.passes.formulas import Builder, results_of

MIN_COLUMNS = 16  # an epilogue needs a whole vector, and none is wider
_MAX_PADDED_GROWTH = 4  # of an input by its padding, beyond which the op's own kernel is better


def add_packed(schedule: Schedule, step: Step, least: int) -> list[Layout] | None:
    """The layouts of the step's results, if it is one of those."""
    if step.plan.compute != "float32":
        return None
    if step.op.schema.family == "matmul":
        return _add_linear(schedule, step, least)
    is_convolution = step.op.schema.family == "own" and step.op.body.routine == "convolution"
    return _add_convolution(schedule, step, least) if is_convolution else None


def _add_linear(schedule: Schedule, step: Step, least: int) -> list[Layout] | None:
    layouts = schedule.layouts
    operands, (result,) = step.plan.operands, step.plan.outputs
    left, right = followed(operands[":left"], layouts), followed(operands[":right"], layouts)
    if left is None or right is None or not _pays(left, right, right.shape[-1], least):
        return None
    shape = [*left.shape[:-1], right.shape[-1]]
    sums, out = Layout.new(shape, "float32"), Layout.declared(result)
    if any(right.strides[:-2]):
        return None
    builder, ((_, value, _),) = results_of(step, layouts, shape, sums)
    if left.strides[-1] not in (0, 1) or left.is_broadcast:
        left = schedule.copied(left, step)
    starts = left.seen_as(left.shape[:-1], left.strides[:-1])
    weights = right.array()[(0,) * (len(shape) - 2)]
    schedule.nodes.append(
        Product([step], "product", _as_rows(sums, shape[-1]), starts, [0], left.shape[-1], weights)
    )
    if value == builder.load(sums) and out.dtype == sums.dtype:
        return [sums.seen_as(out.shape, out.strides)]
    formula = builder.finish({out.seen_as(shape, sums.strides): value})
    schedule.nodes.append(Fused([step], sums.shape, (), "float32", formula))
    return [out]


def _add_convolution(schedule: Schedule, step: Step, least: int) -> list[Layout] | None:
    out, *tensors, stride, padding, dilation, transposed, groups = step.plan.operands.values()
    image, weight, bias = (followed(tensor, schedule.layouts) for tensor in tensors)
    if transposed or step.plan.outputs != [out] or (bias is None and tensors[2] is not ABSENT):
        return None
    if image is None or weight is None or not _pays(image, weight, out.shape[1], least):
        return None
    channels, taps = image.shape[1], weight.shape[2:]
    is_depthwise = groups == channels == out.shape[1]
    padded = math.prod(n + 2 * p for n, p in zip(image.shape[2:], padding, strict=True))
    if (groups > 1 and not is_depthwise) or padded > _MAX_PADDED_GROWTH * max(
        math.prod(image.shape[2:]), math.prod(taps)
    ):
        return None

    order = [0, *range(2, out.rank), 1]
    if any(padding) or (channels > 1 and image.strides[1] != 1):
        image = _padded(schedule, step, image, padding, order)
    steps = image.strides[2:]
    starts = image.seen_as(
        [out.shape[0], *out.shape[2:]],
        [image.strides[0], *(a * b for a, b in zip(steps, stride, strict=True))],
    )
    runs = [
        sum(i * gap * step for i, gap, step in zip(tap, dilation, steps, strict=True))
        for tap in itertools.product(*map(range, taps))
    ]
    length = channels
    if not is_depthwise and dilation[-1] * steps[-1] == channels:  # a row of taps is one run
        runs, length = runs[:: taps[-1]], channels * taps[-1]
    sums = Layout.new(out.shape, "float32", order)
    schedule.nodes.append(
        Product(
            [step],
            "depthwise" if is_depthwise else "product",
            _as_rows(sums, out.shape[1]),
            starts,
            runs,
            length,
            weight.array().transpose(*range(2, out.rank), 1, 0),
            bias=bias,
        )
    )
    if bias is None:
        return [sums]
    result = Layout.new(out.shape, "float32", order)
    offsets = bias.seen_as(out.shape, [0, bias.strides[0], *[0] * len(taps)])
    builder = Builder("float32")
    biased = builder.apply("add", builder.load(sums), builder.load(offsets))
    schedule.nodes.append(
        Fused([step], sums.shape, (), "float32", builder.finish({result: biased}))
    )
    return [result]


def _pays(rows: Layout, weights: Layout, columns: int, least: int) -> bool:
    is_float32 = rows.dtype == weights.dtype == "float32"
    is_large = max(rows.numel, weights.numel) >= least and columns >= MIN_COLUMNS
    return is_float32 and weights.is_constant and is_large


def _as_rows(whole: Layout, columns: int) -> Layout:
    return whole.seen_as([whole.numel // columns, columns], [columns, 1])


def _padded(
    schedule: Schedule, step: Step, image: Layout, padding: Sequence[int], order: list[int]
) -> Layout:
    """A channels-last copy, within zeros."""
    box = {d: range(p, p + image.shape[d]) for d, p in enumerate(padding, 2)}
    shape = [*image.shape[:2], *(part.stop + part.start for part in box.values())]
    whole = Layout.new(shape, "float32", order)
    schedule.fill_around(step, Layout.of(np.zeros((), np.float32)), whole, box)
    schedule.nodes.append(Copy([step], image, whole.boxed(box)))
    return whole
