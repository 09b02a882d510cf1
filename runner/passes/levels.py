"""Recognises dequantizing steps by their formulas, so that a backend can work on their levels."""

from __future__ import annotations

from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from .call_formula import CallFormula
from .formulas import LEVELS

_SHORT = frozenset({"bfloat16", "float16"})


@dataclass(frozen=True)
class Dequantization:
    """`out = (levels - zero) * scale`, apart from roundings. Each tensor is a view that the op's
    rules made, as `layout.followed` takes it, and broadcasts to `out`."""

    out: Tensor
    levels: Tensor  # int8 or uint8
    zero: Tensor | float
    scale: Tensor | float
    roundings: frozenset[str]  # the 16-bit floats that the product passes through


def dequantization(step: Step) -> Dequantization | None:
    if not any(map(_is_levels, step.reads())) or not (formula := CallFormula.of(step, "map")):
        return None
    product, out = formula.arguments(formula.result, "mul"), formula.out
    if not product or not (difference := formula.arguments(product[0], "sub")):
        return None
    levels, zero, scale = map(formula.given, (*difference, product[1]))
    if not isinstance(levels, Tensor) or zero is None or scale is None:
        return None
    if not (_is_levels(levels) and levels.shape == out.shape and dtypes.is_float(out.dtype)):
        return None
    changes = formula.roundings(product[1]) - {scale.dtype if isinstance(scale, Tensor) else None}
    if changes & _SHORT:
        return None
    roundings = _SHORT & {*formula.roundings(formula.stored), out.dtype}
    return Dequantization(out, levels, zero, scale, roundings)


def _is_levels(tensor: Tensor) -> bool:
    return tensor.dtype in LEVELS
