"""A decomposition takes a function that adds a step, then the arguments of PyTorch's schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
Decomposition = Callable[..., Any]

DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposes(*names: str) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update({f"aten::{name}": decomposition for name in names})
        return decomposition

    return register
