"""Recognises dequantizing steps by their formulas, so that a backend can work on their levels."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from .call_formula import CallFormula


@dataclass(frozen=True)
class Dequantization:
    """`out = (levels - zero) * scale`, apart from roundings. Each tensor is a view that the op's
    rules made, as `layout.followed` takes it, and broadcasts to `out`."""

    out: Tensor
    levels: Tensor  # int8 or uint8
    zero: Tensor | float
    scale: Tensor | float


def dequantization(step: Step) -> Dequantization | None:
    if not any(map(_is_levels, step.reads())) or not (formula := CallFormula.of(step, "map")):
        return None
    product = formula.arguments(formula.result, "mul")
    if not product or not (difference := formula.arguments(product[0], "sub")):
        return None
    levels, zero, scale = map(formula.given, (*difference, product[1]))
    if not isinstance(levels, Tensor) or zero is None or scale is None:
        return None
    is_whole = levels.shape == formula.out.shape and dtypes.is_float(formula.out.dtype)
    return (
        Dequantization(formula.out, levels, zero, scale)
        if is_whole and _is_levels(levels)
        else None
    )


def _is_levels(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8")
