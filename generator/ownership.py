"""Which tensors a view looks into, so that a kernel writes only what it may, and all it must."""

from __future__ import annotations

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from .model import Kernel
from .rules import ir
from .rules.op_rules import OpRules

_TENSORS = (Kind.TENSOR, Kind.TENSORS)
_MADE_UP = "positions()"
# The primitives that move data, with the places of their source and their target.
_MOVES = {
    "plan_copy": (0, 1),
    "require_gather": (0, 3),
    "require_scatter": (0, 3),
    "plan_windows": (0, 1),
}
# These may be a copy, or show an element twice.
_READ_ONLY = ("flat", "expand", "strided")
_READ_KEYS = ("onto", "index", "left", "right")


class Roots:
    """The names of the arguments and results that each view in the builder looks into."""

    def __init__(self, rules: OpRules, block: ir.Block | None = None) -> None:
        results = {result.value: result for result in rules.results}
        self._known: dict[ir.Expr, set[str]] = {}
        self.moves: list[tuple[str, set[str], set[str]]] = []  # primitive, sources, targets
        for statement in ir.statements_in(block or tuple(rules.builder.statements)):
            match statement:
                case ir.Let(target) if target in results:
                    self._known[target] = {results[target].name}
                case ir.Let(target, value) if target.kind in _TENSORS:
                    self._known[target] = self.of(value)
                case ir.Assign(target, value) if target.kind in _TENSORS:
                    self._known[target] = self._known[target] | self.of(value)
                case ir.Do(ir.Apply(name, args)) if name in _MOVES:
                    sources, targets = (self.of(args[place]) for place in _MOVES[name])
                    self.moves.append((name, sources, targets))

    def of(self, expr: ir.Expr) -> set[str]:
        match expr:
            case ir.Argument(name=name):
                return {name}
            case ir.Apply(name, args) if name in _READ_ONLY:
                return self.of(args[0]) | {f"{name}()"}
            case ir.Apply("step" | "step_copy"):
                return {"a step"}
            case ir.Apply("number"):
                return {"constant()"}
            case ir.Apply(args=args) | ir.CallDef(args=args):
                found = set().union(*(self.of(arg) for arg in args if arg.kind in _TENSORS))
                return found or {_MADE_UP}
        return self._known.get(expr, set())


def check_ownership(rules: OpRules, kernel: Kernel) -> None:
    """Once the family's statements are in the builder. A routine is trusted with what it gets."""
    roots = Roots(rules)
    if kernel.routine:
        given = set().union(*(roots.of(value) for _, value in kernel.values))
        for result in rules.results:
            if result.name not in given and not result.always_empty:
                raise Mistake(f"{kernel.routine} cannot write '{result.name}'; pass it in the call")
        return
    if roots.moves:
        _check_moves(rules, kernel, roots)
    _check_reads(rules, kernel, roots)


def _check_moves(rules: OpRules, kernel: Kernel, roots: Roots) -> None:
    writable = {name for name, param in rules.params.items() if param.mutable}
    new = {result.name for result in rules.results}
    written = set().union(*(roots.of(value) for key, value in kernel.values if key == "positions"))
    for name, sources, targets in roots.moves:
        if wrong := targets - new - writable:
            raise Mistake(f"'to' looks into {min(wrong)}, which is neither new nor Mut")
        if wrong := sources & (new | targets):
            raise Mistake(f"'from' looks into {min(wrong)}, which is being written")
        if name != "plan_copy" and _MADE_UP in sources:
            raise Mistake("'from' must be an argument, or a view of one")
        written |= targets
    for result in rules.results:
        if result.name not in written and not result.always_empty:
            raise Mistake(f"'to' leaves the result '{result.name}' unwritten")


def _check_reads(rules: OpRules, kernel: Kernel, roots: Roots) -> None:
    """A result holds nothing until the kernel has written it."""
    read = {name: value for name, value in kernel.values if name in _READ_KEYS}
    if kernel.formula:  # a product stands in the formula as its own result
        product = kernel.formula.outputs[0].tensor if "left" in read else None
        read |= {o.name: o.tensor for o in kernel.formula.operands if o.tensor != product}
    new = {result.name for result in rules.results}
    for name, tensor in read.items():
        if wrong := roots.of(tensor) & new:
            raise Mistake(f"'{name}' looks into {min(wrong)}, which is not yet written")
