"""Runs an export's steps here, on its example, and notes what each writes for the self-test."""

from __future__ import annotations

import ctypes
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import ALIGNMENT, NUMPY_DTYPES, Array
from opforge.core.layout import Buffer, Layout
from opforge.runner.backends.cpu.build import Library
from opforge.runner.backends.cpu.launches import Launch
from opforge.runner.passes.formulas import LEVELS

from ..rendering import FOLDER
from .flattening import Jump
from .memory import Memory, Scratch
from .plans import Bound, Plan, Values, at, label_of, written_by
from .targets import StandIn

_BUCKETS = 8
_HUGE = 1e30
# How far one step may move a tensor on another processor, as a part of its norm. Sums are made in
# another order there, and a value that is rounded to few bits may then fall the other way.
_ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7} | dict.fromkeys(LEVELS + dtypes.FLOAT8, 2**-7)
_SINGLE_ROUNDING = 2**-17
_MOST_REPEATS = 10_000  # of steps in loops, which take Python far longer than they take C


class Check(NamedTuple):
    """`check` in templates/export/model/selftest.h.j2."""

    turn: int
    step: int
    argument: int
    entry: int
    is_result: bool
    unusual: int
    norm: float
    allowed: float
    sums: Sequence[float]


class Rehearsal:
    def __init__(self, plan: Plan, memory: Memory, stand_in: StandIn) -> None:
        self._plan, self._memory = plan, memory
        self._values: Values = plan.domain.values_at(plan.points[0])
        probe = Library(FOLDER / "model" / "probe.c", ("-std=c11", "-O1"))
        stand_in.load([probe])
        self._probed_run = stand_in.libraries[probe].of_probed_run
        self._probed_run.argtypes = [ctypes.c_void_p] * 4
        # It is sized for the largest dims, and pages that the example leaves alone cost nothing.
        block = np.zeros(memory.size + ALIGNMENT, np.uint8)
        self._arena = block[-block.ctypes.data % ALIGNMENT :]
        self._given: dict[Buffer, Array] = {}
        self._variance = 0.0  # of the roundings so far
        self.checks: list[Check] = []
        self.refusal: str | None = None
        self.turns = self.stack = 0
        self.is_cut_short = False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """`inputs` end with the state, and the results are flat. Of a step in a loop, the first and
        the last run are checked."""
        flat, scratch = self._plan.flat, self._memory.scratch[self._plan]
        for buffer, array in zip(flat.inputs, inputs, strict=True):
            self._given[buffer] = np.array(array, order="C")
        for buffer in (layout.buffer for layout in flat.outputs):
            self._given[buffer] = np.zeros(self._values(buffer.numel), NUMPY_DTYPES[buffer.dtype])
        runs: Counter[int] = Counter()
        kept: dict[tuple[int, bool], list[Check]] = {}
        number = 0
        while number < flat.end and self.refusal is None and not self.is_cut_short:
            step = self._plan.steps[number]
            if isinstance(step, Jump):
                stays = step.unless is not None and self._array(step.unless).any()
                number = number + 1 if stays else step.target
                continue
            if self._launched(step, scratch[number]):
                kept[number, runs[number] > 0] = self._checks(step, number)
                runs[number], self.turns, number = runs[number] + 1, self.turns + 1, number + 1
            self.is_cut_short = self.turns - len(runs) > _MOST_REPEATS
        self.checks = sorted(check for each in kept.values() for check in each)
        if self.is_cut_short:  # no result was reached, so these must decide
            self.checks = [check._replace(is_result=True) for check in self.checks]
        return [self._given[layout.buffer] for layout in flat.outputs]

    def _launched(self, launch: Launch, scratch: Scratch) -> bool:
        bound, used = Bound(launch, self._values, self._address), ctypes.c_int64()
        call = bound.call()
        call.scratch, call.scratch_bytes = self._arena.ctypes.data + scratch.offset, scratch.size
        if self._probed_run(launch.run, bound.args, ctypes.byref(call), ctypes.byref(used)):
            self.refusal = f"{label_of(launch)}: {call.message.decode(errors='replace')}"
        self.stack = max(self.stack, used.value)
        return self.refusal is None

    def _whole(self, buffer: Buffer) -> Array | None:
        buffer = self._plan.flat.home(buffer)
        if buffer in self._given or buffer not in self._memory.offsets:
            return self._given.get(buffer, buffer.constant)
        room = self._arena[self._memory.offsets[buffer] :][: self._values(buffer.nbytes)]
        return room.view(NUMPY_DTYPES[buffer.dtype])

    def _address(self, layout: Layout) -> int | None:
        if (whole := self._whole(layout.buffer)) is None:
            return None if layout.numel else self._arena.ctypes.data
        return whole.ctypes.data + layout.offset * whole.itemsize

    def _array(self, layout: Layout) -> Array:
        plain, whole = at(layout, self._values), self._whole(layout.buffer)
        assert whole is not None
        return Layout.of(whole).seen_as(plain.shape, plain.strides, plain.offset).array()

    def _checks(self, launch: Launch, number: int) -> list[Check]:
        checks, steps = [], launch.node.steps
        for place, layout in written_by(launch):
            is_defined = not steps or steps[-1].op.schema.writes_values
            if not (self._values(layout.numel) and is_defined) or layout.dtype in dtypes.COMPLEX:
                continue
            self._variance += _ROUNDING.get(layout.dtype, _SINGLE_ROUNDING) ** 2
            unusual, norm, sums = sketch(self._array(layout))
            is_result = self._plan.flat.home(layout.buffer) in self._given
            allowed = math.sqrt(self._variance) * norm
            checks.append(
                Check(self.turns, number, *place, is_result, unusual, norm, allowed, sums)
            )
        return checks


def sketch(array: Array) -> tuple[int, float, list[float]]:
    """How many elements are NaN or huge, the norm of the others, and their sums as `distance` in
    selftest.c makes them. Levels have their norm about their mean, as their zero is anywhere."""
    with np.errstate(invalid="ignore"):
        values = array.astype(np.float64).reshape(-1)
    is_usual = np.abs(values) < _HUGE
    values[~is_usual] = 0
    hashes = np.arange(values.size, dtype=np.uint32) * np.uint32(0x9E3779B1)
    hashes = (hashes ^ hashes >> 15) * np.uint32(0x85EBCA6B)
    signed = np.bincount((hashes ^ hashes >> 13) % (2 * _BUCKETS), values, 2 * _BUCKETS)
    spread = values - values.mean() if array.dtype.name in LEVELS else values
    norm = float(np.linalg.norm(spread) or np.linalg.norm(values))
    unusual = values.size - int(is_usual.sum())
    return unusual, norm, (signed[:_BUCKETS] - signed[_BUCKETS:]).tolist()
