"""What the templates of maps, reductions, products and attention need of a formula."""

from __future__ import annotations

from collections.abc import Sequence

from opforge.core import dtypes
from opforge.core.expr import Expr, Formula, Local, Operand, Step, parts_in
from opforge.core.schema import Schema

from ...model import AnalysedOp, Kernel
from ...rules import ir
from .expressions import Names, Printer, Reals, reals_of


class FormulaCode(Printer):
    def __init__(self, kernel: Kernel, op: AnalysedOp | None, reserved: str = "") -> None:
        """There is no op if fusion made the formula. `reserved` lists the template's variables."""
        formula = kernel.formula
        assert formula is not None
        reals = _reals_of_op(formula, op.schema) if op else _reals_of_fused(kernel)
        super().__init__(reals, formula.integers or "int64")
        names = Names(reserved.split())
        self.kernel = names.new(op.identifier if op else "fused")
        tensors: list[Step | Operand] = [
            *(each.step for each in formula.outputs),
            *formula.operands,
        ]
        values = [each.name for each in formula.operands] + [step.name for step in formula.steps]
        values += (name for name, _ in (*formula.uniforms, *formula.flags))
        self.names = {name: names.new(name) for name in values}
        self.tensors = {each.name: names.new(f"{each.name}_tensor") for each in tensors}
        self.bests = {s.name: names.new(f"{s.name}_best") for s in formula.steps if s.is_position}
        self.numbers = [self.names[name] for name, _ in formula.uniforms]
        self.flags = [self.names[name] for name, _ in formula.flags]
        self._formula = formula
        self._steps = {step.name: step for step in formula.steps}

    def name(self, leaf: Expr) -> str:
        return self.names[leaf.name]  # type: ignore[union-attr]

    def tensors_of(self, values: Sequence[Operand | Step]) -> list[str]:
        return [self.tensors[each.name] for each in values]

    def read_numbers(self) -> list[str]:
        integers = self._formula.integer_uniforms
        return [
            f"{self.names[name]} = of.number({self.names[name]}, {self.dtype(name in integers)})"
            for name, _ in self._formula.uniforms
        ]

    def elementwise(self, operands: Sequence[Operand], steps: Sequence[Step]) -> list[str]:
        """Loads the operands at `index`, and computes the steps."""
        loads = (
            f"{self.names[each.name]} = of.load({self.tensors[each.name]}, index, inside, "
            f"{'tl.int1' if each.is_truth else self.dtype(each.is_integer)})"
            for each in operands
        )
        return [*loads, *(f"{self.names[step.name]} = {self.text(step.value)}" for step in steps)]

    def store(self, step: Step, index: str = "index", mask: str = "inside") -> str:
        return f"of.store({self.tensors[step.name]}, {index}, {self.names[step.name]}, {mask})"

    def term_dtype(self, step: Step) -> str:
        """Of what a reducer takes."""
        operands = {each.name: each for each in self._formula.operands}
        known = self._steps if isinstance(step.value, Local) else operands
        term = known.get(getattr(step.value, "name", ""), step.value)
        return self.dtype(getattr(term, "is_integer", False))

    def slot(self, step: Step) -> int:
        """Where a reducer's partial results go. A search keeps a value and a position."""
        earlier = self._formula.steps[: self._formula.steps.index(step)]
        return sum(1 + each.is_position for each in earlier if each.reducer)


def _reals_of_fused(kernel: Kernel) -> Reals:
    compute = kernel.value("dtype")
    assert isinstance(compute, ir.Const)
    return _reals_among([str(compute.value)])


def _reals_of_op(formula: Formula, schema: Schema) -> Reals:
    """Unless the entry chooses the compute dtype, that is at least each operand's."""
    found = {reals_of(parts_in(formula.steps))}
    for operand in formula.operands if "compute" not in schema.entry else ():
        if (param := schema.param(operand.name)) and not (operand.is_truth or operand.is_integer):
            found.add(_reals_among(param.allowed_dtypes))
    return "float" if "float" in found else "number" if "number" in found else "any"


def _reals_among(names: Sequence[str]) -> Reals:
    return "float" if all(map(dtypes.is_float, names)) else "any" if "bool" in names else "number"
