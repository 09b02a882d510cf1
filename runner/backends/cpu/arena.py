"""The one block of memory that holds the values between launches."""

from __future__ import annotations

import numpy as np

from opforge.core.arrays import Array
from opforge.core.layout import Buffer
from opforge.core.schedule import Schedule
from opforge.runner.passes.memory import in_arena

ALIGNMENT = 64  # OF_SCRATCH_ALIGNMENT, and a cache line


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> Array:
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def place(schedule: Schedule) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer that a run does not bring, and the size of the arena."""
    brought = {*schedule.inputs, *(layout.buffer for layout in schedule.outputs)}
    touched = ([*node.reads(), *node.writes()] for node in schedule.nodes)
    uses = [
        [x.buffer for x in each if not (x.is_constant or x.buffer in brought)] for each in touched
    ]
    return in_arena(uses, lambda buffer: aligned(max(buffer.nbytes, 1)))
