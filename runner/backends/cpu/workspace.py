"""The launches of one run with their arguments bound, as C structures."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import Structure, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.abi import MESSAGE_BYTES, CList, CTensor, CValue, Packer
from opforge.core.arrays import Array
from opforge.core.errors import OpError
from opforge.core.graph import Step
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Call, Node
from opforge.core.schema import Kind
from opforge.core.seeds import seed_in
from opforge.core.sizes import is_symbolic

from .launches import Launch


class _Launch(Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("run", c_void_p),
        ("args", c_void_p),
        ("outputs", CList),
        ("scratch_bytes", c_int64),
    )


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


class Extent(NamedTuple):
    """What follows from the values of a program's sizes."""

    value_of: Callable[[Any], Any]
    offsets: Mapping[Buffer, int]  # in the arena
    arena_bytes: int


class Workspace(Packer):
    """For one run at a time. `arrays` are the buffers that each run brings: inputs and results.
    `undoing` has the launch that takes back each node's write to an input."""

    extent: Extent
    scratch_bytes: int

    def __init__(
        self,
        launches: Sequence[Launch],
        undoing: Mapping[Node, Launch],
        arrays: Sequence[Buffer],
        machine: Machine,
        extent: Extent,
    ) -> None:
        super().__init__()
        self._launches, self._library = launches, machine.library
        self._numbers = {buffer: number for number, buffer in enumerate(arrays)}
        self._patched: list[tuple[int, Buffer, int]] = []  # a tensor's address, buffer and offset
        self._symbolic: list[tuple[int, int]] = []  # the address of each size, and that size
        self._seeds: list[tuple[Step, CValue]] = []  # of the random steps
        self._undoing = {node: self._bound(launch) for node, launch in undoing.items()}
        bound = self.array(_Launch, [self._bound(launch) for launch in launches])
        # The last array is the arena.
        patches = [(at, self._numbers.get(x, len(arrays)), 0) for at, x, _ in self._patched]
        self._patches = np.array(patches, np.int64).reshape(-1, 3)
        self._replay = _Replay(bound, CList(self._patches.ctypes.data, len(patches)), *machine[1:])
        self._addresses = c_void_p * (len(arrays) + 1)
        self._sizes = {size: None for _, size in self._symbolic}
        places = {size: place for place, size in enumerate(self._sizes)}
        self._slots = np.array([(at, places[size]) for at, size in self._symbolic], np.int64)
        self.fit(extent)

    def fit(self, extent: Extent) -> None:
        """Writes those sizes into the structures, and runs the launches' rules on them."""
        value_of, offsets, _ = extent
        self.extent = Extent(value_of, {}, 0)  # it fits no run, if a rule refuses
        self._patches[:, 2] = [offsets.get(x, 0) + value_of(skip) for _, x, skip in self._patched]
        values = (c_int64 * len(self._sizes))(*map(value_of, self._sizes))
        slots = c_void_p(self._slots.ctypes.data)
        self._library.of_replay_resize(slots, c_int64(len(self._slots)), values)
        self._check(self._library.of_replay_plan(ctypes.byref(self._replay)))
        self.extent, self.scratch_bytes = extent, self._replay.scratch_bytes

    def addresses(self) -> tuple[int | None, ...]:
        """Of `of_replay_run`, the replay, and the replay's `scratch` and `message`."""
        run, replay = (
            ctypes.cast(self._library.of_replay_run, c_void_p),
            ctypes.addressof(self._replay),
        )
        return run.value, replay, replay + _Replay.scratch.offset, replay + _Replay.message.offset

    def run(self, arrays: Sequence[int], memory: int, seconds: Array | None, draw: int) -> None:
        """Takes addresses. `memory` holds the arena and then the scratch. `seconds`, if given, gets
        the time of each launch."""
        for step, seed in self._seeds:
            seed.member.integer = seed_in(draw, step)
        self._replay.scratch = memory + self.extent.arena_bytes
        replay = ctypes.byref(self._replay)
        clock = None if seconds is None else c_void_p(seconds.ctypes.data)
        refused = self._library.of_replay_run(replay, self._addresses(*arrays, memory), clock)
        for launch in reversed(self._launches[:refused]) if refused > 0 else ():
            if launch.node in self._undoing:
                self._library.of_replay_one(replay, ctypes.byref(self._undoing[launch.node]))
        self._check(refused)

    def _check(self, refused: int) -> None:
        if refused >= 0:
            step = self._launches[refused].node.steps[-1]
            with step.blamed():
                cause = self._replay.message.decode(errors="replace")
                raise OpError(f"{step.op.schema.short_name}: {cause}")

    def _bound(self, launch: Launch) -> _Launch:
        args = self.values((kind, _stand_in(kind, value)) for kind, value in launch.arguments)
        for position, (kind, value) in enumerate(launch.arguments):
            member = CValue.from_address(args + position * ctypes.sizeof(CValue)).member
            if kind is Kind.INTS and value:
                self._numbers_at(member.list.items, value)
            elif kind is Kind.INT:
                self._numbers_at(ctypes.addressof(member), [value])
            elif kind is Kind.SCALAR:
                integer = type(member.scalar).integer.offset
                self._numbers_at(ctypes.addressof(member) + integer, [value])
        if isinstance(launch.node, Call) and (step := launch.node.steps[0]).is_random:
            position = [param.is_seed for param in step.op.schema.params].index(True)
            self._seeds.append((step, CValue.from_address(args + position * ctypes.sizeof(CValue))))
        return _Launch(launch.plan, launch.run, args, self.tensors(launch.results))

    def _numbers_at(self, address: int, numbers: Iterable[int]) -> list[int]:
        """Of an array of int64. They are given back with 0 for each that `fit` will write."""
        plain = []
        for place, number in enumerate(numbers):
            if is_symbolic(number):
                self._symbolic.append((address + 8 * place, number))
                number = 0
            plain.append(number)
        return plain

    def describe(self, tensor: CTensor, value: Layout | float) -> None:
        address = ctypes.addressof(tensor)
        if not isinstance(value, Layout):
            super().describe(tensor, _stand_in(Kind.SCALAR, value))
            self._numbers_at(tensor.data, [value])  # type: ignore[list-item]
            return
        shape = self._numbers_at(address + CTensor.shape.offset, value.shape)
        strides = self._numbers_at(address + CTensor.strides.offset, usual_strides(value))
        tensor.describe(value.dtype, shape, strides)
        buffer, offset = value.buffer, value.offset * dtypes.ITEM_SIZE[value.dtype]
        if not buffer.numel and value.numel:  # a result that is not wanted
            tensor.data = None
        elif buffer.constant is not None:
            (tensor.data,) = self._numbers_at(address, [buffer.constant.ctypes.data + offset])
        else:
            self._patched.append((address, buffer, offset))


def _stand_in(kind: Kind, value: Any) -> Any:
    if kind is Kind.INTS and value:
        return [0 if is_symbolic(each) else each for each in value]
    return 0 if kind in (Kind.INT, Kind.SCALAR) and is_symbolic(value) else value


def usual_strides(layout: Layout) -> list[int]:
    """A dim of size 1 continues the next, as in a dense array: kernels know those as dense."""
    strides, reach = list(layout.strides), 1
    for dim in reversed(range(len(strides))):
        if layout.shape[dim] == 1:
            strides[dim] = reach
        reach = strides[dim] * layout.shape[dim]
    return strides
