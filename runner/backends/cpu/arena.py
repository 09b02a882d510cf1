"""Places buffers in one block of memory, where those that are never alive together share it."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence

import numpy as np

from opforge.core.arrays import Array
from opforge.core.layout import Buffer
from opforge.core.schedule import Node

ALIGNMENT = 64  # OF_SCRATCH_ALIGNMENT, and a cache line


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> Array:
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def place(nodes: Sequence[Node], elsewhere: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size of the block. The lowest gap that fits is taken, which
    keeps the work in the same few cache lines."""
    used = [
        [
            layout.buffer
            for layout in (*node.reads(), *node.writes())
            if not layout.is_constant and layout.buffer not in elsewhere
        ]
        for node in nodes
    ]
    last_turn = {buffer: turn for turn, buffers in enumerate(used) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # start and end, in order; none touches another
    size = 0
    for turn, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = _take(gaps, _room(buffer), size)
                size = max(size, offsets[buffer] + _room(buffer))
        for buffer in dict.fromkeys(buffers):
            if last_turn[buffer] == turn:
                _give_back(gaps, offsets[buffer], offsets[buffer] + _room(buffer))
    return offsets, size


def _room(buffer: Buffer) -> int:
    return aligned(max(buffer.nbytes, 1))


def _take(gaps: list[tuple[int, int]], room: int, size: int) -> int:
    for i, (start, end) in enumerate(gaps):
        if end - start >= room or end == size:
            gaps[i : i + 1] = [(start + room, end)] if end - start > room else []
            return start
    return size


def _give_back(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect.bisect(gaps, (start, end))
    if i < len(gaps) and gaps[i][0] == end:
        end = gaps.pop(i)[1]
    if i and gaps[i - 1][1] == start:
        i -= 1
        start = gaps.pop(i)[0]
    gaps.insert(i, (start, end))
