"""A step's formula as one call computes it, for passes that match its arithmetic."""

from __future__ import annotations

from opforge.core import expr as f
from opforge.core.expr import Apply, Expr, Number
from opforge.core.graph import Step
from opforge.core.tensor import Tensor


class CallFormula:
    """Of a formula with one output."""

    def __init__(self, step: Step, formula: f.Formula) -> None:
        self._operands = step.plan.operands
        # What a reducer gives is no expression, so its name stays.
        self._values = {each.name: each.value for each in formula.steps if not each.reducer}
        (output,) = formula.outputs
        self.out: Tensor = self._operands[output.tensor]
        self.stored = f.Local(output.step.name)
        self.result = self.plain(self.stored)

    @staticmethod
    def of(step: Step, *families: str) -> CallFormula | None:
        formula = step.op.body.formula if step.op.schema.family in families else None
        return CallFormula(step, formula) if formula and len(formula.outputs) == 1 else None

    def plain(self, node: Expr) -> Expr:
        """With the call's options chosen, and without roundings."""
        return self.plain(inner) if (inner := self._within(node)) else node

    def roundings(self, node: Expr) -> set[str]:
        """The dtypes of those that `plain` leaves out."""
        found = self.roundings(inner) if (inner := self._within(node)) else set()
        if isinstance(node, Apply) and node.name in f.CASTS:
            found.add(node.name.removeprefix(f.ROUND_TO))
        return found

    def _within(self, node: Expr) -> Expr | None:
        match node:
            case f.Local(name):
                return self._values.get(name)
            case Apply("select", (f.Flag(name), chosen, other)):
                return chosen if self._operands[name] else other
            case Apply("mul", (Number(1), value)):
                return value
            case Apply(name, (value,)) if name in f.CASTS or name == "real":
                return value
        return None

    def given(self, node: Expr) -> Tensor | float | None:
        """The operand or the number that it is, if any."""
        node = self.plain(node)
        if isinstance(node, Number):
            return node.value
        value = self._operands[node.name] if isinstance(node, f.Load | f.Uniform) else None
        is_number = isinstance(value, Tensor) and value.root.number is not None
        return value.root.number if value is not None and is_number else value

    def arguments(self, node: Expr, name: str) -> tuple[Expr, ...]:
        """Those of the function with that name. There are none if the node is anything else."""
        node = self.plain(node)
        return node.args if isinstance(node, Apply) and node.name == name else ()
