"""One call of an op, as its launcher sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opforge.core import dtypes
from opforge.core.arrays import number_as
from opforge.core.expr import Formula
from opforge.core.layout import Layout
from opforge.core.plan import Plan
from opforge.core.tensor import Tensor

from .device import Device, reinterpreted
from .launchers import copies


class Call:
    def __init__(
        self,
        device: Device,
        plan: Plan,
        value: Callable[[Any], Layout],
        formula: Formula | None = None,
    ) -> None:
        """`value` places on the device each argument and result, or each layout of a schedule."""
        self.device, self.plan, self.formula = device, plan, formula
        self.operands = plan.operands
        self._value = value
        self._to_narrow: list[tuple[Layout, Layout]] = []

    @property
    def compute(self) -> str:
        assert self.plan.compute is not None
        return self.plan.compute

    def run(self, launch: Callable[[Call], None]) -> None:
        if self.plan.copies or self.operands:  # or else the rules left nothing to do
            launch(self)
        for wide, narrow in self._to_narrow:
            copies.copy(self.device, wide, narrow)

    def view(self, tensor: Tensor | Layout, *number_dtypes: str) -> Layout:
        """Any tensor of the plan. If it stands for a number, that is converted to each of
        `number_dtypes` in turn, or else to the tensor's own dtype."""
        if isinstance(tensor, Layout):
            return self._value(tensor)
        if tensor.is_positions:
            return copies.made_up(self.device, tensor)
        if tensor.number is not None:
            number = number_as(tensor.number, *number_dtypes or [tensor.dtype])
            return self.device.number(number).expanded(tensor.shape)
        if tensor.view is None:
            return self._value(tensor)
        base = self.view(tensor.view.base)
        if not tensor.numel:
            return self.device.empty(tensor.shape, tensor.dtype)
        if tensor.view.kind == "parts":
            return reinterpreted(base, tensor.dtype)
        return base.viewed_like(tensor) or self.reshaped(base, tensor.shape)

    def reshaped(self, layout: Layout, shape: Sequence[int]) -> Layout:
        """A copy, if no strides describe it."""
        return layout.reshaped(shape) or self.converted(layout, layout.dtype).as_row_major(shape)

    def converted(self, layout: Layout, dtype: str) -> Layout:
        """A row-major copy."""
        made = self.device.empty(layout.shape, dtype)
        copies.copy(self.device, layout, made)
        return made

    def zeros(self, shape: Sequence[int], dtype: str) -> Layout:
        return self.converted(self.device.number(number_as(0, dtype)).expanded(shape), dtype)

    def deliver(self, made: Layout, result: Layout) -> None:
        """`made` is what `reshaped` gave for the result, and has since been written."""
        if made.buffer is not result.buffer:
            copies.copy(self.device, made.as_row_major(result.shape), result)

    def operand(self, tensor: Tensor | Layout, through: str, dtype: str) -> Layout:
        """For a kernel that converts it to `dtype`, where it must first be rounded to `through`."""
        layout = self.view(tensor, through, dtype)
        is_number = isinstance(tensor, Tensor) and tensor.number is not None
        steps = [through] if through not in (dtype, layout.dtype) and not is_number else []
        if dtypes.is_float8(steps[0] if steps else layout.dtype):
            steps.append("float32")
        for step in steps:
            layout = self.converted(layout.distinct, step).expanded(layout.shape)
        return layout

    def result(self, tensor: Tensor | Layout) -> Layout:
        """Only the copy kernel knows float8."""
        layout = self.view(tensor)
        if not dtypes.is_float8(layout.dtype):
            return layout
        self._to_narrow.append((self.device.empty(layout.shape, "float32"), layout))
        return self._to_narrow[-1][0]
