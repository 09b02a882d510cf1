"""What an op computes, as data. generated/body holds one for each op."""

from __future__ import annotations

from dataclasses import dataclass

from .expr import Formula
from .nest import Nest


@dataclass(frozen=True)
class Body:
    """What an op computes once its rules have passed."""

    routine: str | None = None  # the hand-written kernel that it runs on, if that is one of ours
    arguments: tuple[str, ...] = ()  # the routine's, in order, as keys of `Plan.operands`
    formula: Formula | None = None
    rules_read_data: bool = False
    nest: Nest | None = None
    rules_count_floats: bool = False  # otherwise they read the data of integers alone
