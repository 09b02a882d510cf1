"""Packs constant weights for the routines that read them, without keeping both forms in memory."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core.arrays import Array, aligned_bytes
from opforge.core.schedule import Product
from opforge.core.system.memory import check_fits

from . import winograd
from .arena import aligned
from .panels import Format, Panels, packed_panels, word_of


@dataclass
class Packed:
    sources: list[Array]  # held, so that their addresses name no other weights meanwhile
    panels: Panels


# A model is prepared again for each shape of its inputs, and those programs share weights.
_in_use: WeakValueDictionary[tuple[object, ...], Packed] = WeakValueDictionary()


def pack_all(
    nodes: Sequence[Product], traits: ctypes.CDLL, floats: ctypes.CDLL | None, title: str
) -> dict[Product, Packed]:
    """`traits` is traits.c, and `floats` the library with Winograd's method, if that is used."""
    traits.of_panel_columns.restype = traits.of_block_depth.restype = ctypes.c_int64
    traits.of_block_depth.argtypes = [ctypes.c_int64]
    width = traits.of_panel_columns()
    keys = {node: (width, *_identity(node)) for node in nodes}
    found = {key: packed for key in keys.values() if (packed := _in_use.get(key))}
    new = {key: node for node, key in keys.items() if key not in found}
    sizes = {key: _most_bytes(node, width) for key, node in new.items()}
    check_fits(sum(sizes.values()), f"{title}: packing its weights")
    # One block gets huge pages. What narrow formats leave over at its end is never touched.
    block = aligned_bytes(sum(sizes.values()))

    def take(size: int) -> Array:
        nonlocal block
        taken, block = block[:size], block[aligned(size) :]
        return taken

    # The largest go first, while little else is resident beside their two forms.
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        node = new[key]
        if node.routine == "product":
            panels = packed_panels(node, width, traits.of_block_depth, take)
        else:
            panels = Panels(Format.READY, 0, 0, take(sizes[key]))
            panels.values[:] = 0  # an export stores the padding too
            values = panels.values.view(np.float32)
            if node.routine == "winograd":
                assert floats is not None
                winograd.pack(values[: winograd.packed_count(node, width)], node, floats)
            else:
                values[: node.weights.size].reshape(node.weights.shape)[...] = node.weights
        found[key] = _in_use[key] = Packed(_sources(node), panels)
        for array in found[key].sources:
            release(array)
    return {node: found[key] for node, key in keys.items()}


def _sources(node: Product) -> list[Array]:
    tables = (node.scaling.zeros, node.scaling.scales) if node.scaling else ()
    return [node.weights, *(table for table in tables if table is not None)]


def _identity(node: Product) -> tuple[object, ...]:
    bias = winograd.bias_of(node).tobytes() if node.routine == "winograd" else None
    return node.routine, word_of(node), bias, *map(_place, _sources(node))


def _place(array: Array) -> tuple[object, ...]:
    """One number, as a scale for a whole tensor is, has a new address each time. Memory that has
    been rewritten, as a module's parameter may be, comes with a new owner."""
    where = (
        (id(_owner(array)), array.ctypes.data) if any(array.strides) else array.flat[0].tobytes()
    )
    return where, array.dtype, array.shape, array.strides


def _owner(array: Array) -> object:
    owner: object = array
    while True:
        below = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        if below is None:
            return owner
        owner = below


def _most_bytes(node: Product, width: int) -> int:
    if node.routine == "winograd":
        return aligned(4 * winograd.packed_count(node, width))
    if node.routine != "product":
        return aligned(4 * node.weights.size)
    columns = node.weights.shape[-1]
    depth, wide = node.weights.size // columns, -(-columns // width) * width
    values = aligned((depth + 4) * wide * node.weights.itemsize)
    groups = max(len(node.scaling.zeros), depth // 64 + 1) if node.scaling else 0
    return values + 2 * aligned(4 * groups * wide)


def release(array: Array) -> None:
    """Gives back the pages of an array in a mapped file. Whoever reads it again gets them anew."""
    owner = _owner(array)
    # A mapping that can be written may hold changes that its file does not.
    if not isinstance(owner, mmap.mmap) or not array.size or not memoryview(owner).readonly:
        return
    origin = np.frombuffer(owner, np.uint8).ctypes.data
    low, high = (address - origin for address in byte_bounds(array))
    low -= low % mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, low, high - low)
