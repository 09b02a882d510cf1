"""A spelling takes a function that adds a step, and then the arguments of PyTorch's schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]
Spelling = Callable[..., Any]

SPELLINGS: dict[str, Spelling] = {}


def spells(*names: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        SPELLINGS.update({f"aten::{name}": spelling for name in names})
        return spelling

    return register
