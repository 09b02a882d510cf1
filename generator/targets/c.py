"""The C checks and kernel."""

from __future__ import annotations

from opforge.core.schema import NO_BODY

from ..model import AnalysedOp
from ..rules import ir
from ..rules.primitives import PRIMITIVES
from ..rules.printing import CPrinter
from . import c_kernels, c_reduce, c_scores
from .base import Target
from .c_nest.code import NestCode

_PRINTER = CPrinter()


def _headers(op: AnalysedOp) -> list[str]:
    """Those that only some rules need, so that other ops do not link their code."""
    bodies = [op.rules, op.data_rules, op.kernel.reads, *(each.body for each in op.functions)]
    if op.composition and op.schema.family == "compose":
        bodies.append(op.composition.steps)
    used = ir.primitives_in(*bodies)
    return sorted({header for name in used if (header := PRIMITIVES[name].header)})


def _files(op: AnalysedOp) -> dict[str, str]:
    family = op.kernel_family
    return {} if family == NO_BODY else {f"c/{op.identifier}.c": f"c/{family}.c.j2"}


C = Target(
    files=_files,
    filters={
        "c": _PRINTER.expr,
        "c_block": _PRINTER.block,
        "c_function": _PRINTER.function,
        "prefix": c_kernels.prefix,
        "range_code": c_scores.range_code,
        "vector_code": c_kernels.vector_code,
    },
    functions={
        "cost": c_kernels.cost,
        "headers": _headers,
        "is_bare_product": c_kernels.is_bare_product,
        "is_cheap_along": c_kernels.is_cheap_along,
        "nest_code": NestCode,
        "passes": c_reduce.passes,
        "reduction": c_reduce.Reduction.of,
        "row_inputs": c_reduce.row_inputs,
        "row_steps": c_reduce.row_steps,
        "shortcuts": c_kernels.shortcuts,
        "split_at_first": c_scores.split_at_first,
    },
)
