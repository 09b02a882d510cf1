"""The memory of one run, and the launches with their arguments bound to it, as C structures."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import OpError
from opforge.core.graph import Step
from opforge.core.schema import MAX_RANK, Kind
from opforge.core.seeds import seed_in
from opforge.core.system.memory import check_fits
from opforge.runner.passes.layout import Buffer, Layout

from .arena import aligned_bytes
from .graph import Call
from .launches import Launch

_STORED, _NUMBER, _ABSENT = 0, 1, 3  # of_origin
_MESSAGE_BYTES = 512


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("origin", c_int),
        ("rank", c_int64),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
        ("key", c_int64),
        ("word", c_int64),
    )


class _List(Structure):
    _fields_ = (("items", c_void_p), ("count", c_int64))


class _Scalar(Structure):
    _fields_ = (("dtype", c_int), ("integer", c_int64), ("real", c_double))


class _Member(ctypes.Union):
    _fields_ = (
        ("flag", c_bool),
        ("integer", c_int64),
        ("real", c_double),
        ("scalar", _Scalar),
        ("text", c_char_p),
        ("dtype", c_int),
        ("list", _List),
        ("tensor", c_void_p),
    )


class _Value(Structure):
    _fields_ = (("none", c_bool), ("member", _Member))


class _Launch(Structure):
    _fields_ = (
        ("plan", c_void_p),
        ("run", c_void_p),
        ("args", c_void_p),
        ("outputs", _List),
        ("scratch_bytes", c_int64),
    )


class _Patch(Structure):
    _fields_ = (("tensor", c_void_p), ("array", c_int64), ("offset", c_int64))


class _Replay(Structure):
    _fields_ = (
        ("launches", _List),
        ("patches", _List),
        ("threads", c_int),
        ("parallel", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("message", ctypes.c_char * _MESSAGE_BYTES),
    )


class Machine(NamedTuple):
    library: ctypes.CDLL  # of replay.c
    threads: int
    parallel: int  # the address of `of_pool_run`


class Workspace:
    """For one run at a time. `arrays` are the buffers that each run brings: inputs and results."""

    def __init__(
        self,
        launches: Sequence[Launch],
        arrays: Sequence[Buffer],
        placed: tuple[Mapping[Buffer, int], int],
        machine: Machine,
        title: str,
    ) -> None:
        self._launches, self._library = launches, machine.library
        self._numbers = {buffer: number for number, buffer in enumerate(arrays)}
        self._offsets, size = placed
        check_fits(size, f"{title}: a run")
        self._arena = aligned_bytes(size)
        self._held: list[Any] = []
        self._patches: list[_Patch] = []
        self._seeds: list[tuple[Step, _Value]] = []  # of the random steps
        bound = self._list(_Launch, [self._bound(launch) for launch in launches])
        self._replay = _Replay(bound, self._list(_Patch, self._patches), *machine[1:])
        self._addresses = c_void_p * (len(arrays) + 1)
        self._check(self._library.of_replay_plan(ctypes.byref(self._replay)))
        check_fits(self._replay.scratch_bytes, f"{title}: a run")
        self._scratch = aligned_bytes(self._replay.scratch_bytes)
        self._replay.scratch = self._scratch.ctypes.data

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

    def _list(self, kind: Any, items: Sequence[Any]) -> _List:
        self._held.append((kind * len(items))(*items))
        return _List(ctypes.addressof(self._held[-1]), len(items))

    def _bound(self, launch: Launch) -> _Launch:
        values = [self._value(kind, value) for kind, value in launch.arguments]
        args = self._list(_Value, values).items
        if isinstance(launch.node, Call) and (step := launch.node.steps[0]).is_random:
            position = [param.is_seed for param in step.op.schema.params].index(True)
            self._seeds.append((step, _Value.from_address(args + position * ctypes.sizeof(_Value))))
        return _Launch(launch.plan, launch.run, args, self._tensors(launch.results))

    def _value(self, kind: Kind, value: Any) -> _Value:
        if value is None:
            return _Value(True)
        match kind:
            case Kind.TENSOR:
                member = _Member(tensor=self._tensors([value]).items)
            case Kind.TENSORS:
                member = _Member(list=self._tensors(value))
            case Kind.INTS | Kind.FLOATS:
                member = _Member(list=self._list(c_int64 if kind is Kind.INTS else c_double, value))
            case Kind.SCALAR:
                whole, real = (0, value) if isinstance(value, float) else (value, 0)
                member = _Member(scalar=_Scalar(_code(np.array(value).dtype.name), whole, real))
            case Kind.STR:
                self._held.append(value.encode())
                member = _Member(text=self._held[-1])
            case Kind.DTYPE:
                member = _Member(dtype=_code(value.name))
            case _:
                name = {Kind.BOOL: "flag", Kind.INT: "integer", Kind.FLOAT: "real"}[kind]
                member = _Member(**{name: value})
        return _Value(False, member)

    def _tensors(self, values: Sequence[Layout | float | None]) -> _List:
        tensors = (_Tensor * len(values))()
        self._held.append(tensors)
        for tensor, value in zip(tensors, values, strict=True):
            if value is None:  # a hole in a list
                tensor.origin, tensor.rank = _ABSENT, 1
            elif isinstance(value, Layout):
                self._describe(tensor, value)
            else:
                self._held.append(Layout.of(np.array(value)))
                self._describe(tensor, self._held[-1])
                tensor.origin = _NUMBER
        return _List(ctypes.addressof(tensors), len(values))

    def _describe(self, tensor: _Tensor, layout: Layout) -> None:
        buffer, rank = layout.buffer, len(layout.shape)
        tensor.dtype, tensor.origin, tensor.rank = _code(layout.dtype), _STORED, rank
        tensor.shape[:rank] = layout.shape
        tensor.strides[:rank] = _usual_strides(layout)
        offset = layout.offset * dtypes.ITEM_SIZE[layout.dtype]
        if buffer.constant is not None:
            tensor.data = buffer.constant.ctypes.data + offset
        else:
            array = self._numbers.get(buffer, len(self._numbers))  # the last is the arena
            offset += self._offsets.get(buffer, 0)
            self._patches.append(_Patch(ctypes.addressof(tensor), array, offset))


def _code(dtype: str) -> int:
    return list(dtypes.ITEM_SIZE).index(dtype)


def _usual_strides(layout: Layout) -> list[int]:
    """A dim of size 1 continues the next, as in a dense array: kernels know those as dense."""
    strides, reach = list(layout.strides), 1
    for dim in reversed(range(len(strides))):
        if layout.shape[dim] == 1:
            strides[dim] = reach
        reach = strides[dim] * layout.shape[dim]
    return strides
