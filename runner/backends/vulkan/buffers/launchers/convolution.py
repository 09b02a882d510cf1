"""Convolution: chooses one of its three shaders, and cuts the work to fit the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opforge.core import dtypes
from opforge.core.checks import ABSENT

from ..boxes import (
    Box,
    Budget,
    Extents,
    binding_budget,
    boxes,
    fitting_extents,
    most_terms,
    workgroup_budget,
)
from ..call import Call
from ..indexing import GROUP_SIZE, MAX_COUNT, Nest, Row, ceil_div, dims_of
from ..kernels import Access, Bound
from ..tensors import DeviceTensor

READS_LEVELS = True
_GENERAL, _DEPTHWISE, _POINTWISE = "", "depthwise", "pointwise"
_PIXELS = 4
_DEPTHWISE_TAPS = 128  # its sum is not blocked
_SHARED_HEIGHTS, _SHARED_STEPS = (3, 5, 7), (1, 2)  # each pair is a pipeline
_STEPS_A_TERM, _OTHER_STEPS = 72, 512


@dataclass(frozen=True)
class Axis:
    """One spatial dim."""

    size: int = 1  # of the image
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    transposed: bool = False

    def reach(self, results: int, taps: int) -> int:
        """How far apart the coordinates that a shader forms for so many may be."""
        return (results - 1) * (1 if self.transposed else self.stride) + (taps - 1) * self.dilation

    def most_met(self, results: int, taps: int) -> int:
        reach = self.reach(results, taps)
        return min(self.size, (reach // self.stride if self.transposed else reach) + 1)

    def met(self, results: range, taps: range) -> tuple[range, int]:
        """The part of the image that is read, and the shader's ORIGIN within it."""
        if self.transposed:
            origin = results[0] + self.padding - taps[0] * self.dilation
            low = ceil_div(origin - (len(taps) - 1) * self.dilation, self.stride)
            high, unit = (origin + len(results) - 1) // self.stride, self.stride
        else:
            low = origin = results[0] * self.stride - self.padding + taps[0] * self.dilation
            high, unit = origin + self.reach(len(results), len(taps)), 1
        part = range(max(low, 0), min(high + 1, self.size))
        return (part, origin - part.start * unit) if part else (range(0), 0)


def launch(call: Call) -> None:
    *tensors, stride, padding, dilation, transposed, groups = call.arguments()
    if tensors[0].numel:
        operands = [call.tensor(tensor) for tensor in tensors if tensor is not ABSENT]
        Convolution(call, operands, stride, padding, dilation, transposed, groups).run()


class Convolution:
    """Results and images are seen as (x, y, z, channel, group, place in the batch), weights as
    (x, y, z, result's channel, group, image's channel), and a sum is over (x, y, z, channel)."""

    def __init__(
        self,
        call: Call,
        operands: Sequence[DeviceTensor],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        groups: int,
    ) -> None:
        """`operands` are the result, which is not empty, the image, the weight and any bias."""
        out, image, weight, *bias = operands
        assert call.plan.compute is not None
        self.kernels, self.compute = call.kernels, call.plan.compute
        self.transposed = bool(transposed)
        self.result = _grouped(out, 1, groups)
        self.image = _grouped(image, 1, groups)
        self.weight = _grouped(weight, 0, groups)
        if transposed:
            self.weight = self.weight.permuted((0, 1, 2, 5, 4, 3))
        self.bias = _grouped(bias[0], 0, groups) if bias else None
        geometry = zip(image.shape[2:], stride, padding, dilation, strict=True)
        self.axes = [*reversed([Axis(*each) for each in geometry]), Axis(), Axis()][:3]
        self.axes = [replace(axis, transposed=self.transposed) for axis in self.axes]

        self.variant = self._choose_variant(is_flat=len(image.shape) <= 4)
        channels = self.result.shape[3]
        if self.variant == _DEPTHWISE:
            self.tile = _PIXELS if self.result.shape[1] > 1 else 1  # rows of an invocation
        elif self.variant == _POINTWISE and channels >= 32 and dtypes.ITEM_SIZE[self.compute] < 8:
            self.tile = 8  # channels of an invocation
        else:
            self.tile = 4 if channels > 1 else 1
        self.slots = self.tile * (1 if self.variant == _DEPTHWISE else _PIXELS)
        self.shader = call.shader(self.variant)

    def _choose_variant(self, is_flat: bool) -> str:
        taps = math.prod(self.weight.shape[:3])
        keeps_places = all(a.padding == 0 and (a.stride == 1 or a.size == 1) for a in self.axes)
        if taps == 1 and keeps_places and self.result.shape[:3] == self.image.shape[:3]:
            result, image = _as_line(self.result), _as_line(self.image)
            if result and image:
                self.result, self.image = result, image
                self.axes = [Axis(image.shape[0]), Axis(), Axis()]
                return _POINTWISE
        is_depthwise = self.image.shape[3] == 1 and not self.transposed
        return _DEPTHWISE if is_depthwise and is_flat and taps <= _DEPTHWISE_TAPS else _GENERAL

    def _grid(self, extents: Extents) -> tuple[int, int, int]:
        x, y, z, channels, groups, images = extents[:6]
        if self.variant == _DEPTHWISE:
            return x, ceil_div(y, self.tile), channels * groups * images
        return ceil_div(x * y * z, _PIXELS), ceil_div(channels, self.tile), groups * images

    def _budgets(self) -> list[Budget]:
        """Over the result's six axes, and then the sum's four."""
        kernels = self.kernels

        def invocations(e: Extents) -> int:
            return math.prod(self._grid(e))

        def image_part(e: Extents) -> Extents:
            return [*map(Axis.most_met, self.axes, e[:3], e[6:9]), e[9], e[4], e[5]]

        def reach(e: Extents) -> int:
            return max(map(Axis.reach, self.axes, e[:3], e[6:9]))

        terms = most_terms(kernels, _STEPS_A_TERM, _OTHER_STEPS)
        sums = DeviceTensor(None, self.compute, [1], [1])
        return [
            Budget(lambda e: math.prod(e[6:]), terms, "terms", "loop cap"),
            Budget(reach, MAX_COUNT - 1, "steps", "coordinate range"),
            binding_budget(kernels, self.result, lambda e: e[:6]),
            binding_budget(kernels, sums, lambda e: [invocations(e) * self.slots]),
            binding_budget(kernels, self.image, image_part),
            binding_budget(kernels, self.weight, lambda e: [*e[6:9], e[3], e[4], e[9]]),
            workgroup_budget(
                kernels, lambda e: ceil_div(invocations(e), GROUP_SIZE), GROUP_SIZE * self.slots
            ),
        ]

    def run(self) -> None:
        whole_sum = [*self.weight.shape[:3], self.image.shape[3]]
        extents = fitting_extents([*self.result.shape, *whole_sum], self._budgets())
        sums = list(boxes(whole_sum, extents[6:]))
        held = math.prod(self._grid(extents)) * self.slots if len(sums) > 1 else 0
        partials = self.kernels.empty([held], self.compute)
        for box in boxes(self.result.shape, extents[:6]):
            for terms in sums:
                self._dispatch(box, terms, partials, terms != sums[0], terms == sums[-1])

    def _dispatch(
        self, box: Box, terms: Box, partials: DeviceTensor, resumes: bool, finishes: bool
    ) -> None:
        kernels, (channels, groups, images) = self.kernels, box[3:]
        space, origin = zip(*map(Axis.met, self.axes, box[:3], terms[:3]), strict=True)
        result = self.result.narrowed(box)
        image = self.image.narrowed((*space, terms[3], groups, images))
        weight = self.weight.narrowed((*terms[:3], channels, groups, terms[3]))
        bias = weight  # any binding will do when there is none
        if self.bias:
            bias = self.bias.narrowed((*[range(1)] * 3, channels, groups, range(1)))

        grid = self._grid(result.shape)
        rows: list[Row] = [
            (*grid, math.prod(grid)),
            result.shape[:4],
            image.shape[:4],
            (*weight.shape[:3], len(groups)),
            # A larger step is never taken within a box.
            (*(min(axis.stride, MAX_COUNT) for axis in self.axes), resumes),
            (*(min(axis.dilation, MAX_COUNT) for axis in self.axes), finishes),
            (*origin, self.bias is not None),
        ]
        for tensor in (result, image, weight):
            strides = tensor.strides_in(6)
            rows += [(*strides[:3], kernels.start(tensor)), strides[3:]]
        rows.append((*bias.strides_in(6)[3:], kernels.start(bias)))

        options = [resumes or not finishes, self.tile]
        coordinates, access = list(grid), Access.SINGLE
        if self.variant == _DEPTHWISE:
            height, down = weight.shape[1], self.axes[1]
            if height in _SHARED_HEIGHTS and down.stride in _SHARED_STEPS and down.dilation == 1:
                options += [height, down.stride]
        elif self.variant == _POINTWISE:
            access = Access.WIDE if _in_fours(result) and _in_fours(image) else access
        else:
            options.append(self.transposed)
            coordinates += [*result.shape[:3], *weight.shape[:3]]
        tensors = [Bound(result, access=access), Bound(image, access=access)]
        kernels.dispatch(
            kernels.suited(self.shader, is_short=math.prod(grid) <= 4 * GROUP_SIZE),
            [*tensors, Bound(weight), Bound(bias), Bound(partials)],
            rows,
            ceil_div(math.prod(grid), GROUP_SIZE),
            options,
            kernels.index_bits(max(coordinates) - 1),
        )


def _grouped(tensor: DeviceTensor, dim: int, groups: int) -> DeviceTensor:
    """As (x, y, z, channel, group, the other leading dim), by cutting `dim` into groups."""
    dims = [*zip(tensor.shape, tensor.strides_in(len(tensor.shape)), strict=True)]
    dims += [(1, 0)] * (2 - len(dims))
    (count, step), space = dims[dim], [*reversed(dims[2:]), *[(1, 0)] * 3][:3]
    each = count // groups
    shape, strides = zip(*space, (each, step), (groups, each * step), dims[1 - dim], strict=True)
    return tensor.seen_as(list(shape), list(strides))


def _as_line(tensor: DeviceTensor) -> DeviceTensor | None:
    """With all of space along x, if one stride walks it."""
    line, *rest = Nest.of(dims_of(tensor.shape[:3], [tensor.strides]), [0]).dims
    shape = [line.extent, 1, 1, *tensor.shape[3:]]
    return None if rest else tensor.seen_as(shape, [*line.strides, 0, 0, *tensor.strides[3:]])


def _in_fours(line: DeviceTensor) -> bool:
    numbers = line.shape[0], line.offset, *line.strides[1:]
    return line.strides[0] == 1 and not any(n % _PIXELS for n in numbers)
