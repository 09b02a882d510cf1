"""`cache`: what the cache holds, and clearing it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from opforge.core.system import cache_upkeep
from opforge.core.system.settings import cache_folder, cache_limit


class CacheReport(NamedTuple):
    folder: Path
    limit_bytes: int
    held: dict[str, list[int]]  # the size of each entry, by kind
    removed: list[int]

    @property
    def bytes(self) -> int:
        return sum(map(sum, self.held.values()))


def cache(*, clear: bool = False) -> CacheReport:
    """What the cache holds. `clear` first removes what opforge wrote and no process is using."""
    folder, limit, kinds = cache_folder(), cache_limit(), cache_upkeep.KINDS
    removed = [entry.size for kind in kinds if clear for entry in cache_upkeep.clear(kind)]
    held = {kind: [entry.size for entry in cache_upkeep.entries(kind)] for kind in kinds}
    return CacheReport(folder, limit, held, removed)
