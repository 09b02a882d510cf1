"""The Triton kernels. An op has them when its family or routine has a template or a launcher."""

from __future__ import annotations

from ...model import AnalysedOp
from ..base import Target
from .formula import FormulaCode
from .nest import NestCode

# The kernels that all ops of a family or routine share: a module of launchers, and its function.
_SHARED = {
    "copy": ("moves", "copy"),
    "gather": ("moves", "gather"),
    "scatter": ("moves", "scatter"),
    "window": ("sums", "window"),
    "cumsum": ("sums", "cumsum"),
    "bitcast": ("moves", "bitcast"),
    "convolution": ("convolution", "convolution"),
    "index": ("indexing", "index"),
    "index_put": ("indexing", "index_put"),
}


def _shared(op: AnalysedOp) -> tuple[str, str] | None:
    return _SHARED.get(op.kernel.routine or op.kernel_family)


def _files(op: AnalysedOp) -> dict[str, str]:
    if op.templates or not (op.kernel.formula or op.kernel.nest or _shared(op)):
        return {}
    name = "nest" if op.kernel.nest else "shared" if _shared(op) else op.kernel_family
    return {f"triton/{op.identifier}.py": f"triton/{name}.py.j2"}


TRITON = Target(
    files=_files,
    functions={"triton_formula": FormulaCode, "triton_nest": NestCode, "triton_shared": _shared},
)
