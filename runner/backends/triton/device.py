"""What launchers need of the place where kernels run."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from opforge.core.layout import Buffer, Layout
from opforge.core.tensor import dense_strides, reach

_MOST_NUMBERS = 1024


def wants_interpreter() -> bool:
    """Without importing Triton, and by its own reading of the variable."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@dataclass(eq=False)
class Memory(Buffer):
    address: int = 0  # of its lowest element
    holder: Any = None  # keeps it allocated


def memory_of(layout: Layout) -> Memory:
    assert isinstance(layout.buffer, Memory)
    return layout.buffer


def reinterpreted(layout: Layout, dtype: str) -> Layout:
    """The same bytes. Where the new dtype is smaller, a last dim runs over an element's pieces."""
    pieces = dtypes.ITEM_SIZE[layout.dtype] // dtypes.ITEM_SIZE[dtype]
    memory = replace(layout.buffer, dtype=dtype, numel=layout.buffer.numel * pieces)
    if pieces == 1:
        return replace(layout, buffer=memory)
    strides = (*(step * pieces for step in layout.strides), 1)
    return Layout(memory, (*layout.shape, pieces), strides, layout.offset * pieces)


def host_bytes(address: int, count: int) -> Array:
    """In place. The caller keeps them allocated."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


class Device:
    """A tensor here is a `Layout` of a `Memory`. A kernel gets it as a pointer and its strides."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, bytes], Layout] = {}

    def launch(
        self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], **constants: Any
    ) -> None:
        """`constants` are the kernel's last parameters, and Triton's options such as num_warps."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for what has been launched."""

    def empty(self, shape: Sequence[int], dtype: str, strides: Sequence[int] = ()) -> Layout:
        strides = strides or dense_strides(shape)
        numel = reach(shape, strides) + 1 if all(shape) else 0
        address, holder = self._allocate(max(numel, 1) * dtypes.ITEM_SIZE[dtype])
        memory = Memory(dtype, numel, address=address, holder=holder)
        return Layout(memory, (), ()).seen_as(shape, strides)

    def upload(self, array: Array) -> Layout:
        """With its strides, and so with whatever lies between its elements."""
        dtype, size = DTYPE_NAMES[array.dtype], array.itemsize
        if not array.size:
            return self.empty(array.shape, dtype)
        low, high = byte_bounds(array)
        address, holder = self._uploaded(host_bytes(low, high - low), array)
        memory = Memory(dtype, (high - low) // size, address=address, holder=holder)
        start = (array.__array_interface__["data"][0] - low) // size
        return Layout(memory, (), (), start).seen_as(
            array.shape, [n // size for n in array.strides]
        )

    def number(self, value: Array) -> Layout:
        """Uploaded once, since an upload waits for the device."""
        key = DTYPE_NAMES[value.dtype], value.tobytes()
        if len(self._numbers) >= _MOST_NUMBERS:
            self._numbers = {}
        if (found := self._numbers.get(key)) is None:
            found = self._numbers[key] = self.upload(value)
        return found

    def download(self, layout: Layout, into: Array) -> None:
        if into.size:
            dtype, size = NUMPY_DTYPES[layout.dtype], into.itemsize
            steps = [step * size for step in layout.strides]
            data = self._downloaded(memory_of(layout))
            into[...] = np.ndarray(layout.shape, dtype, data, layout.offset * size, steps)

    def _allocate(self, count: int) -> tuple[int, Any]:
        """The address of so many bytes, and what holds them."""
        raise NotImplementedError

    def _uploaded(self, data: Array, owner: Array) -> tuple[int, Any]:
        raise NotImplementedError

    def _downloaded(self, memory: Memory) -> Array:
        raise NotImplementedError
