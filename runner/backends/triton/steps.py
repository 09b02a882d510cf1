"""Runs a call on tensors that are on the device already, with no graph: a composed op's steps are
launched one by one. This is what an export to PyTorch does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opforge.core.arrays import Array, empty_array
from opforge.core.binding import Arguments, Place, tensors_of, with_tensors
from opforge.core.composed import Called, ComposedOp
from opforge.core.errors import OpError
from opforge.core.layout import Layout
from opforge.core.op import OpDef
from opforge.core.plan import Plan, Replan
from opforge.core.refusals import ABSENT
from opforge.core.schema import Param
from opforge.core.tensor import Tensor

from ..execution import Deferred
from .call import Call
from .device import Device
from .launchers.copies import copy


class Eager:
    def __init__(self, device: Device, values: dict[Tensor, Layout]) -> None:
        """`values` has the arguments, and gains whatever is made."""
        self._device, self.values = device, values
        self._views = Call(device, Plan(), self._value)

    def planned(self, op: OpDef, described: Arguments) -> Plan:
        """Raises OpError. Only a rule that reads data waits for the device."""
        if op.schema.shapes_read_data:
            return op.run_rules(Plan(), self._with_data(op, described))
        plan = op.run_rules(Plan(has_data=False), described)
        if plan.left_out_rules:
            op.run_rules(Plan(), self._with_data(op, described))
        return plan

    def run(self, op: OpDef, described: Arguments, plan: Plan) -> None:
        if "triton" in op.sources():
            Call(self._device, plan, self._value, op.body.formula).run(op.module("triton").launch)
            return
        assert isinstance(op, ComposedOp)
        steps = plan.steps or op.steps(self._with_data(op, described), has_data=True)
        self.values |= zip(steps.results, map(self._value, plan.outputs), strict=True)
        for each in steps.taken:
            if isinstance(each, Called):
                try:
                    self._step(each)
                except OpError as error:
                    raise OpError(f"{op.schema.short_name}: {error}") from None
            else:
                source = self._apart(each.source, {each.target.root}, each.target.dtype)
                copy(self._device, self._views.view(source), self._views.view(each.target))

    def _step(self, called: Called) -> None:
        op, plan = called.op, called.plan
        described = op.described(called.arguments)
        if written := {t.root for p, _, t in tensors_of(op.schema, described) if p.mutable}:
            described = _changed(
                op, described, lambda p, t: t if p.mutable else self._apart(t, written)
            )
            plan = op.run_rules(Replan(plan.outputs), described)
        if plan.left_out_rules:
            op.run_rules(Plan(), self._with_data(op, described))
        self.run(op, described, plan)

    def _apart(self, tensor: Tensor, written: set[Tensor], *dtypes: str) -> Tensor:
        """A copy, if the step that reads it also writes it. A number takes the dtype."""
        if tensor.root not in written and not (dtypes and tensor.number is not None):
            return tensor
        layout = self._views.view(tensor, *dtypes)
        made = replace(Tensor.dense(tensor.shape, layout.dtype), name=tensor.name)
        self.values[made] = self._views.converted(layout, layout.dtype)
        return made

    def _value(self, tensor: Tensor) -> Layout:
        if tensor not in self.values:
            self.values[tensor] = self._device.empty(tensor.shape, tensor.dtype, tensor.strides)
        return self.values[tensor]

    def _with_data(self, op: OpDef, described: Arguments) -> Arguments:
        def shown(param: Param, tensor: Tensor) -> Tensor:
            if tensor.number is not None:
                return tensor
            layout = self._views.view(tensor)

            def read() -> Array:
                array = empty_array(Tensor.dense(tensor.shape, tensor.dtype))
                self._device.download(layout, array)
                return array

            twin = Tensor(tensor.shape, tensor.dtype, tensor.strides, tensor.name, Deferred(read))
            self.values[twin] = layout
            return twin

        return _changed(op, described, shown)


def _changed(
    op: OpDef, described: Arguments, change: Callable[[Param, Tensor], Tensor]
) -> Arguments:
    def changed(param: Param, place: Place, tensor: Any) -> Tensor:
        return tensor if tensor is ABSENT else change(param, tensor)

    return with_tensors(op.schema, described, changed)
