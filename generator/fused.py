"""Renders a formula that fusion made, by the templates of the map and reduce families."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from opforge.core.expr import Formula
from opforge.core.schema import Kind

from .model import Kernel
from .render import new_environment
from .rules import ir

_environment = functools.cache(new_environment)


def render_fused(template: str, formula: Formula, compute: str) -> str:
    """In C, the kernel's arguments are its results, operands, uniforms and reduced dims."""
    positions = itertools.count()

    def argument(kind: Kind) -> ir.Argument:
        return ir.Argument(next(positions), "argument", kind, False)

    formula = replace(
        formula,
        outputs=tuple(replace(each, tensor=argument(Kind.TENSOR)) for each in formula.outputs),
        operands=tuple(replace(each, tensor=argument(Kind.TENSOR)) for each in formula.operands),
        uniforms=tuple((name, argument(Kind.SCALAR)) for name, _ in formula.uniforms),
    )
    values = ("dtype", ir.Const(compute, Kind.DTYPE)), ("over", argument(Kind.INTS))
    return (
        _environment()
        .get_template(template)
        .render(
            frame=f"{template.partition('/')[0]}/fused.j2",
            kernel=Kernel(values, formula),
            formula=formula,
            template=f"templates/{template}",
        )
    )
