"""Runs a program's steps on a GPU. Its values stay on the device from step to step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from numpy.lib.mixins import NDArrayOperatorsMixin

from opforge.core.arrays import Array, empty_array
from opforge.core.binding import Arguments, tensors_of
from opforge.core.graph import Graph, Step, last_uses
from opforge.core.plan import Plan
from opforge.core.tensor import Tensor

if TYPE_CHECKING:
    from opforge.core.expr import Formula
    from opforge.core.layout import Layout
    from opforge.core.schedule import Fused, Node, Schedule

Stored = TypeVar("Stored")
# A step, by its position because its seed may change; or a fused kernel, given the execution.
Work = int | Callable[[Any], None]


class Agenda(NamedTuple):
    work: Sequence[Work]
    finished: list[list[Tensor]]  # after each piece of work; their memory returns to the pool
    views: dict[Tensor, Layout]  # the values that no work makes


def step_by_step(program: Graph) -> Agenda:
    return Agenda(range(len(program.steps)), program.last_uses(), {})


def values_of(node: Node) -> list[Tensor]:
    """Those that it reads or writes. A constant that a pass made is none."""
    layouts = (*node.reads(), *node.writes())
    return [layout.owner for layout in layouts if layout.buffer.value is not None]


def agenda_of(schedule: Schedule, program: Graph, fused: Callable[[Node], Work | None]) -> Agenda:
    """`fused` gives a node's kernel, or None if the node is a call of its one step."""
    positions = {id(step): position for position, step in enumerate(program.steps)}
    work: list[Work] = []
    uses = []
    for node in schedule.nodes:
        uses.append(values_of(node))
        if kernel := fused(node):
            work.append(kernel)
        else:
            work.append(positions[id(node.steps[0])])
            uses[-1] += node.steps[0].reads()  # a view among them may have been made dense
    kept = {*program.inputs, *program.constants, *program.outputs}
    kept |= {layout.owner for layout in schedule.outputs}
    views = {t: schedule.layouts[t] for step in schedule.views for t in step.plan.outputs}
    return Agenda(work, last_uses(uses, kept), views)


def fused_call(node: Fused) -> tuple[str, Plan]:
    """Its family, and a plan like those of that family's ops."""
    plan = plan_of(node.formula, node.compute or "float32", {":over": node.over})
    return "reduce" if node.over else "map", plan


def plan_of(formula: Formula, compute: str, others: dict[str, Any]) -> Plan:
    """For a formula that a pass made, with layouts for tensors."""
    operands = {":dtype": compute, **others, **dict(formula.uniforms)}
    operands |= {operand.name: operand.tensor for operand in formula.operands}
    operands |= {output.step.name: output.tensor for output in formula.outputs}
    return Plan(compute=compute, operands=operands)


class Execution(Generic[Stored]):
    """A subclass says how a value is stored on the device, and launches the steps."""

    def __init__(self, program: Graph, inputs: Sequence[Array], agenda: Agenda) -> None:
        self._program = program
        self._agenda = agenda
        self._inputs = dict(zip(program.inputs, inputs, strict=True))
        # A value is in either place or in both. An input is uploaded when a kernel first needs it.
        self._on_host = {**program.constants, **self._inputs}
        self._on_device: dict[Tensor, Stored] = {}

    def run(self, checks_data: bool) -> list[Array]:
        """Writes the caller's inputs only after the last step has succeeded."""
        self.launch_all(checks_data)
        return self.delivered()

    def launch_all(self, checks_data: bool) -> None:
        program = self._program
        for work, finished in zip(self._agenda.work, self._agenda.finished, strict=True):
            if isinstance(work, int):
                step = program.steps[work]
                with step.blamed():
                    if checks_data and step.op.body.rules_read_data:
                        step.op.plan(with_data(step, self.read_back))
                    self._launch(step)
            else:
                work(self)
            for tensor in finished:
                self._on_host.pop(tensor, None)
                self._on_device.pop(tensor, None)

    def delivered(self) -> list[Array]:
        program = self._program
        outputs = [self._fetch(tensor) for tensor in program.outputs]
        written = {t: self._fetch(t) for t in program.written_inputs() if t in self._on_device}
        self._submit()
        for tensor, array in written.items():
            self._inputs[tensor][...] = array
        return outputs

    def value(self, tensor: Tensor) -> Stored:
        if tensor not in self._on_device:
            self._on_device[tensor] = self._stored(tensor)
        return self._on_device[tensor]

    def read_back(self, tensor: Tensor) -> Array:
        if tensor not in self._on_host:
            self._on_host[tensor] = self._fetch(tensor)
            self._submit()
        return self._on_host[tensor]

    def _fetch(self, tensor: Tensor) -> Array:
        """A new array in the tensor's layout, which is complete after the next submission."""
        array = empty_array(tensor)
        if tensor in self._on_host:
            array[...] = self._on_host[tensor]
        elif tensor in self._on_device or tensor in self._agenda.views:
            self._download(self.value(tensor), array)
        return array

    def _reading_copies(self, step: Step, copy: Callable[[Stored, Stored], object]) -> Step:
        """The same step, reading a copy of each value that it also writes."""
        written, tensors = step.writes(), tensors_of(step.op.schema, step.arguments)
        if not (written and any(t in written for param, _, t in tensors if not param.mutable)):
            return step
        copies = {t: Tensor(t.shape, t.dtype, t.strides, t.name) for t in written}
        for original, new in copies.items():
            copy(self.value(original), self.value(new))
        arguments = step.arguments_from(copies)
        arguments |= {p.name: step.arguments[p.name] for p in step.op.schema.params if p.mutable}
        copied = Step.of(step.op, arguments, step.location, step.module)
        for new, old in zip(copied.plan.outputs, step.plan.outputs, strict=True):
            self._on_device[new] = self.value(old)
        return copied

    def _launch(self, step: Step) -> None:
        raise NotImplementedError

    def _stored(self, tensor: Tensor) -> Stored:
        """New memory for a value, with its contents if it has any yet."""
        raise NotImplementedError

    def _download(self, value: Stored, into: Array) -> None:
        raise NotImplementedError

    def _submit(self) -> None:
        raise NotImplementedError


def with_data(step: Step, read: Callable[[Tensor], Array]) -> Arguments:
    def deferred(tensor: Tensor) -> Tensor:
        data = Deferred(lambda: read(tensor))
        return Tensor(tensor.shape, tensor.dtype, tensor.strides, tensor.name, data)

    return step.arguments_from({tensor: deferred(tensor) for tensor in step.reads()})


class Deferred(NDArrayOperatorsMixin):
    """An array that is read back only if a rule looks at its elements; making a view is no look."""

    def __init__(self, make: Callable[[], Array]) -> None:
        self._make = make

    @cached_property
    def _array(self) -> Array:
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name in ("reshape", "swapaxes", "transpose"):
            return lambda *args: Deferred(lambda: getattr(self._array, name)(*args))
        return getattr(self._array, name)

    def __getitem__(self, key: Any) -> Deferred:
        return Deferred(lambda: self._array[key])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (each._array if isinstance(each, Deferred) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)
