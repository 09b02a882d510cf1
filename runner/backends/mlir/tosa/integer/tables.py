"""Evaluates an elementwise step at every level. The op's own lowering does that, on constants,
which the builder folds. So any map op takes part, and no code of a registry is run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from ...ir.value import Value
from ...ops.views import Views
from ...steps import StepLowering
from ..builder import Tosa
from .forms import Mapped, Sum, Weights
from .operands import Operands
from .quantizing import as_mapped


class _Samples(Views):
    """Gives a step other operands than its own, of any shape."""

    def __init__(self, tosa: Tosa, given: Mapping[Tensor, Value]) -> None:
        super().__init__(tosa, {})
        self._given = given
        self.result: Array | None = None

    def read_compact(self, tensor: Tensor) -> Value:
        return self._given[tensor] if tensor in self._given else super().read_compact(tensor)

    def write(self, tensor: Tensor, value: Value) -> None:
        self.result = self._builder.convert(value, tensor.dtype).known


def evaluated(tosa: Tosa, step: Step, arrays: Mapping[Tensor, Array]) -> Array | None:
    """The step's result, given an array for each operand that is no number."""
    samples = _Samples(tosa, {t: tosa.known(array, array.shape) for t, array in arrays.items()})
    step.op.module("mlir").lower(StepLowering(tosa, step.plan, samples, clamps_indices=False))
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    return None if samples.result is None else np.broadcast_to(samples.result, shape)


def tabulated(operands: Operands, step: Step, out: Tensor) -> Mapped | None:
    """If each operand is one number, or a function of the same levels."""
    assert step.op.body.formula
    arrays: dict[Tensor, Array] = {}
    functions: list[Mapped] = []
    for tensor in (step.plan.operands[each.tensor] for each in step.op.body.formula.operands):
        if tensor.root.number is not None:
            continue
        form = None if tensor.dtype in dtypes.COMPLEX else operands.form(tensor)
        is_constant = isinstance(form, Weights) or (isinstance(form, Sum) and not form.terms)
        if is_constant and tensor.root.numel == 1 and (value := operands.constant(tensor)):
            arrays[tensor] = value.known.reshape(())
        elif form and (mapped := as_mapped(operands.tosa, form)):
            arrays[tensor] = mapped.values
            functions.append(mapped)
        else:
            return None
    sources = {function.levels for function in functions}
    if [list(levels.shape) for levels in sources] != [out.shape]:
        return None
    values = evaluated(operands.tosa, step, arrays)
    return None if values is None else replace(functions[0], values=values)
