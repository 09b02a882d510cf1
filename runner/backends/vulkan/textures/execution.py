"""Runs a program's steps in one batch. Its values stay on the device from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph

from ..buffers.interface import interface_of
from ..buffers.kernels import Kernels
from . import convolution, map
from .dispatch import Dispatcher
from .values import Textures, Values

_LAUNCHERS = {"map": map.launch, "convolution": convolution.launch}


def execute(
    kernels: Kernels,
    program: Graph,
    inputs: Sequence[Array],
    checks_data: bool,
    resident: Textures,
) -> list[Array]:
    given = dict(zip(program.inputs, inputs, strict=True))
    values = Values(Dispatcher(kernels), given, program.constants, resident)
    for step, finished in zip(program.steps, program.last_uses(), strict=True):
        interface = interface_of(step.op)
        with step.blamed():
            if any(t.dtype in dtypes.COMPLEX for t in (*step.reads(), *step.plan.outputs)):
                raise Unsupported("images hold no complex numbers; the vulkan backend takes them")
            if checks_data and step.op.body.rules_read_data:
                known = {t: replace(t, data=values.read_back(t)) for t in step.reads()}
                step.op.plan(step.arguments_from(known))
            if step.plan.operands:  # or else the rules returned early
                _LAUNCHERS[interface.launcher](values, step.op, step.plan)
        for value in finished:
            values.forget(value)
    outputs = [values.fetch(value) for value in program.outputs]
    values.finish()
    return outputs
