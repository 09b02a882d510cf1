"""A decomposition takes a function that adds a step, then the arguments of PyTorch's schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
Decomposition = Callable[..., Any]

DECOMPOSITIONS: dict[str, Decomposition] = {}
# For ops of the registry, where a model uses only their first result.
WITHOUT_INDICES: dict[str, Decomposition] = {}
# For ops of the registry, where a number among the arguments was read from a tensor. It is 0-d.
AT_ITEM: dict[str, Decomposition] = {}


def decomposes(
    *names: str, into: dict[str, Decomposition] = DECOMPOSITIONS
) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        into.update({name if "::" in name else f"aten::{name}": decomposition for name in names})
        return decomposition

    return register
