"""The memory of one run, and the launches with their arguments bound to it, as C structures."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_int, c_int64, c_void_p
from typing import NamedTuple

from opforge.core import dtypes
from opforge.core.abi import MESSAGE_BYTES, CList, CTensor, CValue, Packer
from opforge.core.arrays import Array
from opforge.core.errors import OpError
from opforge.core.graph import Step
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Call
from opforge.core.seeds import seed_in
from opforge.core.system.memory import check_fits

from .arena import aligned_bytes
from .launches import Launch


class _Launch(Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("run", c_void_p),
        ("args", c_void_p),
        ("outputs", CList),
        ("scratch_bytes", c_int64),
    )


class _Patch(Structure):
    _fields_ = (("tensor", c_void_p), ("array", c_int64), ("offset", c_int64))


class _Replay(Structure):
    _fields_ = (
        ("launches", CList),
        ("patches", CList),
        ("threads", c_int),
        ("parallel", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("message", ctypes.c_char * MESSAGE_BYTES),
    )


class Machine(NamedTuple):
    library: ctypes.CDLL  # of replay.c
    threads: int
    parallel: int  # the address of `of_pool_run`


class Workspace(Packer):
    """For one run at a time. `arrays` are the buffers that each run brings: inputs and results.
    One that `holds_memory` has its own arena and scratch; otherwise the dispatcher lends those."""

    def __init__(
        self,
        launches: Sequence[Launch],
        arrays: Sequence[Buffer],
        placed: tuple[Mapping[Buffer, int], int],
        machine: Machine,
        title: str,
        holds_memory: bool,
    ) -> None:
        super().__init__()
        self._launches, self._library = launches, machine.library
        self._numbers = {buffer: number for number, buffer in enumerate(arrays)}
        self._offsets, self.arena_bytes = placed
        self._patches: list[_Patch] = []
        self._seeds: list[tuple[Step, CValue]] = []  # of the random steps
        bound = self.array(_Launch, [self._bound(launch) for launch in launches])
        self._replay = _Replay(bound, self.array(_Patch, self._patches), *machine[1:])
        self._addresses = c_void_p * (len(arrays) + 1)
        self._check(self._library.of_replay_plan(ctypes.byref(self._replay)))
        self.scratch_bytes: int = self._replay.scratch_bytes
        if holds_memory:
            check_fits(self.arena_bytes + self.scratch_bytes, f"{title}: a run")
            self._arena = aligned_bytes(self.arena_bytes)
            self._scratch = aligned_bytes(self.scratch_bytes)
            self._replay.scratch = self._scratch.ctypes.data

    def addresses(self) -> tuple[int | None, ...]:
        """Of `of_replay_run`, the replay, and the replay's `scratch` and `message`."""
        run, replay = (
            ctypes.cast(self._library.of_replay_run, c_void_p),
            ctypes.addressof(self._replay),
        )
        return run.value, replay, replay + _Replay.scratch.offset, replay + _Replay.message.offset

    def run(self, arrays: Sequence[Array], seconds: Array | None, draw: int) -> None:
        """`seconds`, if given, gets the time of each launch."""
        for step, seed in self._seeds:
            seed.member.integer = seed_in(draw, step)
        addresses = self._addresses(*[array.ctypes.data for array in (*arrays, self._arena)])
        clock = None if seconds is None else c_void_p(seconds.ctypes.data)
        self._check(self._library.of_replay_run(ctypes.byref(self._replay), addresses, clock))

    def _check(self, refused: int) -> None:
        if refused >= 0:
            step = self._launches[refused].node.steps[0]
            with step.blamed():
                cause = self._replay.message.decode(errors="replace")
                raise OpError(f"{step.op.schema.short_name}: {cause}")

    def _bound(self, launch: Launch) -> _Launch:
        args = self.values(launch.arguments)
        if isinstance(launch.node, Call) and (step := launch.node.steps[0]).is_random:
            position = [param.is_seed for param in step.op.schema.params].index(True)
            self._seeds.append((step, CValue.from_address(args + position * ctypes.sizeof(CValue))))
        return _Launch(launch.plan, launch.run, args, self.tensors(launch.results))

    def describe(self, tensor: CTensor, value: Layout | float) -> None:
        if not isinstance(value, Layout):
            super().describe(tensor, value)
            return
        buffer = value.buffer
        tensor.describe(value.dtype, value.shape, _usual_strides(value))
        offset = value.offset * dtypes.ITEM_SIZE[value.dtype]
        if value.numel and not buffer.numel:  # a result that is not wanted
            tensor.data = None
        elif buffer.constant is not None:
            tensor.data = buffer.constant.ctypes.data + offset
        else:
            array = self._numbers.get(buffer, len(self._numbers))  # the last is the arena
            offset += self._offsets.get(buffer, 0)
            self._patches.append(_Patch(ctypes.addressof(tensor), array, offset))


def _usual_strides(layout: Layout) -> list[int]:
    """A dim of size 1 continues the next, as in a dense array: kernels know those as dense."""
    strides, reach = list(layout.strides), 1
    for dim in reversed(range(len(strides))):
        if layout.shape[dim] == 1:
            strides[dim] = reach
        reach = strides[dim] * layout.shape[dim]
    return strides
