"""Fuses a program's formulas, by the same passes as `cpu`, and makes a shader of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opforge.core.body import Body
from opforge.core.graph import Graph
from opforge.core.schedule import Fused, Schedule
from opforge.runner.backends.execution import Agenda, agenda_of, fused_call
from opforge.runner.backends.fused_sources import FusedSources
from opforge.runner.passes.fuse import LEAST_ELEMENTS, MAX_OPERANDS, fuse
from opforge.runner.passes.lay_out import lay_out_as_declared

from .call import Call
from .execution import BufferExecution
from .interface import ShaderInterface
from .launchers import launch
from .weights import packed_in


def scheduled(program: Graph, storage_buffers: int = MAX_OPERANDS) -> Schedule:
    schedule = lay_out_as_declared(replace(program, inputs=(*program.inputs, *packed_in(program))))
    fuse(schedule, LEAST_ELEMENTS, min(MAX_OPERANDS, storage_buffers))
    return schedule


def fused_agenda(program: Graph, storage_buffers: int) -> Agenda:
    schedule, sources = scheduled(program, storage_buffers), FusedSources()
    return agenda_of(
        schedule, program, lambda node: _shader(node, sources) if isinstance(node, Fused) else None
    )


def _shader(node: Fused, sources: FusedSources) -> Callable[[BufferExecution], None]:
    family, plan = fused_call(node)
    source = sources.path(f"glsl/{family}.comp.j2", node.formula, plan.operands[":dtype"])
    interface = ShaderInterface(family, Body(formula=node.formula))
    return lambda execution: launch(Call(execution, interface, plan, lambda variant: source))
