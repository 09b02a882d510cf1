"""The lowerings to TOSA and StableHLO: Python that drives a builder of the `mlir` backend."""

from __future__ import annotations

import math

from opforge.core import expr as f
from opforge.core.expr import Formula
from opforge.core.schema import NO_BODY

from ..model import AnalysedOp
from .base import Target

# Each operator's sign, and how tightly it binds.
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
# The routines that have a lowering, each with its module in runner/backends/mlir/routines/.
_MODULES = {
    **{name: name for name in ("batch_norm", "convolution", "convolution_backward", "cumsum")},
    **{name: name for name in ("bisect", "fft", "grid_sample", "pdist", "topk")},
    **dict.fromkeys(("cummax", "cumprod"), "cumsum"),
    **dict.fromkeys(("index", "index_put"), "indexing"),
    **dict.fromkeys(("masked_scatter", "masked_select", "nonzero"), "compaction"),
    "repeat_interleave": "compaction",
    "bitcast": "bitcast",
}


def _files(op: AnalysedOp) -> dict[str, str]:
    if op.schema.family in (NO_BODY, "compose"):
        return {}
    is_lacking = op.kernel_family == "own" and (op.templates or op.kernel.routine not in _MODULES)
    template = "nest" if op.kernel.nest else "unsupported" if is_lacking else op.kernel_family
    return {f"mlir/{op.identifier}.py": f"mlir/{template}.py.j2"}


def lowering_code(node: f.Expr, formula: Formula, binding: int = 0) -> str:
    """A Python expression that builds the node. `binding` is that of the operator around it."""

    def code(part: f.Expr, binding: int = 0) -> str:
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
        case f.Apply(name, (number,)) if name in f.CASTS:
            return f'formula.round_to("{name.removeprefix(f.ROUND_TO)}", {code(number)})'
        case f.Apply(name, (left, right)) if name in _INFIX:
            sign, own = _INFIX[name]
            text = f"{code(left, own)} {sign} {code(right, own + 1)}"
            return f"({text})" if own < binding else text
    assert isinstance(node, f.Apply)
    return f'formula.apply("{node.name}", {", ".join(map(code, node.args))})'


MLIR = Target(_files, {"lowering_code": lowering_code, "lowering_module": _MODULES.__getitem__})
