"""The lowerings to TOSA and StableHLO: Python that drives a builder of the `mlir` backend."""

from __future__ import annotations

import math

from opforge.core.paths import TEMPLATES

from .. import formula as f
from ..formula import Formula
from ..model import AnalysedOp
from .base import Target

# Each operator's sign, and how tightly it binds.
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}


def _files(op: AnalysedOp, dialect: str) -> dict[str, str]:
    template = f"{dialect}/own/{op.kernel.routine}.py.j2"
    if op.kernel.routine is None or op.templates or not (TEMPLATES / template).is_file():
        template = f"{dialect}/{op.schema.family}.py.j2"
    return {f"{dialect}/{op.identifier}.py": template}


def lowering_code(node: f.Node, formula: Formula, binding: int = 0) -> str:
    """A Python expression that builds the node. `binding` is that of the operator around it."""

    def code(part: f.Node, binding: int = 0) -> str:
        return lowering_code(part, formula, binding)

    match node:
        case f.Number(value):
            literal = repr(value) if math.isfinite(value) else f'float("{value}")'
            return f"formula.{'integer' if node.is_integer else 'number'}({literal})"
        case f.Load(name) | f.Local(name) | f.Uniform(name):
            return name
        case f.Flag(name):
            return f'formula.flag("{name}")'
        case f.Apply("nonzero", (f.Load(name),)) if any(
            operand.name == name and operand.is_truth for operand in formula.operands
        ):
            return name
        case f.Apply("nonzero", (number,)):
            return f'formula.apply("ne", {code(number)}, 0)'
        case f.Apply("number" | "real", (other,)):
            return f"formula.as_number({code(other)})"
        case f.Apply("select", (f.Flag() as flag, then, otherwise)):
            choice = f"{code(then, 1)} if {code(flag)} else {code(otherwise)}"
            return f"({choice})" if binding else choice
        case f.Apply(name, (left, right)) if name in _INFIX:
            sign, own = _INFIX[name]
            text = f"{code(left, own)} {sign} {code(right, own + 1)}"
            return f"({text})" if own < binding else text
    assert isinstance(node, f.Apply)
    return f'formula.apply("{node.name}", {", ".join(map(code, node.args))})'


TOSA = Target(files=lambda op: _files(op, "tosa"), filters={"lowering_code": lowering_code})
STABLEHLO = Target(files=lambda op: _files(op, "stablehlo"), filters=TOSA.filters)
