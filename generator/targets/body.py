"""The op's body as data, for passes and for backends that plan at run time."""

from __future__ import annotations

from dataclasses import replace

from opforge.core.body import Body
from opforge.core.expr import Formula
from opforge.core.nest import Nest

from ..model import AnalysedOp
from ..rules import ir
from .base import Target
from .records import source_of, steps_source


def _body(op: AnalysedOp) -> Body:
    kernel = op.kernel
    return Body(
        None if op.schema.template else kernel.routine,
        tuple(name for name, _ in kernel.values) if kernel.routine else (),
        kernel.formula and _bound_to_plan(kernel.formula),
        bool(op.data_rules) or bool(kernel.nest and kernel.nest.checks_data),
        kernel.nest and _nest_bound_to_plan(kernel.nest),
        "count_within" in ir.primitives_in(op.data_rules, *(each.body for each in op.functions)),
    )


def _nest_bound_to_plan(nest: Nest) -> Nest:
    return replace(
        nest,
        arrays=tuple(replace(each, tensor=each.tensor and each.name) for each in nest.arrays),
        uniforms=tuple((name, name) for name, _ in nest.uniforms),
        flags=tuple((name, name) for name, _ in nest.flags),
    )


def _bound_to_plan(formula: Formula) -> Formula:
    """An operand that is a result, as a matmul's DOT is, has that result's key."""
    results = {output.tensor: output.step.name for output in formula.outputs}
    return replace(
        formula,
        operands=tuple(replace(o, tensor=results.get(o.tensor, o.name)) for o in formula.operands),
        uniforms=tuple((name, name) for name, _ in formula.uniforms),
        flags=tuple((name, name) for name, _ in formula.flags),
        outputs=tuple(replace(output, tensor=output.step.name) for output in formula.outputs),
    )


BODY = Target(
    files=lambda op: {f"body/{op.identifier}.py": "python/body.py.j2"},
    functions={"body_source": lambda op: source_of(_body(op)), "steps_source": steps_source},
)
