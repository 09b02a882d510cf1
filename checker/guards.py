"""Copies of arguments in poisoned memory, so that a stray read or write shows.

templates/c/host/guards.h does the same for the results and the scratch of our C kernels.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core.arrays import Array

from .tensors import map_tensors, named_tensors

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef

GUARD_BYTES = 512
_MOST_GAP_BYTES = 1 << 26  # a view of a far larger array stays where it is


def poison_for(dtype: np.dtype[Any]) -> int:
    """The byte that makes a NaN, an unlikely integer, or a bool that is neither."""
    return 0xA5 if dtype.kind in "biu" else 0xFF


def fresh_arguments(op: OpDef, arguments: Arguments) -> Arguments:
    """The same call, with its own copy of each argument that is written in place."""
    written = {param.name for param in op.schema.params if param.mutable}
    return {
        name: map_tensors(lambda array: GuardedCopy.around(array).array, value)
        if name in written
        else value
        for name, value in arguments.items()
    }


class Guarded:
    """A call's arguments, each between guard bytes and with poison in the gaps of its strides."""

    def __init__(self, op: OpDef, arguments: Arguments) -> None:
        self._buffers: dict[int, GuardedCopy] = {}
        written = {param.name for param in op.schema.params if param.mutable}
        self.arguments = {
            name: map_tensors(functools.partial(self._copy, name in written), value)
            for name, value in arguments.items()
        }

    def _copy(self, is_written: bool, array: Array) -> Array:
        low, high = byte_bounds(array)
        if not is_written and high - low - array.nbytes > _MOST_GAP_BYTES:
            return array
        buffer = GuardedCopy.around(array)
        self._buffers[id(buffer.array)] = buffer
        return buffer.array

    def damage(self) -> Iterator[str]:
        for argument, value in self.arguments.items():
            for name, array in named_tensors(argument, value):
                if id(array) in self._buffers and (place := self._buffers[id(array)].damage()):
                    yield f"memory {place} {name} was written"


@dataclass(frozen=True)
class GuardedCopy:
    memory: Array  # bytes
    array: Array
    offset: int  # of the array's first element

    @staticmethod
    def around(source: Array, guard_bytes: int | None = None) -> GuardedCopy:
        """Keeps strides, misalignment and the read-only flag: each may decide a kernel's path."""
        low, high = byte_bounds(source) if source.size else (source.ctypes.data,) * 2
        guard = _guard_bytes() if guard_bytes is None else guard_bytes
        start = guard + low % source.itemsize
        memory = np.full(start + high - low + guard, poison_for(source.dtype), np.uint8)
        offset = start + source.ctypes.data - low
        array = _view(memory, source, offset)
        array[...] = source
        array.flags.writeable = source.flags.writeable
        return GuardedCopy(memory, array, offset)

    def damage(self) -> str | None:
        poison, rest = poison_for(self.array.dtype), self.memory.copy()
        filler = np.full(self.array.itemsize, poison, np.uint8).view(f"V{self.array.itemsize}")
        _view(rest, self.array, self.offset).view(filler.dtype)[...] = filler[0]
        changed = rest != poison
        if not changed.any():
            return None
        address = self.memory.ctypes.data + int(changed.argmax())
        low, high = byte_bounds(self.array)
        return "before" if address < low else "after" if address >= high else "in a gap of"


def _view(memory: Array, model: Array, offset: int) -> Array:
    if model.size == 0:
        return np.ndarray(model.shape, model.dtype, memory, offset)
    return np.ndarray(model.shape, model.dtype, memory, offset, model.strides)


@functools.cache
def _guard_bytes() -> int:
    """None under AddressSanitizer, whose own guards show reads too."""
    return 0 if hasattr(ctypes.CDLL(None), "__asan_init") else GUARD_BYTES
