"""Runs a program's steps in one batch. Its values stay on the device from step to step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array, empty_array
from opforge.core.binding import Arguments, tensors_of
from opforge.core.graph import Graph, Step
from opforge.core.tensor import Tensor

from .call import Call
from .kernels import Kernels
from .launchers import launcher
from .tensors import DeviceTensor

if TYPE_CHECKING:
    from opforge.core.layout import Layout

# A step, by its position because its seed may change; or what launches a fused shader.
Work = int | Callable[[Kernels, Callable[[Tensor], DeviceTensor]], None]


class Agenda(NamedTuple):
    work: Sequence[Work]
    finished: list[list[Tensor]]  # after each piece of work; their buffers return to the pool
    views: dict[Tensor, Layout]  # the values that no work makes


def step_by_step(program: Graph) -> Agenda:
    return Agenda(range(len(program.steps)), program.last_uses(), {})


def on_device(layout: Layout, value: Callable[[Tensor], DeviceTensor]) -> DeviceTensor:
    buffer = value(layout.owner).buffer
    return DeviceTensor(buffer, layout.dtype, layout.shape, layout.strides, layout.offset)


class Execution:
    def __init__(
        self,
        kernels: Kernels,
        program: Graph,
        inputs: Sequence[Array],
        resident: dict[Hashable, DeviceTensor],
        agenda: Agenda | None = None,
    ) -> None:
        """`resident` has the constants that earlier runs left on the device, and gains the rest."""
        self._kernels = kernels
        self._program = program
        self._agenda = agenda or step_by_step(program)
        self._inputs = dict(zip(program.inputs, inputs, strict=True))
        # A value is in either place or in both. An input is uploaded when a shader first needs it.
        self._on_host = {**program.constants, **self._inputs}
        self._on_device: dict[Tensor, DeviceTensor] = {}
        self._resident = resident
        kernels.constants |= resident
        self._patches: list[tuple[Tensor, Array, Array]] = []

    def run(self, checks_data: bool = True) -> list[Array]:
        """Writes the caller's inputs only after the last step has succeeded."""
        program = self._program
        for work, finished in zip(self._agenda.work, self._agenda.finished, strict=True):
            if isinstance(work, int):
                step = program.steps[work]
                with step.blamed():
                    if checks_data and step.op.body.rules_read_data:
                        step.op.plan(self._with_data(step, self.read_back))
                    self._launch(step)
            else:
                work(self._kernels, self._value)
            for tensor in finished:
                self._on_host.pop(tensor, None)
                self._on_device.pop(tensor, None)
        outputs = [self._fetch(tensor) for tensor in program.outputs]
        written = {t: self._fetch(t) for t in program.written_inputs() if t in self._on_device}
        self._kernels.batch.submit()
        self._resident |= self._kernels.constants  # not earlier: a failure discards uploads
        for tensor, array in written.items():
            self._inputs[tensor][...] = array
        for tensor, places, array in self._patches:
            self._inputs[tensor][places] = array
        return outputs

    def is_only_on_host(self, tensor: Tensor) -> bool:
        return tensor in self._inputs and tensor not in self._on_device

    def may_patch(self, tensor: Tensor) -> bool:
        """Whether only the caller will see what the current step writes to it."""
        users = sum(tensor in step.reads() for step in self._program.steps)
        return self.is_only_on_host(tensor) and users == 1 and tensor not in self._program.outputs

    def patch(self, tensor: Tensor, places: Array, elements: DeviceTensor) -> None:
        """Sets those places of an input that was never uploaded, once the program has succeeded."""
        array = np.empty(elements.shape, NUMPY_DTYPES[elements.dtype])
        self._kernels.download(elements, array)
        self._patches.append((tensor, places, array))

    def _launch(self, step: Step) -> None:
        plan, writes = step.plan, step.writes()
        if not (plan.copies or plan.operands):  # there is nothing to do, or the rules said so
            return
        if writes and self._reads_what_it_writes(step):
            step = self._with_copied_inputs(step)
        call = Call(self._kernels, step.op, step.plan, self._value, self)
        launcher(call.interface.launcher)(call)
        for tensor in writes:
            if tensor in self._on_device:
                self._on_host.pop(tensor, None)

    def _value(self, tensor: Tensor) -> DeviceTensor:
        if tensor not in self._on_device:
            kernels, array = self._kernels, self._on_host.get(tensor)
            if layout := self._agenda.views.get(tensor):
                value = self._as_declared(on_device(layout, self._value), tensor)
            elif array is None:
                value = kernels.empty(tensor.shape, tensor.dtype, tensor.strides)
            elif tensor in self._program.constants:
                value = kernels.constant(array, tensor.strides, key=tensor)
            else:
                value = kernels.upload(array, tensor.strides)
            self._on_device[tensor] = value
        return self._on_device[tensor]

    def _as_declared(self, view: DeviceTensor, tensor: Tensor) -> DeviceTensor:
        """A view in the layout that its op would have given it, which launchers count on."""
        declared = DeviceTensor(view.buffer, view.dtype, tensor.shape, tensor.strides)
        if not view.offset and declared.strides_in(tensor.rank) == list(view.strides):
            return declared
        copy = self._kernels.empty(tensor.shape, tensor.dtype, tensor.strides)
        self._kernels.copy(view, copy)
        return copy

    def _fetch(self, tensor: Tensor) -> Array:
        """A new array in the tensor's layout, which is complete after the next submission."""
        array = empty_array(tensor)
        if tensor in self._on_host:
            array[...] = self._on_host[tensor]
        elif tensor in self._on_device or tensor in self._agenda.views:
            self._kernels.download(self._value(tensor), array)
        return array

    def read_back(self, tensor: Tensor) -> Array:
        if tensor not in self._on_host:
            self._value(tensor)  # so that rules and shaders agree even on undefined contents
            self._on_host[tensor] = self._fetch(tensor)
            self._kernels.batch.submit()
        return self._on_host[tensor]

    @staticmethod
    def _with_data(step: Step, read: Callable[[Tensor], Array]) -> Arguments:
        def with_data(tensor: Tensor) -> Tensor:
            data = _Deferred(lambda: read(tensor))
            return Tensor(tensor.shape, tensor.dtype, tensor.strides, tensor.name, data)

        return step.arguments_from({tensor: with_data(tensor) for tensor in step.reads()})

    @staticmethod
    def _reads_what_it_writes(step: Step) -> bool:
        written = set(step.writes())
        tensors = tensors_of(step.op.schema, step.arguments)
        return any(tensor in written for param, _, tensor in tensors if not param.mutable)

    def _with_copied_inputs(self, step: Step) -> Step:
        """The same step, reading a copy of each value that it also writes."""
        copies = {t: Tensor(t.shape, t.dtype, t.strides, t.name) for t in step.writes()}
        for original, copy in copies.items():
            self._kernels.copy(self._value(original), self._value(copy))
        arguments = step.arguments_from(copies)
        arguments |= {p.name: step.arguments[p.name] for p in step.op.schema.params if p.mutable}
        copied = Step.of(step.op, arguments, step.location, step.module)
        for new, old in zip(copied.plan.outputs, step.plan.outputs, strict=True):
            self._on_device[new] = self._value(old)
        return copied


class _Deferred:
    """An array that is read back only if a rule looks at its elements; making a view is no look."""

    def __init__(self, make: Callable[[], Array]) -> None:
        self._make = make

    @cached_property
    def _array(self) -> Array:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name in ("reshape", "swapaxes", "transpose"):
            return lambda *args: _Deferred(lambda: getattr(self._array, name)(*args))
        return getattr(self._array, name)

    def __getitem__(self, key: Any) -> _Deferred:
        return _Deferred(lambda: self._array[key])

    def __ne__(self, other: object) -> Any:
        return self._array != other
