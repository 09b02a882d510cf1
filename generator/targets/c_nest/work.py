"""Prints how much work a group's tile is, in additions. It decides the tiles and threads."""

from __future__ import annotations

from collections.abc import Sequence

from opforge.core.expr import Apply, Clause, Element, Expr, Range, Reduce, children_of
from opforge.core.nest import Statement, Store, Sweep, is_fixed

from .frame import Frame
from .groups import Group
from .lanes import COSTLY

_RAGGED_LENGTH = 32  # a guess, for a range that data gives
_WITHOUT_LANES = 8


def work_of(group: Group, frame: Frame) -> str:
    """For one value of each shared index."""
    return " + ".join(_of_statement(each, group, frame) for each in group.statements)


def turns(clauses: Sequence[Clause], group: Group, frame: Frame) -> list[str]:
    """The factors of how often the loops turn."""
    loops = (each for each in clauses if isinstance(each, Range) and each not in group.shared)
    return [
        f"(double){frame.size(loop.stop)}" if is_fixed(loop) else str(_RAGGED_LENGTH)
        for loop in loops
    ]


def _of_statement(statement: Statement, group: Group, frame: Frame) -> str:
    if isinstance(statement, Sweep):
        step = " + ".join(_of_statement(each, group, frame) for each in statement.statements)
        return " * ".join([*turns([statement.over], group, frame), f"({step})"])
    assert isinstance(statement, Store)
    scale = 1 if group.lanes_of(statement) else _WITHOUT_LANES
    return _under(statement.clauses, statement.value, scale, group, frame)


def _under(clauses: Sequence[Clause], node: Expr, scale: int, group: Group, frame: Frame) -> str:
    pending, parts = [node], list[Expr]()
    while pending:
        if (part := pending.pop()) not in parts:
            parts.append(part)
            pending += () if isinstance(part, Reduce) else children_of(part)
    terms = [str(scale * (0.5 + sum(map(_own_work, parts))))]
    terms += [_under(p.clauses, p.value, 1, group, frame) for p in parts if isinstance(p, Reduce)]
    total = f"({' + '.join(terms)})" if len(terms) > 1 else terms[0]
    return " * ".join([*turns(clauses, group, frame), total])


def _own_work(node: Expr) -> float:
    if isinstance(node, Apply):
        return 4 if node.name in COSTLY and not node.is_integer else 0.25
    return 0.5 if isinstance(node, Element) else 0
