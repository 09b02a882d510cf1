"""The window family. Tensors are seen as row-major [planes, z, y, x]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, converted
from opforge.core.checks import ABSENT
from opforge.runner.backends.taps import Taps
from opforge.runner.backends.vulkan.host import GLSL
from opforge.runner.backends.vulkan.host.errors import past_limit

from ..boxes import Box, most_terms
from ..call import Call
from ..copies import as_bits
from ..elements import WIDE_FROM
from ..indexing import GROUP_SIZE, MAX_COUNT, ceil_div
from ..kernels import Bound, Kernels, Shader
from ..tensors import DeviceTensor

_SOURCE = GLSL / "window.comp"
_REDUCERS = {"sum": 0, "max": 1, "min": 2, "pick": 0}
_MOST_TAPS = 256  # of one invocation, which bounds a sum's rounding and keeps a GPU busy
_STEPS_EACH, _OTHER_STEPS = 6, 16  # of the loops, when the two inner ones have one turn
_ENTRY_BYTES = 16
_UNUSED = DeviceTensor(None, "int32", [1], [1])


@dataclass(frozen=True)
class _Planes:
    values: DeviceTensor
    positions: DeviceTensor | None = None  # in the call's input, of each value

    @property
    def tensors(self) -> list[DeviceTensor]:
        return [self.values, self.positions] if self.positions else [self.values]

    def part(self, box: Box) -> _Planes:
        return _Planes(*(tensor.narrowed(box) for tensor in self.tensors))


def launch(call: Call) -> None:
    operands, kernels = call.plan.operands, call.kernels
    if operands["to"].numel == 0:
        return
    axes, reducer, is_weighted = operands["axes"], operands["reducer"], operands["weighted"]

    def as_planes(tensor: DeviceTensor) -> DeviceTensor:
        shape = [math.prod(tensor.shape[:-axes]), *[1] * (3 - axes), *tensor.shape[-axes:]]
        return tensor.as_row_major(shape)

    values = [as_planes(call.tensor("to")), as_planes(kernels.dense(call.tensor("from")))]
    target, source = as_bits(*values) if reducer == "pick" else values
    if (area := source.strides[0]) >= 2**32:
        raise past_limit(f"a plane of {area} elements is windowed", "32-bit index limit", 2**32)
    positions = None if operands["positions"] is ABSENT else as_planes(call.tensor("positions"))
    taps = [Taps.identity(1, is_weighted)] * (3 - axes)
    for windows, length in zip(call.plan.windows(), source.shape[-axes:], strict=True):
        taps.append(Taps.of(windows, length, is_weighted))
    compute = None if reducer == "pick" else call.plan.compute
    pooling = _Pooling(kernels, compute, _REDUCERS[reducer], is_weighted)
    pooling.run(_Planes(source), _Planes(target, positions), taps)


@dataclass(frozen=True)
class _Pooling:
    kernels: Kernels
    compute: str | None
    reducer: int
    is_weighted: bool

    def run(self, source: _Planes, target: _Planes, taps: list[Taps]) -> None:
        """Windows are separable, so those too large for one invocation shrink an axis at a time."""
        while too_large := self._axis_to_shrink(source, taps):
            axis, chunk = too_large
            early = [Taps.identity(n, self.is_weighted) for n in source.values.shape[1:]]
            early[axis], taps[axis] = taps[axis].in_two_steps(chunk)
            shape = [source.values.shape[0], *map(len, early)]
            assert self.compute is not None
            positions = self.kernels.empty(shape, "int32") if target.positions else None
            partial = _Planes(self.kernels.empty(shape, self.compute), positions)
            self._cover(source, partial, early, tuple(map(range, shape)))
            source = partial
        self._cover(source, target, taps, tuple(map(range, target.values.shape)))

    def _axis_to_shrink(self, source: _Planes, taps: Sequence[Taps]) -> tuple[int, int] | None:
        """And how many of its taps to combine at first."""
        counts, strides = [each.most for each in taps], source.values.strides[1:]
        widths = [each.widest * stride for each, stride in zip(taps, strides, strict=True)]
        most = min(_MOST_TAPS, most_terms(self.kernels, _STEPS_EACH, _OTHER_STEPS))
        room = min(map(self.kernels.reach, source.tensors)) * 3 // 4
        if not min(counts) or (math.prod(counts) <= most and sum(widths) <= room):
            return None
        axis = widths.index(max(widths)) if sum(widths) > room else counts.index(max(counts))
        apart = taps[axis].longest_step * strides[axis]
        if apart > room:
            limit = "binding size limit (maxStorageBufferRange), in elements,"
            raise past_limit(f"a window's taps are {apart} elements apart", limit, room)
        return axis, min(most, room // apart + 1)

    def _cover(self, source: _Planes, target: _Planes, taps: Sequence[Taps], box: Box) -> None:
        """Halves the box of results until one dispatch can make it."""
        own = [each.part(part) for each, part in zip(taps, box[1:], strict=True)]
        read, written = source.part((box[0], *(each.touched for each in own))), target.part(box)
        kernels, limits = self.kernels, self.kernels.device.limits
        table_bytes = sum(len(each) * _ENTRY_BYTES + each.numbers.nbytes for each in own)
        x, y, _ = limits.workgroup_count
        fits = written.values.numel <= min(MAX_COUNT, x * y * GROUP_SIZE) and all(
            tensor.span <= kernels.reach(tensor) + 1 for tensor in read.tensors + written.tensors
        )
        long = [axis for axis, part in enumerate(box) if len(part) > 1]
        if not long or (fits and table_bytes <= limits.binding_range):
            self._dispatch(read, written, own)
            return
        axis = max(long, key=lambda axis: len(box[axis]) * (axis > 0)) if fits else long[0]
        middle = len(box[axis]) // 2
        for half in (box[axis][:middle], box[axis][middle:]):
            self._cover(source, target, taps, (*box[:axis], half, *box[axis + 1 :]))

    def _dispatch(self, source: _Planes, target: _Planes, taps: Sequence[Taps]) -> None:
        kernels, shape, strides = self.kernels, target.values.shape, source.values.strides
        entries, numbers = _tables(taps[::-1])
        tensors = [target.values, source.values, kernels.constant(entries)]
        if self.compute is not None:
            dtype = self.compute if self.compute in dtypes.FLOATS else "int64"
            tensors.append(kernels.constant(converted(numbers, dtype)))
            tensors += [target.positions or _UNUSED, source.positions or _UNUSED]
        # The tables count taps from the corner of the whole plane, which may not be bound.
        corner = sum(
            each.touched.start * step for each, step in zip(taps, strides[1:], strict=True)
        )
        starts = [
            kernels.start(target.values),
            (kernels.start(source.values) - corner) % 2**32,
            kernels.start(target.positions or _UNUSED),
            (kernels.start(source.positions or _UNUSED) - corner) % 2**32,
        ]
        kernels.dispatch(
            kernels.suited(Shader(_SOURCE, self.compute), target.values.numel < WIDE_FROM),
            [Bound(tensor) for tensor in tensors],
            [shape[::-1], target.values.strides[::-1], strides[::-1], starts],
            ceil_div(target.values.numel, GROUP_SIZE),
            [self.reducer, self.is_weighted, bool(target.positions), bool(source.positions)],
            kernels.index_bits(max(shape[1:]) - 1),
        )


def _tables(taps: Sequence[Taps]) -> tuple[Array, Array]:
    """The shader's `windows` and `numbers`."""
    lengths = np.concatenate([np.full(len(each), each.numbers.shape[1]) for each in taps])
    spans = np.concatenate([each.spans for each in taps])
    entries = np.column_stack([spans, np.cumsum(lengths) - lengths]).astype(np.int32)
    return entries, np.concatenate([each.numbers.reshape(-1) for each in taps])
