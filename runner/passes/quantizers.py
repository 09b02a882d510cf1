"""Recognises by their formulas the steps that quantize with one fixed scale and zero point."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from opforge.core import dtypes
from opforge.core.expr import Expr
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from .call_formula import CallFormula


@dataclass(frozen=True)
class Quantizer:
    """`out = clamp(round(source / scale) + zero, low, high)`, apart from roundings."""

    source: Tensor  # float32
    out: Tensor  # int8 or uint8
    scale: float  # above 0
    zero: int
    low: int
    high: int


def quantizer(step: Step) -> Quantizer | None:
    made = step.plan.outputs
    if [tensor.dtype for tensor in made] not in (["int8"], ["uint8"]):
        return None
    if not (formula := CallFormula.of(step, "map")) or formula.out is not made[0]:
        return None

    def peeled(node: Expr | None, name: str) -> tuple[Expr | None, float]:
        """The other argument of a function of a number, and that number."""
        args = formula.arguments(node, name) if node else ()
        number = formula.given(args[1]) if args else None
        return (args[0], number) if isinstance(number, int | float) else (None, math.nan)

    raised, high = peeled(formula.result, "min")
    shifted, low = peeled(raised, "max")
    whole, zero = peeled(shifted, "add")
    if not whole or not (rounded := formula.arguments(whole, "round")):
        return None
    divided, scale = peeled(rounded[0], "div")
    if not divided:
        divided, inverse = peeled(rounded[0], "mul")
        scale = 1 / inverse if inverse else math.nan
    source = formula.given(divided) if divided else None
    if not isinstance(source, Tensor) or source.view or source.is_positions:
        return None
    least, most = dtypes.integer_range(made[0].dtype)
    levels = least <= low <= zero <= high <= most and not (low % 1 or zero % 1 or high % 1)
    is_whole = (source.dtype, source.shape) == ("float32", made[0].shape)
    if not (levels and is_whole and 2.0**-100 < scale < 2.0**100):
        return None
    return Quantizer(source, made[0], float(np.float32(scale)), int(zero), int(low), int(high))
