"""The C checks and kernel."""

from __future__ import annotations

from ..rules.printing import CPrinter
from . import c_kernels
from .base import Target

_PRINTER = CPrinter()

C = Target(
    files=lambda op: {f"c/{op.identifier}.c": f"c/{op.schema.family}.c.j2"},
    filters={
        "c": _PRINTER.expr,
        "c_block": _PRINTER.block,
        "c_function": _PRINTER.function,
        "vector_code": c_kernels.vector_code,
    },
    functions={
        "cost": c_kernels.cost,
        "is_bare_product": c_kernels.is_bare_product,
        "passes": c_kernels.passes,
        "row_inputs": c_kernels.row_inputs,
        "row_steps": c_kernels.row_steps,
    },
)
