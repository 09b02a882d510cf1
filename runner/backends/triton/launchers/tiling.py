"""Cuts elementwise work into tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from opforge.core.layout import Layout
from opforge.runner.backends.dims import (
    Dim,
    ceil_div,
    collapsed,
    dims_of,
    in_memory_order,
    power_of_two_from,
)

from ..device import Device

TILE = 1024  # elements: 8 for each thread of 4 warps, which is 16 bytes of float16
_TRANSPOSED_SIDE = 32
_NARROW = 2**31 - 2**20  # elements that int32 can count, with room for a tile past the end


def block(extent: int, most: int) -> int:
    return min(power_of_two_from(extent), max(most, 1))


def index_dtype(tensors: Sequence[Layout], *counts: int) -> Any:
    """int64 only where it is needed, since a GPU takes several instructions for it."""
    largest = max(*counts, *(tensor.buffer.numel for tensor in tensors))
    return tl.int32 if largest < _NARROW else tl.int64


def broadcast_dims(shape: Sequence[int], tensors: Sequence[Layout]) -> list[Dim]:
    return dims_of(shape, [tensor.strides_in(len(shape)) for tensor in tensors])


def extents(dims: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(dim.extent for dim in dims)


def along(dims: Sequence[Dim], tensors: Sequence[Layout]) -> list[Layout]:
    shape = extents(dims)
    return [t.seen_as(shape, [dim.strides[k] for dim in dims]) for k, t in enumerate(tensors)]


def for_each_element(
    device: Device,
    kernel: Any,
    shape: Sequence[int],
    tensors: Sequence[Layout],
    numbers: Sequence[Any] = (),
    **constants: Any,
) -> None:
    """For a kernel that starts with `of.tile`. It follows the first tensor's order in memory."""
    if not math.prod(shape):
        return
    columns, *rows = collapsed(in_memory_order(broadcast_dims(shape, tensors), 0), len(tensors))
    widest = TILE
    # Where a tensor is contiguous along other dims, a square tile coalesces both.
    strided = [k for k, step in enumerate(columns.strides) if abs(step) > 1]
    if turned := next((d for d in rows for k in strided if abs(d.strides[k]) == 1), None):
        rows.insert(0, rows.pop(rows.index(turned)))
        widest = TILE // block(turned.extent, _TRANSPOSED_SIDE)
    dims = [*(rows[::-1] or [Dim(1, (0,) * len(tensors))]), columns]
    count, width = math.prod(extents(rows)), block(columns.extent, widest)
    height = block(count, TILE // width)
    device.launch(
        kernel,
        [ceil_div(count, height) * ceil_div(columns.extent, width)],
        [*along(dims, tensors), *numbers, extents(dims[:-1]), columns.extent],
        **constants,
        INDEX=index_dtype(tensors, math.prod(shape)),
        ROWS=height,
        COLUMNS=width,
    )
