"""Runs a program on storage buffers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout, followed
from opforge.core.tensor import Tensor
from opforge.runner.backends.execution import Agenda, Execution

from .call import Call, shader_file
from .interface import interface_of
from .kernels import Kernels
from .launchers import launch
from .tensors import DeviceTensor
from .weights import packed_in


class BufferExecution(Execution[DeviceTensor]):
    has_data = True  # false while commands are only recorded

    def __init__(
        self,
        kernels: Kernels,
        program: Graph,
        inputs: Sequence[Array],
        resident: dict[Hashable, DeviceTensor],
        agenda: Agenda,
    ) -> None:
        """`resident` has the constants that earlier runs left on the device, and gains the rest."""
        super().__init__(program, inputs, agenda)
        self.kernels = kernels
        self._resident = resident
        self._packed = packed_in(program)
        kernels.constants |= resident
        self._patches: list[tuple[Tensor, Array, Array]] = []

    def run(self, checks_data: bool) -> list[Array]:
        outputs = super().run(checks_data)
        for tensor, places, array in self._patches:
            self._inputs[tensor][places] = array
        return outputs

    def read_back(self, tensor: Tensor) -> Array:
        if tensor not in self._on_host:
            self.value(tensor)  # so that rules and shaders agree even on undefined contents
        return super().read_back(tensor)

    def laid_out(self, layout: Layout) -> DeviceTensor:
        if layout.buffer.value is not None:
            buffer = self.value(layout.owner).buffer
        else:  # a pass made it
            array = layout.buffer.constant
            assert array is not None
            buffer = self.kernels.constant(array, Layout.of(array).strides, layout.buffer).buffer
        return DeviceTensor(buffer, layout.dtype, layout.shape, layout.strides, layout.offset)

    def packed_view(self, tensor: Tensor) -> DeviceTensor | None:
        """Of a weight that is stored as levels, or of a view that rules made of one."""
        if (packed := self._packed.get(tensor.root)) is None:
            return None
        layout, records = followed(tensor, {tensor.root: packed.layout}), packed.records
        assert layout is not None
        buffer = self.kernels.constant(records.data, key=records).buffer
        placed = layout.shape, layout.strides, layout.offset
        return DeviceTensor(buffer, tensor.dtype, *placed, levels=records.format)

    def is_only_on_host(self, tensor: Tensor) -> bool:
        return tensor in self._inputs and tensor not in self._on_device

    def may_patch(self, tensor: Tensor) -> bool:
        """Whether only the caller will see what the current step writes to it."""
        users = sum(tensor in step.reads() for step in self._program.steps)
        return self.is_only_on_host(tensor) and users == 1 and tensor not in self._program.outputs

    def patch(self, tensor: Tensor, places: Array, elements: DeviceTensor) -> None:
        """Sets those places of an input that was never uploaded, once the program has succeeded."""
        array = np.empty(elements.shape, NUMPY_DTYPES[elements.dtype])
        self.kernels.download(elements, array)
        self._patches.append((tensor, places, array))

    def _launch(self, step: Step) -> None:
        plan, writes = step.plan, step.writes()
        if not (plan.copies or plan.operands):  # there is nothing to do, or the rules said so
            return
        step = self._reading_copies(step, self.kernels.copy)
        launch(Call(self, interface_of(step.op), step.plan, partial(shader_file, step.op)))
        for tensor in writes:
            if tensor in self._on_device:
                self._on_host.pop(tensor, None)

    def _stored(self, tensor: Tensor) -> DeviceTensor:
        if packed := self.packed_view(tensor):
            return packed
        if layout := self._agenda.views.get(tensor):
            return self._as_declared(self.laid_out(layout), tensor)
        if (array := self._on_host.get(tensor)) is None:
            return self.kernels.empty(tensor.shape, tensor.dtype, tensor.strides)
        if tensor in self._program.constants:
            return self.kernels.constant(array, tensor.strides, key=tensor)
        return self.kernels.upload(array, tensor.strides)

    def _as_declared(self, view: DeviceTensor, tensor: Tensor) -> DeviceTensor:
        """A view in the layout that its op would have given it, which launchers count on."""
        declared = DeviceTensor(view.buffer, view.dtype, tensor.shape, tensor.strides)
        if not view.offset and declared.strides_in(tensor.rank) == list(view.strides):
            return declared
        return self.kernels.copied(view, strides=tensor.strides)

    def _download(self, value: DeviceTensor, into: Array) -> None:
        self.kernels.download(self.kernels.copied(value) if value.levels else value, into)

    def _submit(self) -> None:
        self.kernels.batch.submit()
        self._resident |= self.kernels.constants  # not earlier: a failure discards uploads
