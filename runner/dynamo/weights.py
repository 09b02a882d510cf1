"""Which of a module's tensors may be taken for constants, and noticing when one changes.

A tensor's version misses writes through `.data`, and reading every weight at every call would cost
as much as using it. So a weight's storage is marked copy-on-write, with no second owner. PyTorch
then takes the mark off, without a copy, whenever anyone asks for a pointer that can write.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array

from ..frontends.fx.pieces import Strided
from ..frontends.pt2.torch_calls import dtype_of, torch

FIRST_PATIENCE = 4  # calls without a change, before a weight that has changed is a constant again
_MOST_PATIENCE = 1024
_SAMPLES = 8  # the bytes of a weight that each call compares
_SMALL = 4096  # up to so many, it compares them all
_HELD_IN_TRAINING = 2  # autograd's references to each input, while a forward graph runs
_is_marked = torch._C._is_cow_tensor
_serials = itertools.count()


class Contents:
    """Stands for what a storage holds. It dies when that changes, or when the storage does."""

    def __init__(self, checksum: int) -> None:
        self.serial, self.checksum = next(_serials), checksum
        self._arrays: dict[object, Array] = {}

    def array(self, tensor: Any) -> Array:
        """The same one each time, so that programs share its packed form."""
        key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._arrays:
            self._arrays[key] = np.require(array_of(tensor), requirements=["C", "A"])
        return self._arrays[key]


class _Watch:
    def __init__(self) -> None:
        self.contents: Contents | None = None
        self._address = self._calm = self._patience = 0
        self._samples: memoryview | None = None  # None unless the storage is marked
        self._seen = b""

    def look(self, tensor: Any, storage: Any, trains: bool) -> Contents | None:
        """The samples catch a rewrite through an address that someone has kept."""
        address = tensor.const_data_ptr() - tensor.storage_offset() * tensor.element_size()
        is_marked = _is_marked(tensor) and address == self._address
        if not (is_marked and self._samples is not None and self._samples.tobytes() == self._seen):
            self._mark_again(tensor, storage, address, trains)
        if self.contents is None and self._samples is not None:
            if self._calm >= self._patience:
                self.contents = Contents(zlib.crc32(_bytes_at(address, storage.nbytes())))
            self._calm += 1
        return self.contents

    def _mark_again(self, tensor: Any, storage: Any, address: int, trains: bool) -> None:
        """Some who ask for a pointer only read, as `torch.save` does."""
        old, was_there = self.contents, address == self._address
        self.contents, self._samples, self._address, self._calm = None, None, address, 0
        if _is_alone(tensor, storage, trains) and _mark(tensor, storage):
            memory = _bytes_at(address, storage.nbytes())
            self._samples = memory[:: 1 if len(memory) <= _SMALL else (len(memory) // _SAMPLES) | 1]
            self._seen = self._samples.tobytes()
            if old and was_there and zlib.crc32(memory) == old.checksum:
                self.contents = old
        if old and not self.contents:
            self._patience = min(max(2 * self._patience, FIRST_PATIENCE), _MOST_PATIENCE)


_watches: WeakKeyDictionary[Any, _Watch] = WeakKeyDictionary()


def contents_of(tensor: Any, trains: bool = False) -> Contents | None:
    """None if the tensor changed lately, or could change unnoticed. Call it under one lock."""
    storage = tensor.untyped_storage()
    if (watch := _watches.get(storage)) is None:
        if not (tensor.numel() and Strided(tensor.shape, tensor.stride()).is_dense):
            return None
        is_foreign = not storage.resizable()
        if is_foreign and _is_alone(tensor, storage, trains) and _is_in_checkpoint(tensor):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().clone()
            storage = tensor.untyped_storage()
        watch = _watches[storage] = _Watch()
    return watch.look(tensor, storage, trains)


def _mark(tensor: Any, storage: Any) -> bool:
    if storage.is_shared():
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # the memory is someone else's
        return False
    return True


def _is_alone(tensor: Any, storage: Any, trains: bool) -> bool:
    """Whether nothing else holds its memory. An array from `numpy()` or DLPack holds either the
    tensor or another on its storage. A view's base does not count, if nothing else holds that."""
    # Autograd may hold one that requires grad, which DLPack refuses.
    if not tensor.requires_grad and tensor._use_count() > 1 + trains * _HELD_IN_TRAINING:
        return False
    if is_view := tensor._is_view():
        with torch.inference_mode(False):
            lone = torch.empty(1, device="cpu").view(1)
        if _holders_of_base(tensor) != _holders_of_base(lone):
            return False
    return bool(torch._C._storage_Use_Count(storage._cdata) <= 2 + is_view)


def _holders_of_base(view: Any) -> tuple[int, int]:
    return sys.getrefcount(view._base), view._base._use_count()


def _is_in_checkpoint(tensor: Any) -> bool:
    """Whether it lies in a private mapping of a file, as safetensors leaves it. Such memory cannot
    be marked, so the tensor is given a copy of its own."""
    address = tensor.const_data_ptr()
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, permissions, _, _, inode = line.split(maxsplit=5)[:5]
                low, _, high = span.partition(b"-")
                if int(low, 16) <= address < int(high, 16):
                    return permissions.endswith(b"p") and inode != b"0"
    except OSError:
        pass
    return False


def _bytes_at(address: int, count: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * count).from_address(address)).cast("B")


class _Memory:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def order_of(tensor: Any) -> list[int]:
    """Its dims, from outermost to innermost."""
    is_plain = tensor.is_contiguous()
    return [*range(tensor.dim())] if is_plain else Strided(tensor.shape, tensor.stride()).order


def array_of(tensor: Any) -> Array:
    """A read-only view with the dims in memory order, which does not keep the tensor alive.
    `numpy()` would ask for a pointer that can write, and forbid resizing the tensor for good."""
    dtype, size = NUMPY_DTYPES[dtype_of(tensor)], tensor.element_size()
    shape, strides, order = tensor.shape, tensor.stride(), order_of(tensor)
    shape, strides = [shape[dim] for dim in order], [strides[dim] for dim in order]
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (tensor.const_data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": tuple(step * size for step in strides),
    }
    return np.asarray(_Memory(interface)).view(dtype)
