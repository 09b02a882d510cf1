"""Recognises dequantizing steps by their formulas, so that a backend can work on their levels."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core import expr as f
from opforge.core.expr import Apply, Expr, Number
from opforge.core.graph import Step
from opforge.core.tensor import Tensor


@dataclass(frozen=True)
class Dequantization:
    """`out = (levels - zero) * scale`, apart from roundings. Each tensor is a view that the op's
    rules made, as `layout.followed` takes it, and broadcasts to `out`."""

    out: Tensor
    levels: Tensor  # int8 or uint8
    zero: Tensor | float
    scale: Tensor | float


def dequantization(step: Step) -> Dequantization | None:
    if step.op.schema.family != "map" or not (formula := step.op.body.formula):
        return None
    if len(formula.outputs) != 1 or not any(_is_levels(tensor) for tensor in step.reads()):
        return None
    operands, values = step.plan.operands, {each.name: each.value for each in formula.steps}

    def plain(node: Expr) -> Expr:
        """With the call's options chosen, and without roundings."""
        match node:
            case f.Local(name):
                return plain(values[name])
            case Apply("select", (f.Flag(name), chosen, other)):
                return plain(chosen if operands[name] else other)
            case Apply("mul", (Number(1), value)):
                return plain(value)
            case Apply(name, (value,)) if name in f.CASTS or name == "real":
                return plain(value)
        return node

    def given(node: Expr) -> Tensor | float | None:
        node = plain(node)
        if isinstance(node, Number):
            return node.value
        value = operands[node.name] if isinstance(node, f.Load | f.Uniform) else None
        is_number = isinstance(value, Tensor) and value.root.number is not None
        return value.root.number if value is not None and is_number else value

    match plain(formula.outputs[0].step.value):
        case Apply("mul", (difference, factor)):
            match plain(difference):
                case Apply("sub", (first, second)):
                    levels, zero, scale = given(first), given(second), given(factor)
                    out = operands[formula.outputs[0].tensor]
                    is_whole = isinstance(levels, Tensor) and levels.shape == out.shape
                    if not is_whole or zero is None or scale is None:
                        return None
                    assert isinstance(levels, Tensor)
                    if _is_levels(levels) and dtypes.is_float(out.dtype):
                        return Dequantization(out, levels, zero, scale)
    return None


def _is_levels(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8")
