"""How the host of a GPU kernel converts a formula's operands and numbers."""

from __future__ import annotations

from opforge.core.expr import Formula
from opforge.core.plan import Plan


class Conversions:
    """The names are keys of `Plan.operands`."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self.integers = formula.integer_uniforms
        self.integers |= {operand.name for operand in formula.operands if operand.is_integer}
        self._truths = {operand.name for operand in formula.operands if operand.is_truth}

    def __call__(self, plan: Plan, name: str) -> tuple[str, str]:
        """The dtype that an operand or a number passes through, and the one that it ends in."""
        assert plan.compute is not None
        if name in self.integers:
            return "int64", "int64"
        if name in self._truths:
            return "bool", plan.compute
        is_rounded = self._formula.is_rounded(name, getattr(plan.operands[name], "rank", 0))
        return plan.operands[":dtype"] if is_rounded else plan.compute, plan.compute
