"""The one block of memory that holds the values between launches."""

from __future__ import annotations

from weakref import WeakValueDictionary

from opforge.core.arrays import ALIGNMENT, Array, aligned_bytes
from opforge.core.layout import Buffer
from opforge.core.schedule import Schedule
from opforge.core.system.memory import check_fits
from opforge.runner.passes.memory import in_arena


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def arena_uses(schedule: Schedule) -> list[list[Buffer]]:
    """For each launch, the buffers that it touches and that a run does not bring."""
    brought = {*schedule.inputs, *(layout.buffer for layout in schedule.outputs)}
    nodes = [*schedule.nodes, *schedule.undoing.values()]
    touched = ([*node.reads(), *node.writes()] for node in nodes)
    return [
        [x.buffer for x in each if not (x.is_constant or x.buffer in brought)] for each in touched
    ]


def room_for(size: int) -> int:
    return aligned(max(size, 1))


def place(schedule: Schedule) -> tuple[dict[Buffer, int], int]:
    """The offset of each of those buffers, and the size of the arena."""
    return in_arena(arena_uses(schedule), lambda buffer: room_for(buffer.nbytes))


class Arenas:
    """Lends memory to the runs of one model, whatever their shapes. It keeps a block for each run
    that has gone on at the same time, and is freed with the last of the model's plans."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._idle: list[tuple[Array, int]] = []

    @staticmethod
    def of(title: str) -> Arenas:
        return _by_title.setdefault(title, Arenas(title))

    def take(self, size: int) -> tuple[Array, int]:
        """A block and its address."""
        try:
            if (block := self._idle.pop())[0].size >= size:
                return block
            del block
        except IndexError:
            pass
        check_fits(size, f"{self._title}: a run")
        array = aligned_bytes(size)
        return array, array.ctypes.data

    def give_back(self, block: tuple[Array, int]) -> None:
        self._idle.append(block)


_by_title: WeakValueDictionary[str, Arenas] = WeakValueDictionary()
