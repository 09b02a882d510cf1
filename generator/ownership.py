"""Which tensors a view looks into, so that a kernel writes only what it may, and all it must."""

from __future__ import annotations

from .rules import ir
from .rules.lists import Mistake
from .rules.op_rules import OpRules
from .schema import Kind

_TENSORS = (Kind.TENSOR, Kind.TENSORS)
_MADE_UP = "positions()"
# The primitives that move data, with the places of their source and their target.
_MOVES = {"plan_copy": (0, 1), "require_gather": (0, 3), "require_scatter": (0, 3)}
_MOVES["plan_windows"] = (0, 1)
# These may be a copy, or show an element twice.
_READ_ONLY = ("flat", "expand", "strided")


def check_moves(rules: OpRules, also_written: ir.Expr | None = None) -> None:
    """For the families that move data, once their statements are in the builder."""
    results = {result.value: result for result in rules.results}
    writable = {name for name, param in rules.params.items() if param.mutable}
    new = {result.name for result in rules.results}
    roots: dict[ir.Expr, set[str]] = {}

    def roots_of(expr: ir.Expr) -> set[str]:
        match expr:
            case ir.Argument(name=name):
                return {name}
            case ir.Apply(name, args) if name in _READ_ONLY:
                return roots_of(args[0]) | {f"{name}()"}
            case ir.Apply("number"):
                return {"constant()"}
            case ir.Apply(args=args) | ir.CallDef(args=args):
                found = set().union(*(roots_of(arg) for arg in args if arg.kind in _TENSORS))
                return found or {_MADE_UP}
        return roots.get(expr, set())

    written: set[str] = set()
    for statement in ir.statements_in(tuple(rules.builder.statements)):
        match statement:
            case ir.Let(target) if target in results:
                roots[target] = {results[target].name}
            case ir.Let(target, value) if target.kind in _TENSORS:
                roots[target] = roots_of(value)
            case ir.Assign(target, value) if target.kind in _TENSORS:
                roots[target] = roots[target] | roots_of(value)
            case ir.Do(ir.Apply(name, args)) if name in _MOVES:
                sources, targets = (roots_of(args[place]) for place in _MOVES[name])
                if wrong := targets - new - writable:
                    raise Mistake(f"'to' looks into {min(wrong)}, which is neither new nor Mut")
                if wrong := sources & (new | targets):
                    raise Mistake(f"'from' looks into {min(wrong)}, which is being written")
                if name != "plan_copy" and _MADE_UP in sources:
                    raise Mistake("'from' must be an argument, or a view of one")
                written |= targets
    written |= roots_of(also_written) if also_written else set()
    for result in rules.results:
        if result.name not in written and not result.always_empty:
            raise Mistake(f"'to' leaves the result '{result.name}' unwritten")
