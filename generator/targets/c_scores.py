"""What the template for a formula on attention's scores needs: its bounds over a block, and which
of its steps depend on the dot product."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.core import expr as f
from opforge.core.expr import Formula, Operand, Step, names_read

from ..rules.printing import c_number

# Each has a `range_` function in attention_formula.h.
_BOUNDED = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "select", "number"),
    *(f.TESTS - {"isnan", "isinf"}),
}
RISING = {"tanh", "exp", "erf", "atan", "floor", "ceil", "trunc", "round", *f.CASTS}


@dataclass(frozen=True)
class Split:
    varying: list[Step]  # that depend on the first operand
    steady: list[Step | Operand]  # what else those read
    tells_zeros_apart: bool  # which a range does not


def split_at_first(formula: Formula) -> Split:
    names, varying = {formula.operands[0].name}, []
    for step in formula.steps:
        if names & names_read(step.value):
            names.add(step.name)
            varying.append(step)
    read = set().union(*(names_read(step.value) for step in varying)) - names
    values: list[Step | Operand] = [*formula.operands, *formula.steps]
    steady = [value for value in values if value.name in read]
    return Split(varying, steady, any(map(_tells_zeros_apart, f.parts_in(varying))))


def _tells_zeros_apart(node: f.Expr) -> bool:
    if not isinstance(node, f.Apply) or isinstance(node.args[-1], f.Number | f.Uniform):
        return isinstance(node, f.Apply) and node.name in ("pow", "atan2")
    return node.name in ("div", "divide", "floor_div", "rsqrt", "pow", "atan2")


def range_code(node: f.Expr) -> str:
    match node:
        case f.Number(value):
            return f"range_at({c_number(value)})"
        case f.Uniform(name):
            return f"range_at(u.{name})"
        case f.Load(name) | f.Local(name):
            return name
    assert isinstance(node, f.Apply)
    name = "div" if node.name == "divide" else node.name
    arguments = ", ".join(map(range_code, node.args))
    if name in _BOUNDED:
        return f"range_{name}({arguments})"
    if name in RISING:
        return f"RANGE_RISING(v_{name}, {arguments})"
    return "RANGE_EITHER" if name in f.TESTS else "RANGE_UNKNOWN"
