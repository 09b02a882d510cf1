"""The form of what a map, matmul or reduce formula makes of its operands' forms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opforge.core import expr as f
from opforge.core.expr import Apply, Expr
from opforge.core.graph import Step
from opforge.core.tensor import Tensor
from opforge.runner.passes.call_formula import CallFormula

from ...ir.value import Shape
from . import layers
from .forms import MOST_OPS, Form, Limited, Sum, Weights, constant_of, size_of
from .operands import Operands, moved
from .quantizing import as_levels, as_sum

_NARROW = {f"{f.ROUND_TO}float16", f"{f.ROUND_TO}bfloat16"}


def computed(operands: Operands, step: Step, formula: CallFormula) -> Form | None:
    """If it is linear in levels and their products, and then perhaps limited."""
    out, body = formula.out, step.op.body.formula
    assert body
    if out.view or out.dtype != "float32" or step.plan.compute != "float32":
        return None
    if any(isinstance(node, Apply) and node.name in _NARROW for node in f.parts_in(body.steps)):
        return None
    found = _Reading(operands, step, body, formula).part(formula.result)
    if found is None or not size_of(found.form):
        return None
    tosa, shape = operands.tosa, tuple(out.shape)
    if found.shape == shape:
        return found.form
    is_rows = step.op.schema.family == "reduce" and np.prod(found.shape) == out.numel
    return moved(found.form, lambda x: tosa.reshape(x, shape), found.shape) if is_rows else None


@dataclass(frozen=True)
class _Part:
    form: Form
    shape: Shape

    @staticmethod
    def of(total: Sum | None) -> _Part | None:
        return _Part(total, total.shape) if total else None

    @property
    def number(self) -> float | None:
        form = self.form
        if isinstance(form, Weights) and form.levels.size == 1:
            form = constant_of(form)
        return form.number if isinstance(form, Sum) else None


class _Reading:
    def __init__(
        self, operands: Operands, step: Step, body: f.Formula, formula: CallFormula
    ) -> None:
        self._operands, self._tosa, self._formula = operands, operands.tosa, formula
        self._given, self._family = step.plan.operands, step.op.schema.family
        self._sums = {each.name: each.value for each in body.steps if each.reducer == "sum"}
        self._parts: dict[int, _Part | None] = {}

    def part(self, node: Expr) -> _Part | None:
        node = self._formula.plain(node)
        if id(node) not in self._parts:
            part = self._part(node)
            self._parts[id(node)] = part if part and size_of(part.form) <= MOST_OPS else None
        return self._parts[id(node)]

    def _part(self, node: Expr) -> _Part | None:
        match node:
            case f.Load("product") if self._family == "matmul":
                return _Part.of(self._product())
            case f.Local(name) if name in self._sums:
                summed = self._formula.given(self._sums[name])
                levels = self._levels(summed) if isinstance(summed, Tensor) else None
                return _Part.of(levels and layers.reduced(levels, self._given[":over"]))
            case Apply(name, args) if not node.is_integer:
                parts = list(filter(None, map(self.part, args)))
                return self._applied(name, parts) if len(parts) == len(args) else None
        given = self._formula.given(node)
        if not isinstance(given, Tensor):
            return None if given is None else _Part.of(Sum.known(np.float32(given).item()))
        form = self._operands.form(given) if given.dtype == "float32" else None
        return _Part(form, tuple(given.shape)) if form else None

    def _applied(self, name: str, parts: list[_Part]) -> _Part | None:
        tosa, first, last = self._tosa, parts[0], parts[-1]
        if name in ("mul", "min", "max") and first.number is not None:
            first, last = last, first
        number = last.number if len(parts) == 2 else None
        if name in ("min", "max") and number is not None:
            return _Part(Limited(first.form, name, number), first.shape)
        if name == "mul" and number is None:
            a, b = as_levels(tosa, first.form), as_levels(tosa, last.form)
            return _Part.of(a and b and layers.product(a, b))
        if name == "mul" and number == 1:
            return first
        factors = {"neg": -1, "mul": number, "div": 1 / number if number else None}
        factor = factors.get(name)
        if factor is None and name not in ("add", "sub"):
            return None
        if not (total := as_sum(tosa, first.form)):
            return None
        if factor is not None:
            return _Part.of(total.times(factor))
        other = as_sum(tosa, last.form)
        return _Part.of(other and total.plus(other.times(-1 if name == "sub" else 1)))

    def _levels(self, tensor: Tensor) -> layers.Levels | None:
        return as_levels(self._tosa, self._operands.form(tensor))

    def _product(self) -> Sum | None:
        if not (left := self._levels(self._given[":left"])):
            return None
        right = self._operands.form(self._given[":right"])
        if isinstance(right, Weights):
            arrays = [right.levels, right.zero, right.scale]
            if right.levels.ndim == 3 and all(len(x) == 1 or not x.strides[0] for x in arrays):
                arrays = [x[0] for x in arrays]  # one matrix serves the whole batch
            if arrays[0].ndim == 2:
                return layers.linear(left, Weights(*arrays))
        levels = as_levels(self._tosa, right)
        return levels and layers.matmul(left, levels)
