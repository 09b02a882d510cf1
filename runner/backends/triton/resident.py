"""Calls whose tensors stay on the device, so that they can be repeated without copies."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from opforge.core.arrays import Array, empty_array
from opforge.core.binding import Arguments, tensors_of
from opforge.core.graph import Graph
from opforge.core.layout import Layout
from opforge.core.op import OpDef
from opforge.core.plan import Plan
from opforge.core.tensor import Tensor

from ..execution import Agenda
from .call import Call
from .device import Device
from .execution import TritonExecution


class ResidentCall:
    def __init__(self, device: Device, op: OpDef, described: Arguments, plan: Plan) -> None:
        """`plan` was made from `described`, whose tensors have their data."""
        self._device, self._op, self._plan = device, op, plan
        self._written = [t for param, _, t in tensors_of(op.schema, described) if param.mutable]
        self._values: dict[Tensor, Layout] = {}

    def launch(self) -> None:
        call = Call(self._device, self._plan, self._value, self._op.body.formula)
        call.run(self._op.module("triton").launch)

    def results(self) -> list[Array]:
        """The new tensors. The arguments that are written get their new values too."""
        outputs = {tensor: empty_array(tensor) for tensor in self._plan.outputs}
        for tensor, array in (outputs | {each: each.data for each in self._written}).items():
            if tensor in self._values:
                self._device.download(self._values[tensor], array)
        return list(outputs.values())

    def _value(self, tensor: Tensor) -> Layout:
        if tensor not in self._values:
            self._values[tensor] = (
                self._device.empty(tensor.shape, tensor.dtype, tensor.strides)
                if tensor.data is None
                else self._device.upload(tensor.data)
            )
        return self._values[tensor]


class ResidentSteps:
    """Likewise for a composed op, whose steps are fused."""

    def __init__(
        self, device: Device, program: Graph, inputs: Sequence[Array], agenda: Agenda
    ) -> None:
        self._start = functools.partial(TritonExecution, device, program, inputs, {}, agenda)
        self._start().keep_inputs()

    def launch(self) -> None:
        self._last = self._start()
        self._last.launch_all(checks_data=False)

    def results(self) -> list[Array]:
        return self._last.delivered()
