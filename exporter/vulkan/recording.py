"""Runs a program's launchers against a device that only writes down what it is asked to do."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, cast

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor
from opforge.runner.backends import get_backend
from opforge.runner.backends.execution import step_by_step, with_data
from opforge.runner.backends.vulkan.buffers.execution import BufferExecution
from opforge.runner.backends.vulkan.buffers.fusion import Launch, attention_agenda
from opforge.runner.backends.vulkan.buffers.interface import interface_of
from opforge.runner.backends.vulkan.buffers.kernels import Kernels
from opforge.runner.backends.vulkan.buffers.levels import Records
from opforge.runner.backends.vulkan.host import Batch, Buffer, BufferRange, Device, Features, Limits
from opforge.runner.backends.vulkan.host.memory import Block, padded
from opforge.runner.backends.vulkan.host.shaders import Defines
from opforge.runner.passes.attention import may_attend

# What Vulkan 1.1 promises of every device, and the cap that lavapipe puts on loops.
GUARANTEED = Limits(
    workgroup_count=(65_535, 65_535, 65_535),
    workgroup_size=(128, 128, 64),
    workgroup_invocations=128,
    shared_memory=16_384,
    push_constants=128,
    binding_range=1 << 27,
    binding_alignment=256,
    uniform_range=16_384,
    uniform_alignment=256,
    storage_buffers=4,
    uniform_buffers=12,
    storage_images=4,
    sampled_images=16,
    image_extent=256,
    allocation_size=1 << 30,
    allocation_count=4096,
    subgroup_size=1,
    loop_iterations=65_535,
)
_TUNED = ("int16", "storage8", "storage16", "float32_specials", "float32_to_even")
_TUNED_FOR_DOUBLES = ("int64", "float64", "float64_specials", "float64_to_even")
_PLANNED_FROM_VALUES = {"remap"}  # launchers that make tables and dispatches from every index


class Variant(NamedTuple):
    """What one SPIR-V module is compiled from."""

    source: Path
    defines: tuple[tuple[str, str | int], ...]


class Specialised(NamedTuple):
    variant: Variant
    constants: tuple[int, ...]


@dataclass(frozen=True)
class Dispatch:
    step: Step
    pipeline: Specialised
    bindings: Sequence[BufferRange | bytes]  # the parameters come first
    groups: tuple[int, int, int]


@dataclass(frozen=True)
class Fill:
    step: Step
    buffer: Buffer


@dataclass
class Recording:
    program: Graph
    commands: list[Dispatch | Fill] = field(default_factory=list)
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)  # of the program's values
    records: dict[Records, Buffer] = field(default_factory=dict)  # of its quantized weights
    contents: dict[Buffer, Array] = field(default_factory=dict)  # that the host must upload
    unchecked: list[int] = field(default_factory=list)  # steps whose rules read a run's data
    # The inputs whose values the commands were made for, and what of them matters.
    shaped_by: dict[Tensor, tuple[Literal["nonzeros", "sum", "shapes"], int]] = field(
        default_factory=dict
    )


def record(program: Graph, inputs: Sequence[Array], tuned: bool) -> Recording:
    """`inputs` matter only where data decides a shape. `tuned` uses optional features."""
    for step in program.steps:
        with step.blamed():
            refuse_unrecordable(step.op)
    agenda = attention_agenda(program) if may_attend(program) else []
    if any(fused for _, fused in agenda):
        with contextlib.suppress(Unsupported):  # it may be past a limit that its steps are within
            return _Recorder(program, inputs, tuned).record(agenda)
    return _Recorder(program, inputs, tuned).record([(step, None) for step in program.steps])


def refuse_unrecordable(op: OpDef) -> None:
    reason = get_backend("vulkan").lacks(op)
    if not reason and op.schema.shapes_read_data and get_backend("vulkan").runs_as_steps(op):
        reason = "the shapes of its steps follow from the values of each call"
    if not reason and interface_of(op).launcher in _PLANNED_FROM_VALUES:
        reason = "its dispatches and tables are made anew from the values of each call"
    if reason:
        raise Unsupported(f"{op.schema.short_name} cannot be exported to Vulkan: {reason}")


class _Notebook:
    """Stands in for both the device and its batch."""

    is_software = False
    limits = GUARANTEED
    step: Step

    def __init__(self, recording: Recording, tuned: bool) -> None:
        self._recording = recording
        names = Features.__dataclass_fields__
        takes_doubles = any(tensor.dtype == "float64" for tensor in recording.program.inputs)
        used = _TUNED + _TUNED_FOR_DOUBLES * takes_doubles
        self.features = Features(**{name: tuned and name in used for name in names})

    def buffer(self, size: int, is_lasting: bool = False) -> Buffer:
        if padded(size) > (most := GUARANTEED.allocation_size):
            raise Unsupported(
                f"a buffer of {size} bytes is needed, but Vulkan guarantees only {most} "
                "(maxMemoryAllocationSize)"
            )
        return Buffer(Block(None), deque(), size)

    def pipeline(self, source: Path, defines: Defines, constants: Sequence[int]) -> Specialised:
        return Specialised(
            Variant(source, tuple(sorted(defines.items()))), tuple(map(int, constants))
        )

    def upload(self, target: Buffer, array: Array) -> None:
        self._recording.contents[target] = array

    def fill(self, target: Buffer) -> None:
        self._recording.commands.append(Fill(self.step, target))

    def dispatch(
        self,
        pipeline: Specialised,
        bindings: Sequence[BufferRange | bytes],
        groups: tuple[int, int, int],
    ) -> None:
        if 0 not in groups:
            self._recording.commands.append(Dispatch(self.step, pipeline, bindings, groups))


class _NotConstant(Exception):
    pass


class _Recorder(BufferExecution):
    has_data = False

    def __init__(self, program: Graph, inputs: Sequence[Array], tuned: bool) -> None:
        self._recording = Recording(program)
        self._notebook = _Notebook(self._recording, tuned)
        device, batch = cast(Device, self._notebook), cast(Batch, self._notebook)
        super().__init__(Kernels(device, batch, 16), program, inputs, {}, step_by_step(program))

    def record(self, agenda: Sequence[tuple[Step, Launch | None]]) -> Recording:
        program = self._program
        positions = {id(step): position for position, step in enumerate(program.steps)}
        for tensor in program.inputs:
            self._on_device[tensor] = self.kernels.empty(tensor.shape, tensor.dtype, tensor.strides)
        for step, fused in agenda:
            self._notebook.step = step
            if fused:
                fused(self)
                continue
            with step.blamed():
                if step.op.schema.shapes_read_data:  # to learn which values the shapes follow
                    step.op.plan(with_data(step, self.read_back), has_data=False)
                if step.op.body.rules_read_data and self._rules_need_a_run(step):
                    self._recording.unchecked.append(positions[id(step)])
                self._launch(step)
        for tensor in (*self._on_device, *program.outputs):
            buffer = self.value(tensor).buffer
            assert buffer is not None
            self._recording.buffers[tensor] = buffer
        for key, stored in self.kernels.constants.items():
            if isinstance(key, Records) and stored.buffer:
                self._recording.records[key] = stored.buffer
        return self._recording

    def _rules_need_a_run(self, step: Step) -> bool:
        """Rules that read only constants are checked here."""

        def constant(tensor: Tensor) -> Array:
            if tensor not in self._program.constants:
                raise _NotConstant
            return self._program.constants[tensor]

        try:
            step.op.plan(with_data(step, constant))
        except _NotConstant:
            return True
        return False

    def read_back(self, tensor: Tensor) -> Array:
        step = self._notebook.step
        if tensor not in self._program.constants:
            if tensor not in self._on_host:
                raise Unsupported(
                    f"{step.op.schema.short_name} cannot be exported to Vulkan in a program: its "
                    f"dispatches depend on the values of {tensor.name or tensor}"
                )
            array, launcher = self._on_host[tensor], interface_of(step.op).launcher
            shaped_by = self._recording.shaped_by
            if launcher == "repeat_interleave":
                shaped_by[tensor] = "sum", int(array.sum())
            elif step.op.body.routine:
                shaped_by[tensor] = "nonzeros", int(np.count_nonzero(array))
            else:  # by rules that may be anything
                shaped_by[tensor] = "shapes", self._program.steps.index(step)
        return self._on_host[tensor]
