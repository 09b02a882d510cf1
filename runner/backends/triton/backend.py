"""The `triton` backend: the generated Triton kernels, on a GPU or in Triton's interpreter."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opforge.core.arrays import Array, Result, total_bytes
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, program_of_call
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.plan import Plan
from opforge.core.system.forking import delaying_fork
from opforge.core.system.memory import check_fits
from opforge.core.system.requirements import require_recent

from ..base import Backend, Redrawable, as_result, check_inputs, redrawable
from .device import Device, wants_interpreter

if TYPE_CHECKING:
    from opforge.core.layout import Layout
    from opforge.core.schedule import Schedule

    from ..execution import Agenda
    from .resident import ResidentCall, ResidentSteps

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and either under WSL
_INSTALL = "pip install 'opforge[triton]'"
_NO_GPU = (
    "the triton backend found no GPU: run it on an NVIDIA or AMD GPU that PyTorch can use, or set "
    "TRITON_INTERPRET=1 to run its kernels on the CPU, in Triton's interpreter"
)


def open_device() -> Device:
    """The interpreter if TRITON_INTERPRET asks for it, and otherwise PyTorch's current GPU."""
    if wants_interpreter():
        return open_interpreter()
    if gpu := find_gpu():
        return gpu
    advice = "" if importlib.util.find_spec("triton") else f"; either way, first run: {_INSTALL}"
    raise Unsupported(_NO_GPU + advice)


@functools.cache
def open_interpreter() -> Device:
    _require("triton")
    with delaying_fork():
        from .interpreter import Interpreter

    return Interpreter()


@functools.cache
def find_gpu() -> Device | None:
    if not any(map(os.path.exists, _DRIVERS)):  # PyTorch would take seconds to say the same
        return None
    _require("triton", "torch")
    with delaying_fork():
        from .gpu import Gpu, current_gpu

    place = current_gpu()
    return Gpu(place) if place else None


def _require(*packages: str) -> None:
    if absent := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Unsupported(f"the triton backend needs {' and '.join(absent)}; run: {_INSTALL}")
    require_recent("triton")


class TritonBackend(Backend):
    checks_in_python = True

    def __init__(self, name: str, device: Device | None = None) -> None:
        super().__init__(name)
        self._device = device

    @property
    def device(self) -> Device:
        return self._device or open_device()

    def interpret_without_gpu(self) -> None:
        """For tests, which should not depend on TRITON_INTERPRET."""
        if not (wants_interpreter() or find_gpu()):
            self._device = open_interpreter()

    def lacks_kernel(self, op: OpDef) -> str | None:
        if op.schema.template:
            return f"its routine is written in C alone, in {op.schema.template}"
        if "triton" in op.sources():
            return None
        what = "its own routine" if op.body.routine else f"its form of {op.schema.family}"
        return f"{what} has no Triton kernel"

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        if self.runs_as_steps(op):
            return self.run_as_steps(op, arguments)
        call = self.resident(op, arguments)
        call.launch()
        return as_result(op, arguments, call.results())

    def resident(self, op: OpDef, arguments: Arguments) -> ResidentCall | ResidentSteps:
        """Checks a call, which can then be launched again and again."""
        apart = separated(op.schema, arguments)
        described = op.described(apart)
        plan = op.run_rules(Plan(), described)
        self.require(op)
        check_fits(total_bytes(plan.outputs), f"{op.schema.short_name}: the call")
        device = self.device
        from .execution import fused_agenda
        from .resident import ResidentCall, ResidentSteps

        if not self.runs_as_steps(op):
            return ResidentCall(device, op, described, plan)
        program, inputs = program_of_call(op, apart)
        program, _ = self._folded(self.inlined(program, folds=True, is_checked=True))
        return ResidentSteps(device, program, inputs, fused_agenda(scheduled(program), program))

    def run_program(self, program: Graph, inputs: Sequence[Array]) -> list[Array]:
        from ..execution import step_by_step

        program = self.inlined(program)
        return self._execute(program, inputs, {}, step_by_step(program))

    def prepare(self, program: Graph) -> Redrawable:
        """What follows from constants alone is computed here, once, and stays on the device."""
        program, _ = self._folded(program)
        try:
            self._require_steps(program)
        except Unsupported:
            return super().prepare(program)  # whose runs first look for an invalid input
        from .execution import fused_agenda

        agenda, constants = fused_agenda(scheduled(program), program), dict[object, "Layout"]()
        return redrawable(lambda drawn, x: self._execute(drawn, x, constants, agenda), program)

    def explain(self, program: Graph) -> list[str]:
        from opforge.core.schedule import Attention
        from opforge.runner.passes.attention import explanation

        program, lines = self._folded(program)
        schedule = scheduled(program)
        lines += (explanation(node) for node in schedule.nodes if isinstance(node, Attention))
        return lines + schedule.explanation()

    def _folded(self, program: Graph) -> tuple[Graph, list[str]]:
        from opforge.runner.passes.constants import fold_constants

        program = self.inlined(program, folds=True)
        return fold_constants(program, self) if program.constants else (program, [])

    def _require_steps(self, program: Graph) -> Device:
        for step in program.steps:
            with step.blamed():
                self.require(step.op)
        return self.device

    def _execute(
        self,
        program: Graph,
        inputs: Sequence[Array],
        constants: dict[object, Layout],
        agenda: Agenda,
    ) -> list[Array]:
        check_fits(total_bytes(program.outputs), f"{program.name}: the call")
        try:
            device = self._require_steps(program)
        except Unsupported:
            check_inputs(program, inputs)
            raise
        from .execution import TritonExecution

        return TritonExecution(device, program, inputs, constants, agenda).run(checks_data=True)


def scheduled(program: Graph) -> Schedule:
    from opforge.runner.passes.fuse import LEAST_ELEMENTS, fuse
    from opforge.runner.passes.lay_out import lay_out_as_declared

    from ..attention import fuse_attention

    schedule = lay_out_as_declared(program)
    fuse_attention(schedule, program, LEAST_ELEMENTS, lambda node: True)
    fuse(schedule, LEAST_ELEMENTS)
    return schedule
