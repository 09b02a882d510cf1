"""Dispatches the passes of a loop nest, cut to fit the device's limits."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from opforge.core.errors import Unsupported
from opforge.core.expr import Element, Flag, Range, Uniform
from opforge.core.integer_bounds import Bounds, of_dtypes
from opforge.core.nest import Array
from opforge.core.tensor import Tensor, reach
from opforge.generator.nests.passes import Pass

from ..host.errors import past_limit
from .boxes import Box, Budget, Extents, binding_budget, boxes, fitting_extents, workgroup_budget
from .call import Call
from .indexing import GROUP_SIZE, Row, ceil_div
from .interface import loop_steps_of, needs_doubles
from .kernels import Bound, Shader, kind_defines
from .measures import Measure, Measures
from .tensors import DeviceTensor, as_words, bits_of

_MOST_TURNS = 1 << 18  # so that no dispatch runs for long enough to wake a driver's watchdog
_LOCKSTEP = 8  # invocations that lavapipe runs together, and whose turns it counts together
_BLIND_ROUNDS = 4  # so few are dispatched without asking whether they are needed
_MOST_RECORDED_ROUNDS = 1 << 13


class Passes:
    """The arrays and numbers of one call."""

    def __init__(self, call: Call) -> None:
        assert call.plan.compute is not None
        self._call, self.kernels, self.compute = call, call.kernels, call.plan.compute
        self.numbers = dict(call.plan.operands)
        self.tensors: dict[str, DeviceTensor] = {}
        self._contents: dict[str, Bounds | None] = {}
        self.measures = Measures(self.numbers, self._held_at_first, self._dtype_of)

    def values(self, loop: Range) -> range:
        return range(self.measures.fixed(loop.start), self.measures.fixed(loop.stop))

    def points(self, loops: Sequence[Range]) -> int:
        return math.prod(len(self.values(each)) for each in loops)

    def shape(self, array: Array) -> list[int]:
        return [self.measures.fixed(size) for size in array.shape]

    def tensor(self, array: Array, known: Pass) -> DeviceTensor:
        if array.name not in self.tensors:
            self.tensors[array.name] = self._made(array, known)
        return self.tensors[array.name]

    def _made(self, array: Array, known: Pass) -> DeviceTensor:
        shape, dtype = self.shape(array), "int64" if array.is_integer else self.compute
        if array.tensor is not None:
            if (given := self._given(array)) and given.numel:
                return self._call.view(given, dtype)
            return self.kernels.empty([1], dtype).seen_as(shape, [0] * len(shape))
        if array.home and array.home in known.known:
            home = self.tensor(known.known[array.home], known)
            is_alike = (home.dtype, list(home.shape)) == (dtype, shape) and home.is_row_major
            if is_alike and home.buffer is not None:
                return home
        return self.kernels.empty(shape, dtype)

    def _given(self, array: Array) -> Tensor | None:
        """None for a temporary, and for an optional tensor that is absent."""
        return self.numbers[array.name] if array.tensor is not None else None

    def _dtype_of(self, array: Array) -> str:
        given = self._given(array)
        return given.dtype if given and given.number is None else "int64"

    def _held_at_first(self, array: Array) -> Bounds | None:
        if array.name not in self._contents:
            given = self._given(array)
            is_set = given and given.numel and given.root not in self._call.plan.outputs
            self._contents[array.name] = self._bounds_of(given) if given and is_set else None
        return self._contents[array.name]

    def _bounds_of(self, tensor: Tensor) -> Bounds:
        if tensor.number is not None:
            return int(tensor.number), int(tensor.number)
        if tensor.is_positions:
            return (0, 1) if tensor.made_from else (0, reach(tensor.shape, tensor.strides))
        return of_dtypes([tensor.dtype])

    def run(self, each: Pass, measure: Measure | None = None) -> None:
        if not self.points(each.grid):
            return
        measure = measure or self.measures.of(each)
        tensors = [self.tensor(array, each) for array in each.arrays]
        if _moves_nothing(each, tensors):
            return
        at_once = self._turns_between_pauses(each, measure.turns)
        rounds = at_once and ceil_div(measure.turns, at_once)
        budgets = [workgroup_budget(self.kernels, _groups, GROUP_SIZE)]
        for array, tensor in zip(each.arrays, tensors, strict=True):
            forwards = tensor.seen_as(tensor.shape, [abs(step) for step in tensor.strides])
            touched = functools.partial(_touched, each.axes[array.name], tensor.shape)
            budgets += [binding_budget(self.kernels, forwards, touched)] * (
                tensor.buffer is not None
            )
        if rounds:
            budgets.append(self._state_budget(each))
        shader = self._shader(each, tensors, measure.is_wide, resumes=rounds > 0)
        whole = [len(self.values(loop)) for loop in each.grid]
        for box in boxes(whole, fitting_extents(whole, budgets)):
            self._run_box(each, shader, box, at_once, rounds)

    def _turns_between_pauses(self, each: Pass, turns: int) -> int:
        """0 if it need not pause. A turn may enter every loop, and invocations that have paused no
        longer keep in step."""
        limits = self.kernels.device.limits
        if limits.loop_iterations is None:
            return _MOST_TURNS if turns > _MOST_TURNS else 0
        cost = 1 + each.loops + loop_steps_of(each.nodes)
        most = limits.loop_iterations // cost - 2
        if turns <= most:
            return 0
        if (at_once := most // max(limits.subgroup_size, _LOCKSTEP) - 1) < 1:
            need = f"each turn of a loop needs {cost} loop iterations"
            raise past_limit(need, "loop cap for one invocation", limits.loop_iterations)
        return at_once

    def _state_budget(self, each: Pass) -> Budget:
        state = DeviceTensor(None, "int64", [1], [1])
        return binding_budget(self.kernels, state, lambda e: [1 + math.prod(e) * each.state_size])

    def _shader(
        self, each: Pass, tensors: Sequence[DeviceTensor], is_wide: bool, resumes: bool
    ) -> Shader:
        pairs = zip(each.arrays, tensors, strict=True)
        reals = [tensor.dtype for array, tensor in pairs if not array.is_integer]
        defines = {"OF_PASS": each.number, **kind_defines([self.compute, *reals])}
        defines |= {"OF_WIDE_INTEGERS": 1} if is_wide else {}
        defines |= {"OF_RESUMES": 1} if resumes else {}
        if self.compute == "float64" and needs_doubles(each.nodes):
            defines["OF_NEEDS_DOUBLES"] = 1
        return self.kernels.suited(self._call.shader().defining(**defines), is_short=True)

    def _run_box(self, each: Pass, shader: Shader, box: Box, turns: int, rounds: int) -> None:
        ranges = [
            self.values(loop)[p.start : p.stop] for loop, p in zip(each.grid, box, strict=True)
        ]
        count = math.prod(map(len, ranges))
        rows: list[Row] = [(*as_words(part.start % 2**64), len(part)) for part in ranges]
        rows += map(self._number_row, each.numbers)
        bound = []
        for array in each.arrays:
            window, words = self._window(self.tensors[array.name], each.axes[array.name], ranges)
            bound.append(window)
            rows += (words[k : k + 4] for k in range(0, len(words), 4))
        groups = ceil_div(count, GROUP_SIZE)
        if not rounds:
            self.kernels.dispatch(shader, bound, [(count,), *rows], groups)
            return
        if rounds > _MOST_RECORDED_ROUNDS and not self._call.execution.has_data:
            raise Unsupported(
                f"a loop may take {rounds} dispatches, as far as the shapes show, but an export "
                f"records at most {_MOST_RECORDED_ROUNDS}; bound its range with min()"
            )
        size = 1 + count * each.state_size
        state = DeviceTensor(self.kernels.zeros([2 * size]).buffer, "int64", [size], [1])
        for done in range(1, rounds + 1):
            self.kernels.dispatch(
                shader, [*bound, Bound(state)], [(count, turns, done), *rows], groups
            )
            is_due = rounds > _BLIND_ROUNDS and done < rounds and done.bit_count() == 1
            if is_due and self._call.execution.has_data and self._last_paused(state) < done:
                break

    def _last_paused(self, state: DeviceTensor) -> int:
        last = np.zeros(1, np.int64)
        self.kernels.download(state, last)
        self.kernels.batch.submit()
        return int(last[0])

    def _number_row(self, node: Uniform | Flag) -> Row:
        number = self.numbers[node.name]
        if isinstance(node, Flag):
            return (int(number),)
        return as_words(bits_of(number, "int64" if node.is_integer else self.compute))

    def _window(
        self, tensor: DeviceTensor, axes: Sequence[int | None], ranges: Sequence[range]
    ) -> tuple[Bound, list[int]]:
        """What a box touches of a tensor, and the offset of its element 0 and its strides there."""
        lowest, span = tensor.offset, 1
        for axis, size, step in zip(axes, tensor.shape, tensor.strides, strict=True):
            part = range(size) if axis is None else ranges[axis]
            part = part[: max(size - part.start, 0)]  # a guard may keep the rest from being read
            if not part:
                return Bound(tensor, window=(0, 0)), [0] * (1 + len(axes))
            lowest += min(part[0] * step, part[-1] * step)
            span += (len(part) - 1) * abs(step)
        if tensor.buffer is None and span > 2**32:
            raise past_limit(f"{span} positions are needed", "32-bit index limit", 2**32)
        start = self.kernels.start(tensor, lowest) + tensor.offset - lowest
        return Bound(tensor, window=(lowest, span)), [n % 2**32 for n in (start, *tensor.strides)]


def _groups(extents: Extents) -> int:
    return ceil_div(math.prod(extents), GROUP_SIZE)


def _touched(axes: Sequence[int | None], shape: Sequence[int], extents: Extents) -> Extents:
    pairs = zip(axes, shape, strict=True)
    return [size if axis is None else min(size, extents[axis]) for axis, size in pairs]


def _moves_nothing(each: Pass, tensors: Sequence[DeviceTensor]) -> bool:
    """Whether it copies between a temporary and its home, where those are one."""
    store = each.stores[0]
    is_copy = isinstance(store.value, Element) and store.value.subscripts == store.target.subscripts
    is_alone = len(each.stores) == 1 and len(tensors) == 2 and not store.combine
    return is_copy and is_alone and tensors[0] is tensors[1]
