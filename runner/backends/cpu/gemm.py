"""Products and convolutions whose weights are constant, and so can be packed once; and pools.

Each becomes rows of an input, read in place, times a matrix. For a convolution a row is a window of
a channels-last input, so its result is channels-last too, and stays so through what follows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.expr import Expr
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout, followed
from opforge.core.refusals import ABSENT
from opforge.core.schedule import Copy, Fused, Product, Routine, Scaling, Schedule
from opforge.core.tensor import Tensor
from opforge.runner.passes.formulas import LEVELS, NARROW, Builder, results_of

from .panels import fits_bytes
from .quantized import Dequantized, Levels, are_levels, is_weighted
from .windows import Windows, as_windows, pool_windows

MIN_COLUMNS = 16  # an epilogue needs a whole vector, and none is wider
_FLOATS = ("float32", "bfloat16", "float16")
_MAX_EXACT_TAPS = 256  # of levels, whose sum a float32 holds


class Products:
    """Adds the nodes for one schedule."""

    def __init__(self, program: Graph, least: int, has_bfloat16: Callable[[], bool]) -> None:
        self.dequantized = Dequantized(program)
        self._least, self._has_bfloat16 = least, has_bfloat16
        self._read = {*program.outputs, *(x for step in program.steps for x in step.reads())}
        self._converted: dict[tuple[Layout, str], Layout] = {}

    def add(self, schedule: Schedule, step: Step) -> list[Layout] | None:
        """The layouts of the step's results, if it is one of those."""
        self._schedule, self._step, family = schedule, step, step.op.schema.family
        if family == "matmul" and step.plan.compute in ("float32", "int32"):
            return self._linear()
        if step.plan.compute == "float32" and is_weighted(step):
            return self._convolution()
        return self._pool() if family == "window" and step.plan.compute == "float32" else None

    def _linear(self) -> list[Layout] | None:
        step, layouts = self._step, self._schedule.layouts
        operands, (result,) = step.plan.operands, step.plan.outputs
        left, right = followed(operands[":left"], layouts), followed(operands[":right"], layouts)
        if left is None or right is None or any(right.strides[:-2]) or not self._pays(left, right):
            return None
        if (found := self._weights(right.seen_as(right.shape[-2:], right.strides[-2:]))) is None:
            return None
        (weights, scaling), shape = found, [*left.shape[:-1], right.shape[-1]]
        levels = self._levels(left, range(len(shape) - 1)) if fits_bytes(*found) else None
        if step.plan.compute == "int32":
            if left.dtype not in LEVELS or right.dtype != "int8" or not scaling:
                return None
            zero, one = (Layout.of(np.array(n)).expanded(left.shape) for n in (0, 1))
            levels, scaling = Levels(left, zero, one), replace(scaling, scales=None)
        elif left.dtype not in _FLOATS:
            return None
        rows = math.prod(shape[:-1])
        zeros = levels and _without_depth(levels.zero).reshaped([rows])
        levels = levels if zeros else None
        sums, out = Layout.new(shape, str(step.plan.compute)), Layout.declared(result)
        scale = levels and self._as_float32(_without_depth(levels.scale))

        def summed(builder: Builder) -> Expr:
            return _scaled(builder, sums, scale and scale.seen_as(shape, [*scale.strides, 0]))

        builder, ((_, value, _),) = results_of(step, layouts, shape, summed)
        left = levels.levels if levels else left
        left = self._as_words(left, left.dtype if levels else self._input_dtype(left, weights))
        depth = left.shape[-1]
        groups = len(scaling.zeros) if scaling else 1
        self._schedule.nodes.append(
            Product(
                [step],
                "product",
                _as_rows(sums, shape[-1]),
                _without_depth(left),
                list(range(0, depth, depth // groups)),
                depth // groups,
                _deepened(weights, depth, scaling),
                scaling=scaling,
                zeros=zeros,
                limit=_limit(weights, scaling) if levels else math.inf,
            )
        )
        if value == builder.load(sums) and out.dtype == sums.dtype:
            return [sums.seen_as(out.shape, out.strides)]
        formula = builder.finish({out.seen_as(shape, sums.strides): value})
        self._schedule.nodes.append(Fused([step], sums.shape, (), sums.dtype, formula))
        return [out]

    def _convolution(self) -> list[Layout] | None:
        plan = self._step.plan
        out, *tensors, stride, padding, dilation, transposed, groups = plan.operands.values()
        image, weight, bias = (followed(tensor, self._schedule.layouts) for tensor in tensors)
        if transposed or plan.outputs != [out] or (bias is None and tensors[2] is not ABSENT):
            return None
        if image is None or weight is None or image.dtype not in _FLOATS:
            return None
        weight = weight.permuted([*range(2, out.rank), 1, 0])
        is_depthwise = groups == image.shape[1] == out.shape[1]
        windows = Windows(out.shape[2:], weight.shape[:-2], stride, dilation, padding, padding)
        if (groups > 1 and not is_depthwise) or windows.is_mostly_padding(image):
            return None
        if not self._pays(image, weight) or (found := self._weights(weight)) is None:
            return None
        weights, scaling = found
        if is_depthwise:
            return [self._depthwise(out, image, windows, weights, scaling, bias)]
        if scaling and len(scaling.zeros) > 1:
            return None
        levels = self._levels(image, range(0)) if fits_bytes(*found) else None
        image = levels.levels if levels else image
        dtype = image.dtype if levels else self._input_dtype(image, weights)
        filler = _one_of(levels.zero) if levels else Layout.of(np.zeros((), np.float32))
        word = 4 // dtypes.ITEM_SIZE[dtype]
        starts, runs, channels = as_windows(
            self._schedule, self._step, image, windows, dtype, filler, word
        )
        length, across = channels, windows.taps[-1]
        if across == 1 or runs[1] - runs[0] == channels:  # a row of taps is one run
            runs, length = runs[::across], channels * across
        sums = _channels_last(out.shape, "float32")
        self._schedule.nodes.append(
            Product(
                [self._step],
                "product",
                _as_rows(sums, out.shape[1]),
                starts,
                runs,
                length,
                _deepened(weights, channels, scaling),
                bias=bias,
                scaling=scaling,
                zeros=filler.expanded([starts.numel]) if levels else None,
                limit=_limit(weights, scaling) if levels else math.inf,
            )
        )
        scale = levels and self._as_float32(_one_of(levels.scale)).expanded(out.shape)
        return [self._finished(out, sums, lambda builder: _scaled(builder, sums, scale), bias)]

    def _depthwise(
        self,
        out: Tensor,
        image: Layout,
        windows: Windows,
        weights: Array,
        scaling: Scaling | None,
        bias: Layout | None,
    ) -> Layout:
        """The weights are few, so they become float32 whatever they were."""
        levels = (
            self._levels(image, range(0)) if math.prod(windows.taps) <= _MAX_EXACT_TAPS else None
        )
        if scaling is None or scaling.scales is None:
            return self._by_channel("depthwise", out, image, windows, weights, None, None, bias)
        weights = weights.astype(np.float32) - scaling.zeros[0].astype(np.float32)
        scales = scaling.scales[0].astype(np.float32)
        if levels is None:
            return self._by_channel(
                "depthwise", out, image, windows, weights * scales, None, None, bias
            )
        return self._by_channel("depthwise", out, image, windows, weights, levels, scales, bias)

    def _pool(self) -> list[Layout] | None:
        """A maximum of a channels-last image, or a maximum or an average of levels."""
        plan = self._step.plan
        out, *others = plan.outputs
        image, reducer = (
            followed(plan.operands["from"], self._schedule.layouts),
            plan.operands["reducer"],
        )
        if image is None or plan.operands["to"] is not out or not self._read.isdisjoint(others):
            return None
        if len(image.shape) != plan.operands["axes"] + 2 or image.dtype not in _FLOATS:
            return None
        if image.shape[1] < MIN_COLUMNS or image.numel < self._least or plan.operands["weighted"]:
            return None
        levels = self._levels(image, range(0))
        if levels and not (levels.scale.is_constant and levels.scale.array().flat[0] > 0):
            levels = None
        if not (levels and reducer in ("max", "sum")) and (reducer, image.strides[1]) != ("max", 1):
            return None
        if (found := pool_windows(plan.windows(), image)) is None:
            return None
        windows, divisor = found
        if windows.is_mostly_padding(image) or math.prod(windows.taps) > _MAX_EXACT_TAPS:
            return None
        ones = np.ones((*windows.taps, 1, image.shape[1]), np.float32)
        if reducer == "sum":
            result = self._by_channel(
                "depthwise",
                out,
                image,
                windows,
                ones,
                levels,
                ones[(0,) * (ones.ndim - 1)] / np.float32(divisor),
            )
        else:
            result = self._by_channel("maximum", out, image, windows, ones, levels, None)
        return [result, *map(Layout.declared, others)]

    def _by_channel(
        self,
        routine: Routine,
        out: Tensor,
        image: Layout,
        windows: Windows,
        weights: Array,
        levels: Levels | None,
        scales: Array | None,
        bias: Layout | None = None,
    ) -> Layout:
        """With `levels`, the weights are whole numbers, and `scales` has one for each channel."""
        image, is_maximum = levels.levels if levels else image, routine == "maximum"
        if is_maximum:
            filler = Layout.of(
                np.array(np.iinfo(image.dtype).min if levels else -np.inf, np.float32)
            )
        else:
            filler = _one_of(levels.zero) if levels else Layout.of(np.zeros((), np.float32))
        starts, runs, channels = as_windows(
            self._schedule, self._step, image, windows, image.dtype, filler, 1
        )
        sums, limit = (
            _channels_last(out.shape, "float32"),
            255 * 255 * len(runs) if levels else math.inf,
        )
        rows = _as_rows(sums, channels)
        self._schedule.nodes.append(
            Product([self._step], routine, rows, starts, runs, channels, weights, limit=limit)
        )
        if levels is None:
            return self._finished(out, sums, lambda builder: builder.load(sums), bias)
        zero, scale = (
            self._as_float32(_one_of(x)).expanded(out.shape) for x in (levels.zero, levels.scale)
        )

        def dequantized(builder: Builder) -> Expr:
            offset, factor = builder.load(zero), builder.load(scale)
            if scales is not None:
                totals = weights.reshape(-1, channels).sum(0)
                offset = builder.apply(
                    "mul", builder.load(_per_channel(Layout.of(totals), out)), offset
                )
                factor = builder.apply(
                    "mul", builder.load(_per_channel(Layout.of(scales), out)), factor
                )
            return builder.apply("mul", builder.apply("sub", builder.load(sums), offset), factor)

        return self._finished(out, sums, dequantized, bias)

    def _finished(
        self, out: Tensor, sums: Layout, summed: Callable[[Builder], Expr], bias: Layout | None
    ) -> Layout:
        builder = Builder("float32")
        value = summed(builder)
        if bias is not None:
            value = builder.apply("add", value, builder.load(_per_channel(bias, out)))
        if value == builder.load(sums) and out.dtype == sums.dtype:
            return sums
        result = _channels_last(out.shape, out.dtype)
        formula = builder.finish({result: value})
        self._schedule.nodes.append(Fused([self._step], sums.shape, (), "float32", formula))
        return result

    def _pays(self, rows: Layout, weights: Layout) -> bool:
        return max(rows.numel, weights.numel) >= self._least and weights.shape[-1] >= MIN_COLUMNS

    def _weights(self, layout: Layout) -> tuple[Array, Scaling | None] | None:
        if not layout.is_constant:
            return self.dequantized.weights(self._schedule, layout)
        if layout.dtype in LEVELS:
            shape = 1, layout.shape[-1]
            return layout.array(), Scaling(
                np.broadcast_to(_ZERO, shape), np.broadcast_to(_ONE, shape)
            )
        return (layout.array(), None) if layout.dtype in _FLOATS else None

    def _levels(self, layout: Layout, varying: range) -> Levels | None:
        """Those behind an input, if the scale and the zero point vary along no other dims."""
        if (found := self.dequantized.behind(self._schedule, layout)) is None:
            return None
        steady = [d for d in range(len(layout.shape)) if d not in varying]
        if any(x.strides[d] for x in (found.zero, found.scale) for d in steady):
            return None
        if found.zero.is_constant:
            distinct = tuple(slice(None if step else 1) for step in found.zero.strides)
            return found if are_levels(found.zero.array()[distinct], found.levels.dtype) else None
        return None if dtypes.is_float(found.zero.dtype) else found

    def _input_dtype(self, floats: Layout, weights: Array) -> str:
        is_bfloat16 = floats.dtype == weights.dtype.name == "bfloat16"
        return "bfloat16" if is_bfloat16 and self._has_bfloat16() else "float32"

    def _as_words(self, rows: Layout, dtype: str) -> Layout:
        """Dense rows in that dtype, completed to whole words."""
        depth = rows.shape[-1]
        spare = -depth % (4 // dtypes.ITEM_SIZE[dtype])
        is_dense = rows.strides[-1] in (0, 1) and not rows.is_broadcast
        if is_dense and rows.dtype == dtype and not spare:
            return rows
        if (rows, dtype) not in self._converted:
            whole = self._converted[rows, dtype] = Layout.new(
                [*rows.shape[:-1], depth + spare], dtype
            )
            box = {len(rows.shape) - 1: range(depth)}
            self._schedule.fill_around(self._step, Layout.of(np.zeros((), np.float32)), whole, box)
            self._schedule.nodes.append(Copy([self._step], rows, whole.boxed(box)))
        return self._converted[rows, dtype]

    def _as_float32(self, layout: Layout) -> Layout:
        """Scales or zero points, as an epilogue can read them."""
        if layout.dtype in ("float32", *NARROW) or (layout.is_constant and not any(layout.strides)):
            return layout
        if (layout, "") not in self._converted:
            distinct = layout.boxed(
                {d: range(1) for d, step in enumerate(layout.strides) if not step}
            )
            whole = Layout.new(distinct.shape, "float32")
            self._schedule.nodes.append(Copy([self._step], distinct, whole))
            self._converted[layout, ""] = whole.expanded(layout.shape)
        return self._converted[layout, ""]


_ZERO, _ONE = np.zeros((), np.int8), np.ones((), np.float32)


def _scaled(builder: Builder, sums: Layout, scale: Layout | None) -> Expr:
    value = builder.load(sums)
    return builder.apply("mul", value, builder.load(scale)) if scale else value


def _limit(levels: Array, scaling: Scaling | None) -> float:
    if scaling is None or scaling.scales is None:
        return math.inf
    largest = max(abs(float(scaling.scales.max())), abs(float(scaling.scales.min())))
    return 256 * 256 * levels.size // levels.shape[-1] * largest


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


def _one_of(layout: Layout) -> Layout:
    return layout.seen_as((), ())


def _per_channel(values: Layout, out: Tensor) -> Layout:
    return values.seen_as(out.shape, [0, values.strides[0], *[0] * (out.rank - 2)])


def _channels_last(shape: list[int], dtype: str) -> Layout:
    return Layout.new(shape, dtype, [0, *range(2, len(shape)), 1])


def _as_rows(whole: Layout, columns: int) -> Layout:
    return whole.seen_as([whole.numel // columns, columns], [columns, 1])
