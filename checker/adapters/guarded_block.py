"""Memory for another's kernel to write, in which a stray write shows and harms nothing."""

from __future__ import annotations

import numpy as np

from opforge.core.abi import SCRATCH_ALIGNMENT
from opforge.core.system.memory import check_fits


class GuardedBlock:
    """Aligned bytes between two guards. All of it starts as `filler`."""

    def __init__(self, name: str, size: int, guard_bytes: int, filler: int) -> None:
        check_fits(size, name)
        self.name, self._filler = name, filler
        self.memory = np.full(size + 2 * guard_bytes + SCRATCH_ALIGNMENT, filler, np.uint8)
        self.start = guard_bytes + -self.memory.ctypes.data % SCRATCH_ALIGNMENT
        self.address: int = self.memory.ctypes.data + self.start
        self.bytes = self.memory[self.start : self.start + size]

    def damage(self) -> list[str]:
        end = self.start + self.bytes.size
        guards = {"before": self.memory[: self.start], "after": self.memory[end:]}
        sides = [side for side, guard in guards.items() if (guard != self._filler).any()]
        return [f"memory {side} {self.name} was written" for side in sides]
