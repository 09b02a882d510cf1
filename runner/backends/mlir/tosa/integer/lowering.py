"""Follows a program's steps, and gives in integers each int8 result that it can."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.checks import ABSENT
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout, followed
from opforge.core.tensor import Tensor
from opforge.runner.passes.call_formula import CallFormula
from opforge.runner.passes.levels import Dequantization, dequantization
from opforge.runner.passes.quantizers import Quantizer, quantizer

from ...ir.geometry import Geometry
from ...ir.value import Made, Value
from ..builder import MAX_RANK, Tosa
from . import layers
from .forms import MOST_OPS, Form, Grid, Mapped, Weights, size_of
from .formulas import computed
from .moves import copied, pooled
from .operands import Operands
from .ops import LEVELS, as_stored, looked_up, offset_of
from .quantizing import Target, as_levels, quantized
from .tables import evaluated, tabulated

_LEVELS = ("int8", "uint8")


class IntegerLowering:
    def __init__(self, tosa: Tosa, program: Graph, value_of: Callable[[Tensor], Value]) -> None:
        self._tosa, self._operands = tosa, Operands(tosa, value_of)
        self.forms = self._operands.forms
        self._written = program.written()
        # For each result that is rounded in fixed point: by how much at most, in its float's units.
        self.slack: dict[Tensor, Array] = {}

    def parameter(self, tensor: Tensor, grid: Grid) -> tuple[Value, Value]:
        """The int8 parameter for a float input, and the floats that it stands for."""
        tosa, shape = self._tosa, tuple(tensor.shape)
        parameter = tosa.add(
            Made.INPUT, tosa.stored_shape(shape), "int8", name=tensor.name or "arg"
        )
        levels = tosa.reshape(parameter, shape)
        self.forms[tensor] = Mapped(levels, grid.values(LEVELS), grid)
        return parameter, (tosa.convert(levels, "float32") - grid.zero) * grid.scale

    def levels_of(self, tensor: Tensor) -> layers.Levels | None:
        """If the tensor is exactly some levels, dequantized."""
        with np.errstate(all="ignore"):
            return as_levels(self._tosa, self.forms.get(tensor))

    def follow(self, step: Step) -> dict[Tensor, Value] | None:
        """The step's result, if integer ops give it. If it has only a form so far, there is none:
        the step need not be lowered unless a float step reads it. None for any other step."""
        reads, made = step.reads(), step.plan.outputs
        if not made or not any(t in self.forms or t.dtype in _LEVELS for t in reads):
            return None
        for tensor in (*reads, *made):
            if tensor in self._written or tensor.dtype in dtypes.COMPLEX:
                return None
            if not tensor.numel or tensor.rank > MAX_RANK:
                return None
        with np.errstate(all="ignore"):
            if (found := quantizer(step)) and (levels := self._quantized(step, found)):
                return {found.out: as_stored(levels, found.out.dtype)}
            forms = {t: form for t, form in self._forms(step) if form and size_of(form) <= MOST_OPS}
        if made[0].dtype in _LEVELS and isinstance(table := forms.get(made[0]), Mapped):
            levels = looked_up(table.levels, _signed(table.values))
            return {made[0]: as_stored(levels, made[0].dtype)}
        self.forms.update(forms)
        return {} if forms else None

    def _quantized(self, step: Step, found: Quantizer) -> Value | None:
        if not (form := self.forms.get(found.source)):
            return None

        def levels_of(values: Array) -> Array | None:
            levels = evaluated(self._tosa, step, {found.source: values})
            return None if levels is None else _signed(levels)

        offset = offset_of(found.out.dtype)
        grid, limits = (
            Grid(found.scale, found.zero - offset),
            (found.low - offset, found.high - offset),
        )
        if not (result := quantized(form, Target(self._tosa, grid, levels_of, limits))):
            return None
        if result[1].any():
            self.slack[found.out] = result[1] * found.scale
        return result[0]

    def _forms(self, step: Step) -> list[tuple[Tensor, Form | None]]:
        operands, made, family = self._operands, step.plan.outputs, step.op.schema.family
        if family == "copy":
            return [(out, copied(operands, step, out)) for out in made]
        if family == "window":
            return [(step.plan.operands["to"], pooled(operands, step))]
        if step.op.body.routine == "convolution":
            return [(made[0], self._convolution(step))]
        formula = CallFormula.of(step, "map", "matmul", "reduce")
        if not formula or made != [formula.out]:
            return []
        has_form = any(tensor in self.forms for tensor in step.reads())
        # Integers that never become floats need no table.
        if family == "map" and (has_form or step.plan.compute in dtypes.FLOATS):
            dequantizing = dequantization(step)
            if dequantizing and (weights := self._weights(dequantizing)):
                return [(made[0], weights)]
            if table := tabulated(operands, step, made[0]):
                grid = self._grid(dequantizing) if dequantizing else table.grid
                return [(made[0], replace(table, grid=grid))]
        return [(made[0], computed(operands, step, formula))] if has_form else []

    def _array(self, given: Tensor | float) -> Array | None:
        """With the shape of the tensor, if that is a constant."""
        if not isinstance(given, Tensor):
            return np.array(given)
        if not (whole := self._operands.constant(given.root)):
            return None
        layout = Layout.of(np.broadcast_to(whole.known, whole.shape))
        viewed = followed(given, {given.root: layout})
        return viewed.array() if viewed else None

    def _parameters(self, found: Dequantization) -> tuple[Array, Array] | None:
        """The zero points of int8 levels, and the scales."""
        zero, scale = self._array(found.zero), self._array(found.scale)
        if zero is None or scale is None or found.out.dtype != "float32":
            return None
        if scale.dtype not in (np.float32, np.float64):
            return None
        zero = zero.astype(np.float32) - offset_of(found.levels.dtype)
        scale = scale.astype(np.float32)
        is_valid = np.isin(zero, LEVELS).all() and (np.isfinite(scale) & (scale > 0)).all()
        return (zero, scale) if is_valid else None

    def _grid(self, found: Dequantization) -> Grid | None:
        both = self._parameters(found)
        return both and Grid(float(both[1].flat[0]), int(both[0].flat[0]))

    def _weights(self, found: Dequantization) -> Weights | None:
        levels = self._array(found.levels)
        if levels is None or not (parameters := self._parameters(found)):
            return None
        zero, scale = (np.broadcast_to(array, levels.shape) for array in parameters)
        return Weights(_signed(levels), zero, scale)

    def _convolution(self, step: Step) -> Form | None:
        out, image, weight, bias, *rest = (step.plan.operands[k] for k in step.op.body.arguments)
        levels = as_levels(self._tosa, self._operands.form(image))
        weights = self._operands.form(weight)
        added = np.zeros(out.shape[1]) if bias is ABSENT else self._array(bias)
        if not levels or not isinstance(weights, Weights) or added is None:
            return None
        geometry = Geometry(tuple(out.shape), *rest)
        return layers.convolution(levels, weights, added.astype(np.float64), geometry)


def _signed(levels: Array) -> Array:
    """int8 or uint8 levels, as the int8 that stand for them."""
    if levels.dtype == np.int8:
        return levels
    return np.asarray(levels.astype(np.int16) - 128, np.int8)
