"""What a name that a line has set stands for, and whether its values are kept in memory."""

from __future__ import annotations

from dataclasses import dataclass, field

from opforge.core.expr import FLOAT_FUNCTIONS, Apply, Expr, Index, Reduce, parts_of
from opforge.core.nest import elements_in

from .lines import Block

_COSTLY = (*FLOAT_FUNCTIONS, "div", "pow")
_CHEAP_SIZE = 80


@dataclass
class Definition:
    """A function of some indices. If its values are stored, it is an element of a temporary."""

    params: tuple[str, ...]
    value: Expr
    is_plain: bool  # it has no subscripts, and takes its indices by their names
    blocks: tuple[Block, ...]  # outside which it means nothing
    is_stored: bool = False
    is_truth: bool = False  # and stored as an integer
    is_stale: bool = False  # something that it reads has been written since


@dataclass
class Findings:
    """What only a later line shows about a name. Each finding starts the reading again."""

    stored: set[str] = field(default_factory=set)  # cannot be worked out where it is read
    held: set[str] = field(default_factory=set)  # a tensor that a temporary stands in for
    lasting: set[str] = field(default_factory=set)  # is used after the block that sets it
    kinds: dict[str, int] = field(default_factory=dict)  # the widest of its values
    indices: dict[str, frozenset[str]] = field(default_factory=dict)  # that a plain name varies by


class ReadAgain(Exception):
    """There is a new finding."""


def found(names: set[str], name: str) -> None:
    if name not in names:
        names.add(name)
        raise ReadAgain


def is_worth_storing(value: Expr, is_plain: bool) -> bool:
    """A plain name may be read under a guard that keeps its subscripts in range."""
    parts = list(parts_of(value))
    reduces = any(isinstance(part, Reduce) for part in parts)
    if is_plain:
        subscripts = (each for element in elements_in(value) for each in element.subscripts)
        return reduces and all(isinstance(each, Index) for each in subscripts)
    is_costly = any(isinstance(p, Apply) and p.name in _COSTLY and not p.is_integer for p in parts)
    return reduces or is_costly or len(parts) > _CHEAP_SIZE
