"""A product's weights in the form that templates/c/host/engine/panels.h describes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.schedule import Product, Scaling

_WIDENED_BYTES_DEPTH = 64  # in steps; a panel of this many, or of the next, stays in L1
_WIDENED_FLOATS_DEPTH = 128


class Format(enum.IntEnum):
    READY = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    NIBBLES = 4


@dataclass
class Panels:
    format: Format
    block_depth: int
    group_depth: int
    values: Array
    scales: Array | None = None
    zeros: Array | None = None
    zero: int = 0
    totals: Array | None = None
    least_input: int | None = None  # the bits of the least bfloat16 that the instructions can take


def fits_bytes(levels: Array, scaling: Scaling | None) -> bool:
    """Whether each level minus its zero point is an int8, and is scaled with no rounding."""
    if scaling is None or scaling.rounded_to != "float32":
        return False
    lowest, highest = int(scaling.zeros.min()), int(scaling.zeros.max())
    if lowest == highest == np.iinfo(levels.dtype).min + 128:  # no level need be read
        return True
    return int(levels.min()) - highest >= -128 and int(levels.max()) - lowest <= 127


def word_of(node: Product) -> int:
    """How many of its input's elements make a step."""
    return 4 // dtypes.ITEM_SIZE[node.starts.dtype]


def packed_panels(
    node: Product, width: int, block_depth: Callable[[int], int], new: Callable[[int], Array]
) -> Panels:
    """`new` gives so many aligned bytes."""
    word, columns = word_of(node), node.weights.shape[-1]
    by_column = np.moveaxis(node.weights, -1, 0).reshape(columns, -1)
    depth = by_column.shape[1] // word
    if node.scaling:
        return _of_levels(node.scaling, by_column, word, width, block_depth(depth), new)
    if word == 2:
        bits = np.ascontiguousarray(by_column).view(np.uint16)
        block = block_depth(depth)
        values = _in_panels(bits.view(np.uint32), width, block, new)
        return Panels(Format.READY, block, block, values, least_input=_least_input(bits))
    if by_column.itemsize == 4:
        block = block_depth(depth)
        return Panels(Format.READY, block, block, _in_panels(by_column, width, block, new))
    block = min(depth, _WIDENED_FLOATS_DEPTH)
    values = _in_panels(by_column.view(np.uint16), width, block, new)
    return Panels(Format[by_column.dtype.name.upper()], block, block, values)


def _least_input(weights: Array) -> int | None:
    """Dot instructions flush denormal factors and sums. What they lose of a sum is within float32's
    rounding if each product is 2^-102 or more. None if a weight is denormal."""
    exponent = (int(((weights & 0x7FFF) - np.uint16(1)).min()) + 1) >> 7  # of the least but 0
    return max(2 * 127 - 102 - exponent, 1) << 7 if exponent else None


def _of_levels(
    scaling: Scaling, levels: Array, word: int, width: int, block: int, new: Callable[[int], Array]
) -> Panels:
    """`levels` is [columns, depth], and `block` the depth of a block that needs no widening."""
    (columns, length), groups = levels.shape, len(scaling.zeros)
    depth, lowest = length // word, int(levels.min())
    zeros = scaling.zeros.astype(np.int16)
    are_nibbles = int(levels.max()) - lowest < 16 and np.abs(zeros - lowest).max() < 112
    if are_nibbles or word == 1:
        most = _WIDENED_FLOATS_DEPTH if word == 1 else _WIDENED_BYTES_DEPTH
        block = min(depth + depth % 2, most)
    group = depth // groups if groups > 1 else block
    block = max(block // group, 1) * group
    entries = -(-depth // group)

    def table(values: Array, dtype: type[np.generic]) -> Array:
        by_group = np.broadcast_to(values, (entries, columns)).astype(dtype).T
        return _in_panels(by_group, width, block // group, new).view(dtype)

    scales = None if scaling.scales is None else table(scaling.scales, np.float32)
    if word == 4 and not are_nibbles:
        # Bytes wrap, so the difference is right wherever it fits.
        shifts = np.repeat(zeros.T.astype(np.int8), length // groups, 1) if zeros.any() else 0
        signed = np.ascontiguousarray(levels.view(np.int8) - shifts)
        totals = np.add.reduceat(signed, range(0, length, 4 * group), 1, np.int32)
        values = _in_panels(signed.view(np.uint32), width, block, new)
        return Panels(Format.READY, block, group, values, scales, totals=table(totals.T, np.int32))
    base = lowest if are_nibbles else np.iinfo(levels.dtype).min + 128
    moved = np.ascontiguousarray(levels.view(np.uint8) - np.uint8(base % 256))
    if are_nibbles:
        steps = np.pad(moved.view(f"u{word}"), [(0, 0), (0, depth % 2)])
        values = _in_panels(steps[:, ::2] | steps[:, 1::2] << 4, width, block // 2, new)
    else:
        values = _in_panels(moved, width, block, new)
    panels = Panels(Format.NIBBLES if are_nibbles else Format.INT8, block, group, values, scales)
    if zeros.min() == zeros.max():
        panels.zero = int(zeros.flat[0]) - base
    else:
        panels.zeros = table(zeros - base, np.int8)
    return panels


def _in_panels(by_column: Array, width: int, block: int, new: Callable[[int], Array]) -> Array:
    """From [columns, steps] to [block][panel][step][width], as bytes."""
    columns, depth = by_column.shape
    whole, rest = divmod(columns, width)
    panels = whole + (rest > 0)
    room = new(panels * width * depth * by_column.itemsize)
    to = room.view(by_column.dtype)
    for k in range(0, depth, block):
        part = by_column[:, k : k + block]
        steps = part.shape[1]
        packed = to[k * panels * width :][: steps * panels * width].reshape(panels, steps, width)
        packed[:whole] = part[: whole * width].reshape(whole, width, steps).swapaxes(1, 2)
        packed[whole:, :, :rest] = part[whole * width :].T
        packed[whole:, :, rest:] = 0
    return room
