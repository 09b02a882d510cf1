"""Plans memory: values that are never alive together share it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence

from opforge.core.graph import Value, last_uses

Uses = Sequence[Sequence[Value]]  # for each launch in turn, what it reads or writes


def lifetimes(uses: Uses[Value]) -> Iterator[tuple[list[Value], list[Value]]]:
    """For each turn, the values that it is the first to use, and those that it is the last to."""
    return zip(last_uses(uses[::-1])[::-1], last_uses(uses), strict=True)


def in_arena(uses: Uses[Value], size_of: Callable[[Value], int]) -> tuple[dict[Value, int], int]:
    """Each value's offset in one block, and that block's size. The lowest gap that fits is taken,
    which keeps the work in the same few cache lines."""
    return in_turn(lifetimes(uses), size_of)


def in_turn(
    turns: Iterable[tuple[list[Value], list[Value]]], size_of: Callable[[Value], int]
) -> tuple[dict[Value, int], int]:
    """`in_arena`, from the `lifetimes`."""
    offsets: dict[Value, int] = {}
    ends: dict[Value, int] = {}
    gaps: list[tuple[int, int]] = []  # start and end, in order; none touches another
    size = 0
    for new, finished in turns:
        for value in new:
            room = size_of(value)
            offsets[value] = _take(gaps, room, size)
            ends[value] = offsets[value] + room
            size = max(size, ends[value])
        for value in finished:
            _give_back(gaps, offsets[value], ends[value])
    return offsets, size


def in_blocks(
    uses: Uses[Value], size_of: Callable[[Value], int]
) -> tuple[dict[Value, int], list[int]]:
    """Each value's block, and the blocks' sizes, for a device whose barriers and fills take whole
    buffers. A value takes the free block that is nearest in size."""
    blocks: dict[Value, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for new, finished in lifetimes(uses):
        for value in new:
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            size = size_of(value)
            block = blocks[value] = min((abs(sizes[block] - size), block) for block in free)[1]
            free.remove(block)
            sizes[block] = max(sizes[block], size)
        free += [blocks[value] for value in finished]
    return blocks, sizes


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
