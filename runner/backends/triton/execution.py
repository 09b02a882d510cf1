"""Runs a program: its fused kernels, and each other step by its op's own."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from opforge.core import dtypes
from opforge.core.arrays import Array, empty_array
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout
from opforge.core.schedule import Attention, Fused, Node, Schedule
from opforge.core.tensor import Tensor

from ..attention import operands_of
from ..execution import Agenda, Execution, Work, agenda_of, fused_call, plan_of
from ..fused_sources import FusedSources
from .call import Call
from .device import Device
from .launchers.copies import copy


class TritonExecution(Execution[Layout]):
    def __init__(
        self,
        device: Device,
        program: Graph,
        inputs: Sequence[Array],
        constants: dict[object, Layout],
        agenda: Agenda,
    ) -> None:
        """`constants` has those that earlier runs left on the device, and gains the rest."""
        super().__init__(program, inputs, agenda)
        self.device, self._constants = device, constants
        self._written = program.written()

    def keep_inputs(self) -> None:
        """Later runs find them on the device, as they do the constants."""
        self._constants |= {tensor: self.value(tensor) for tensor in self._program.inputs}

    def laid_out(self, layout: Layout) -> Layout:
        buffer = layout.buffer
        if buffer.value is not None:
            whole = self.value(buffer.value)
        else:  # a pass made it
            assert buffer.constant is not None
            whole = self._constants.get(buffer) or self.device.upload(buffer.constant)
            self._constants[buffer] = whole
        return replace(layout, buffer=whole.buffer, offset=whole.offset + layout.offset)

    def read_back(self, tensor: Tensor) -> Array:
        if tensor not in self._on_host:
            self.value(tensor)  # so that rules and kernels agree even on undefined contents
        return super().read_back(tensor)

    def _launch(self, step: Step) -> None:
        if step.plan.copies or step.plan.operands:
            step = self._reading_copies(step, functools.partial(copy, self.device))
            call = Call(self.device, step.plan, self.value, step.op.body.formula)
            call.run(step.op.module("triton").launch)
            for tensor in step.writes():
                if tensor in self._on_device:
                    self._on_host.pop(tensor, None)

    def _stored(self, tensor: Tensor) -> Layout:
        if layout := self._agenda.views.get(tensor):
            return self.laid_out(layout)
        if tensor in self._constants:
            return self._constants[tensor]
        if (array := self._on_host.get(tensor)) is None:
            return self.device.empty(tensor.shape, tensor.dtype, tensor.strides)
        # A schedule counts on the declared layout, and a refusal must leave the inputs unchanged.
        declared = empty_array(tensor)
        if array.strides != declared.strides or tensor in self._written or not array.flags.aligned:
            declared[...] = array
            array = declared
        uploaded = self.device.upload(array)
        if tensor in self._program.constants:
            self._constants[tensor] = uploaded
        return uploaded

    def _download(self, value: Layout, into: Array) -> None:
        self.device.download(value, into)

    def _submit(self) -> None:
        """Each download has waited for its value."""


def fused_agenda(schedule: Schedule, program: Graph) -> Agenda:
    sources = FusedSources()

    def kernel_of(node: Node) -> Work | None:
        if isinstance(node, Fused):
            formula, (template, plan) = node.formula, fused_call(node)
        elif isinstance(node, Attention):
            formula, template = node.scores, "attention"
            plan = plan_of(formula, dtypes.compute_dtype(node.rounded_to), operands_of(node))
        else:
            return None
        launch = _loaded(sources.path(f"triton/{template}.py.j2", formula, plan.operands[":dtype"]))
        return lambda run: Call(run.device, plan, run.laid_out, formula).run(launch)

    return agenda_of(schedule, program, kernel_of)


@functools.lru_cache(maxsize=1024)
def _loaded(path: Path) -> Callable[[Call], None]:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    launch: Callable[[Call], None] = module.launch
    return launch
