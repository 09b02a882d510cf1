"""Removes variables that nothing reads, so that the printed code compiles without warnings."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from . import ir
from .primitives import can_refuse, negate


def without_unused(blocks: Sequence[ir.Block], needed: Iterable[ir.Expr] = ()) -> list[ir.Block]:
    """`blocks` run one after another, and `needed` is read after them."""
    live = _variables(tuple(ir.Do(expr) for expr in needed))
    return [_sweep(block, live) for block in reversed(blocks)][::-1]


def without_checks(block: ir.Block, needed: ir.Block) -> ir.Block:
    """What computes the variables that `needed` reads, for a call that is known to be valid."""
    return _sweep(block, _variables(needed), checks=False)


def _variables(block: ir.Block) -> set[ir.Var]:
    return {expr for expr in ir.read_by(block) if isinstance(expr, ir.Var)}


def _sweep(block: ir.Block, live: set[ir.Var], checks: bool = True) -> ir.Block:
    """Walks backwards. `live` holds the variables that later statements read."""
    kept: list[ir.Statement] = []
    for statement in reversed(block):
        match statement:
            case ir.Let(target, value) | ir.Assign(target, value) if target not in live:
                if not (checks and can_refuse(value)):
                    continue
                statement = ir.Do(value)
            case ir.Do(ir.Apply("push" | "extend", (dims, _))) if dims in live:
                pass
            case ir.Do() | ir.Refuse() if not checks:
                continue
            case ir.Let(target):
                live.discard(target)
            case ir.If(condition, then, otherwise):
                first, second = _sweep(then, live, checks), _sweep(otherwise, live, checks)
                if not first:
                    condition, first, second = negate(condition), second, first
                if first or (checks and can_refuse(condition)):
                    kept.append(ir.If(condition, first, second) if first else ir.Do(condition))
                    live |= _variables((ir.Do(condition),))
                continue
            case ir.For(index, count, body):
                # The next turn of the loop reads what this one leaves in outer variables.
                before = None
                while before != live:
                    before = set(live)
                    swept = _sweep(body, live, checks)
                    live.discard(index)
                if swept:
                    kept.append(ir.For(index, count, swept))
                    live |= _variables((ir.Do(count),))
                continue
        kept.append(statement)
        live |= _variables((statement,))
    return tuple(reversed(kept))
