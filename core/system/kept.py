"""A store in memory that forgets what was used longest ago."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from .forking import delaying_fork


class Kept:
    """Its entries weigh at most `most_bytes` in all, or else it holds only the newest."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        """`make` gives an entry and its bytes. Two threads may both call it."""
        with delaying_fork(), self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        entry = make()
        with delaying_fork(), self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self.bytes += entry[1]
            while self.bytes > self.most_bytes and len(self._entries) > 1:
                self.bytes -= self._entries.popitem(last=False)[1][1]
        return entry[0]
