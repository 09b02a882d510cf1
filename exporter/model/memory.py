"""The arena: a header, the model's state, and then the values and the scratch of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opforge.core.layout import Buffer
from opforge.runner.backends.cpu.arena import aligned
from opforge.runner.passes.memory import in_arena, lifetimes

from .flattening import Jump
from .plans import Plan, layouts_of, may_refuse, scratch_sizes

_HEADER_BYTES = 64  # OF_ARENA_START
_MESSAGE_BYTES = 256
_MOST_PACKED = 3000  # buffers; packing them by size takes time that grows with their square


class Scratch(NamedTuple):
    offset: int
    size: int


class Memory:
    def __init__(self, plans: Sequence[Plan], port_count: int, threads: int, is_tuned: bool):
        """The first `port_count` inputs are the caller's, and the others are the state."""
        refuses = any(may_refuse(step) for plan in plans for step in plan.steps)
        self.message_bytes = _MESSAGE_BYTES if refuses else 0
        self.offsets: dict[Buffer, int] = {}
        self.scratch: dict[Plan, list[Scratch]] = {}
        self.state: list[int] = []  # the offset of each piece
        start = first = _HEADER_BYTES + self.message_bytes
        for buffer in plans[0].flat.inputs[port_count:]:
            self.state.append(start)
            start += aligned(buffer.nbytes)
        self.state_bytes = start - first
        self.size, self.peak = start, self.state_bytes
        for plan in plans:
            self.offsets.update(zip(plan.flat.inputs[port_count:], self.state, strict=True))
            # Tuned code finds it in the cache, and sizes that were not tried have more to spare.
            shares_scratch = is_tuned or plan.domain.symbols is not None
            self._place(plan, start, scratch_sizes(plan, threads), shares_scratch)

    def _place(self, plan: Plan, start: int, scratch: list[int], shares_scratch: bool) -> None:
        whole = Buffer("uint8", max(scratch, default=0))
        rooms = [whole if shares_scratch else Buffer("uint8", size) for size in scratch]
        uses = [[room, *each] for room, each in zip(rooms, _uses(plan), strict=True)]
        uses = [[x for x in each if plan.most(x.numel)] for each in uses]
        sizes = {x: aligned(plan.most(x.nbytes)) for each in uses for x in each}
        offsets, size = in_arena(uses, sizes.__getitem__)
        peak = _peak(uses, sizes)
        if size > 1.02 * peak and len(sizes) <= _MOST_PACKED:
            offsets, size = min((offsets, size), _by_size(uses, sizes), key=lambda each: each[1])
        self.offsets |= {buffer: start + offset for buffer, offset in offsets.items()}
        self.scratch[plan] = [Scratch(self.offsets.get(room, 0), room.numel) for room in rooms]
        self.size = max(self.size, start + size)
        self.peak = max(self.peak, self.state_bytes + peak)


def _uses(plan: Plan) -> list[list[Buffer]]:
    """For each step, the buffers of the arena that must be alive."""
    flat = plan.flat
    brought = {*flat.inputs, *(layout.buffer for layout in flat.outputs)}
    touched = ((flat.home(x.buffer) for _, x in layouts_of(step)) for step in plan.steps)
    uses = [[x for x in each if x.constant is None and x not in brought] for each in touched]
    for turn, step in enumerate(plan.steps):
        if isinstance(step, Jump) and step.target <= turn:  # what a loop reads must outlast it
            earlier = {x for each in uses[: step.target] for x in each}
            uses[turn] += [x for each in uses[step.target : turn] for x in each if x in earlier]
    return uses


def _peak(uses: list[list[Buffer]], sizes: dict[Buffer, int]) -> int:
    alive = peak = 0
    for new, finished in lifetimes(uses):
        alive += sum(map(sizes.__getitem__, new))
        peak = max(peak, alive)
        alive -= sum(map(sizes.__getitem__, finished))
    return peak


def _by_size(uses: list[list[Buffer]], sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """The largest go first, each to the lowest place that is free for all of its life."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for turn, each in enumerate(uses):
        lives |= {buffer: (lives.get(buffer, (turn,))[0], turn) for buffer in each}
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -sizes[buffer]):
        (first, last), offset = lives[buffer], 0
        beside = (x for x in offsets if lives[x][0] <= last and first <= lives[x][1])
        for other in sorted(beside, key=offsets.__getitem__):
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
    return offsets, max(offset + sizes[buffer] for buffer, offset in offsets.items())
