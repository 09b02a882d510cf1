"""The map, matmul and reduce families."""

from __future__ import annotations

from dataclasses import replace

from opforge.core.expr import (
    Formula,
    Load,
    Operand,
    Uniform,
    needed_by,
    parts_in,
)
from opforge.core.schema import Kind

from ..model import Kernel
from ..rules import ir, values
from ..rules.lists import Literal, Seq, Value
from ..rules.primitives import apply
from .base import Family
from .typed import typed


def analyze_map(family: Family) -> Kernel:
    formula, _ = family.formula()
    family.fit_elements(formula, formula.outputs[0].tensor)
    dtype = family.formula_dtype(formula)
    return Kernel((("dtype", dtype),), typed(family, formula, dtype))


def analyze_matmul(family: Family) -> Kernel:
    formula, reader = family.formula()
    if reader.factors is None or len(family.rules.results) != 1:
        raise family.error("a matmul formula has one result, made from DOT(a, b)")
    out, (left, right) = formula.outputs[0].tensor, reader.factors
    dtype = family.formula_dtype(formula, reader.factors)
    family.do("require_product", out, left, right)
    family.fit_elements(formula, out)
    product = next((operand.name for operand in formula.operands if operand.tensor == out), None)
    formula = typed(family, formula, dtype, product)
    return Kernel((("dtype", dtype), ("left", left), ("right", right)), formula)


def analyze_reduce(family: Family) -> Kernel:
    builder = family.builder

    def listed(value: Value) -> Value:
        return values.convert(
            builder, value if isinstance(value, Seq) else Literal((value,)), Kind.INTS
        )

    written = values.as_expr(builder, family.field("over", listed))
    formula, _ = family.formula()
    if not any(step.reducer for step in formula.steps):
        raise family.error(
            "a reduce formula needs SUM, PROD, MAX, MIN, ANY, ALL, FIRST, ARGMAX or ARGMIN"
        )
    as_written, domain = formula, _reduced_operand(family, formula)
    rank = apply("rank", domain.tensor)
    over = builder.declare("over", apply("axes", ir.text("the reduced dim"), written, rank))
    formula = replace(
        formula, operands=(domain, *(o for o in formula.operands if o.name != domain.name))
    )
    if Uniform("COUNT") in parts_in(formula.steps):
        count = builder.declare("count", apply("reduced_count", domain.tensor, over))
        counted = ("COUNT", values.convert(builder, count, Kind.SCALAR))
        formula = replace(formula, uniforms=(*formula.uniforms, counted))
    family.fit_elements(formula, domain.tensor)
    for output in formula.outputs:
        if output.step.per_row:
            family.do("require_row_result", output.tensor, domain.tensor, over)
        if output.step.is_position:
            family.require_int64(output.step.name, output.tensor)
    dtype = family.formula_dtype(as_written)
    return Kernel((("dtype", dtype), ("over", over)), typed(family, formula, dtype))


def _reduced_operand(family: Family, formula: Formula) -> Operand:
    """The first tensor that is reduced, broadcast with any others. `over` names its dims."""
    reductions = (step.name for step in formula.steps if step.reducer)
    read = parts_in(needed_by(reductions, formula.steps))
    first, *others = (operand for operand in formula.operands if Load(operand.name) in read)
    if not others:
        return first
    builder, shape = family.builder, apply("shape", first.tensor)
    widest: ir.Expr = shape
    for other in others:
        shapes = [values.wrap(widest), values.wrap(apply("shape", other.tensor))]
        labels = [f"{first.name}.shape", f"{other.name}.shape"]
        widest = builder.declare(
            "shape", family.rules.defs.call(builder, "broadcast", shapes, labels)
        )
    return replace(first, tensor=builder.declare(first.name, apply("expand", first.tensor, widest)))
