"""Packs constant weights for the routines that read them, without keeping both forms in memory."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core.arrays import Array
from opforge.core.schedule import Product
from opforge.core.system.memory import check_fits

from . import winograd
from .arena import aligned, aligned_bytes


@dataclass
class Packed:
    source: Array  # held, so that its address names no other weights meanwhile
    values: Array


# A model is prepared again for each shape of its inputs, and those programs share weights.
_in_use: WeakValueDictionary[tuple[object, ...], Packed] = WeakValueDictionary()


def pack_all(nodes: Sequence[Product], library: ctypes.CDLL, title: str) -> dict[Product, Packed]:
    """One block holds the new ones, in the order of their use."""
    library.of_panel_columns.restype = library.of_block_depth.restype = ctypes.c_int64
    library.of_block_depth.argtypes = [ctypes.c_int64]
    width = library.of_panel_columns()
    keys = {node: (width, *_identity(node)) for node in nodes}
    found = {key: packed for key in keys.values() if (packed := _in_use.get(key))}
    new = {key: node for node, key in keys.items() if key not in found}
    sizes = {key: 4 * _packed_count(node, width) for key, node in new.items()}
    check_fits(sum(sizes.values()), f"{title}: packing its weights")
    block = aligned_bytes(sum(map(aligned, sizes.values())))
    for key, size in sizes.items():
        found[key] = Packed(new[key].weights, block[:size].view(np.float32))
        block = block[aligned(size) :]
    # The largest go first, while little else is resident beside their two forms.
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        _pack(found[key].values, new[key], width, library)
        release(new[key].weights)
        _in_use[key] = found[key]
    return {node: found[key] for node, key in keys.items()}


def _pack(to: Array, node: Product, width: int, library: ctypes.CDLL) -> None:
    if node.routine == "winograd":
        winograd.pack(to, node, library)
        return
    matrix = node.weights.reshape(-1, node.weights.shape[-1])
    if node.routine == "depthwise":
        to[: matrix.size].reshape(matrix.shape)[...] = matrix
    else:
        _pack_panels(to, matrix, width, library.of_block_depth(len(matrix)))


def _identity(node: Product) -> tuple[object, ...]:
    bias = winograd.bias_of(node).tobytes() if node.routine == "winograd" else None
    return node.routine, node.weights.ctypes.data, node.weights.shape, node.weights.strides, bias


def _packed_count(node: Product, width: int) -> int:
    if node.routine == "winograd":
        return winograd.packed_count(node, width)
    columns = node.weights.shape[-1]
    return int(node.weights.size // columns * -(-columns // width) * width)


def _pack_panels(to: Array, matrix: Array, width: int, block_depth: int) -> None:
    whole, rest = divmod(matrix.shape[1], width)
    panels = whole + (rest > 0)
    for k in range(0, len(matrix), block_depth):
        rows = matrix[k : k + block_depth]
        block = to[k * panels * width :][: len(rows) * panels * width].reshape(panels, -1, width)
        block[:whole] = rows[:, : whole * width].reshape(len(rows), whole, width).swapaxes(0, 1)
        block[whole:, :, :rest] = rows[:, whole * width :]
        block[whole:, :, rest:] = 0


def release(array: Array) -> None:
    """Gives back the pages of an array in a mapped file. Whoever reads it again gets them anew."""
    owner: object = array
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    # A mapping that can be written may hold changes that its file does not.
    if owner is None or not array.size or not memoryview(owner).readonly:
        return
    origin = np.frombuffer(owner, np.uint8).ctypes.data
    low, high = (address - origin for address in byte_bounds(array))
    low -= low % mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, low, high - low)
