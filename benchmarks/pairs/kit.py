"""How the model-written kernels of this folder are listed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Maker = Callable[[bool], tuple[Any, Any, tuple[Any, ...]]]


@dataclass(frozen=True)
class Entry:
    """`make(faulty)` gives the kernel or its twin, the reference, and an example."""

    name: str
    kind: str
    make: Maker


ENTRIES: dict[str, Entry] = {}


def fault(kind: str) -> Callable[[Maker], Maker]:
    def listed(make: Maker) -> Maker:
        ENTRIES[make.__name__] = Entry(make.__name__, kind, make)
        return make

    return listed
