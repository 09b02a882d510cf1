"""The `vulkan` backend: the generated compute shaders, on storage buffers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from opforge.core.arrays import Array, Result, total_bytes
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, program_of_call
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.system.memory import check_fits
from opforge.runner.passes.constants import Evaluator, fold_constants

from ..base import Backend, Redrawable, as_result, check_inputs, redrawable
from ..execution import Agenda, Execution, step_by_step
from .buffers.call import shader_file
from .buffers.execution import BufferExecution
from .buffers.indexing import preferred_index_bits
from .buffers.interface import interface_of
from .buffers.kernels import Kernels
from .buffers.launchers import has_launcher
from .buffers.weights import fold_and_pack
from .host import Device, open_device
from .host.shaders import find_compiler


@functools.cache
def _require_compiler(search_path: str | None) -> None:
    find_compiler()


class Resident:
    """What the runs of one program keep for a device: its constants there, in the backend's own
    form, and its fused shaders. Both are made again once the device has been lost or changed."""

    def __init__(self, fuses: bool = False) -> None:
        self.fuses = fuses
        self._made_for: object = None
        self._values: dict[Any, Any] = {}
        self._agenda: Agenda | None = None

    def on(self, device: Device) -> dict[Any, Any]:
        if self._made_for != (device, device.limits):
            self._made_for, self._values, self._agenda = (device, device.limits), {}, None
        return self._values

    def agenda(self, program: Graph, device: Device) -> Agenda:
        if not self.fuses:
            return step_by_step(program)
        if self._agenda is None:
            from .buffers.fusion import fused_agenda

            self._agenda = fused_agenda(program, device.limits.storage_buffers)
        return self._agenda


class VulkanBackend(Backend):
    fuses = packs_weights = True
    execution: Callable[..., Execution[Any]] = BufferExecution

    def lacks_kernel(self, op: OpDef) -> str | None:
        if op.schema.template:
            return f"its routine is written in C alone, in {op.schema.template}"
        if shader_file(op) is None:
            family = op.schema.family
            what = "its own routine" if family == "own" else f"the {family} family"
            return f"{what} has no shader in templates/glsl"
        name = interface_of(op).launcher
        return None if has_launcher(name) else f"{name} has no launcher in vulkan/buffers/launchers"

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        if self.runs_as_steps(op):
            return self.run_as_steps(op, arguments)
        apart = separated(op.schema, arguments)
        op.plan(apart)
        results = self.execute(*program_of_call(op, apart), checks_data=False, resident=Resident())
        return as_result(op, arguments, results)

    def run_program(self, program: Graph, inputs: Sequence[Array]) -> list[Array]:
        return self._run_program(self.inlined(program), inputs, Resident())

    def prepare(self, program: Graph) -> Redrawable:
        """What a model computes from weights alone is computed here, on the device, once."""
        program, _ = self.folded(program, self)
        resident = Resident(fuses=self.fuses)
        return redrawable(functools.partial(self._run_program, resident=resident), program)

    def explain(self, program: Graph) -> list[str]:
        from .buffers.fusion import explained

        program, lines = self.folded(program, self)
        return lines + (explained(program) if self.fuses else [])

    def folded(self, program: Graph, evaluator: Evaluator) -> tuple[Graph, list[str]]:
        """Inlined, and with its weights as the shaders read them."""
        from opforge.runner.passes.attention import may_attend

        program = self.inlined(program, folds=True)
        fold = fold_and_pack if self.packs_weights else fold_constants
        # The pass that finds attention looks at the positions that a mask is made from.
        return (
            fold(program, evaluator) if program.constants or may_attend(program) else (program, [])
        )

    def _run_program(
        self, program: Graph, inputs: Sequence[Array], resident: Resident
    ) -> list[Array]:
        try:
            return self.execute(program, inputs, checks_data=True, resident=resident)
        except Unsupported:
            if resident.fuses:  # a fused shader may be past a limit that its steps are within
                resident.fuses = False
                return self._run_program(program, inputs, resident)
            check_inputs(program, inputs)
            raise

    def execute(
        self, program: Graph, inputs: Sequence[Array], checks_data: bool, resident: Resident
    ) -> list[Array]:
        """Opens the device and a batch, for `launch`."""
        check_fits(total_bytes(program.outputs), f"{program.name}: the call")
        index_bits = preferred_index_bits()
        for step in program.steps:
            with step.blamed():
                self.require(step.op)
        device = open_device()
        _require_compiler(os.environ.get("PATH"))  # or empty calls would seem to work without one
        with device.batch() as batch:
            kernels = Kernels(device, batch, index_bits)
            return self.launch(kernels, program, inputs, checks_data, resident)

    def launch(
        self,
        kernels: Kernels,
        program: Graph,
        inputs: Sequence[Array],
        checks_data: bool,
        resident: Resident,
    ) -> list[Array]:
        constants, agenda = resident.on(kernels.device), resident.agenda(program, kernels.device)
        return self.execution(kernels, program, inputs, constants, agenda).run(checks_data)
