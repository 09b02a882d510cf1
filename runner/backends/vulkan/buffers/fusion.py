"""Fuses a program's formulas, by the same passes as `cpu`, and makes a shader of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opforge.core.body import Body
from opforge.core.checks import Plan
from opforge.core.graph import Graph, last_uses
from opforge.core.schedule import Fused, Schedule
from opforge.runner.backends.fused_sources import FusedSources
from opforge.runner.passes.fuse import LEAST_ELEMENTS, MAX_OPERANDS, fuse
from opforge.runner.passes.lay_out import lay_out_as_declared

from ..execution import Agenda, Work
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
    positions = {id(step): position for position, step in enumerate(program.steps)}
    work: list[Work] = []
    uses = []
    for node in schedule.nodes:
        uses.append([layout.owner for layout in (*node.reads(), *node.writes())])
        if isinstance(node, Fused):
            work.append(_shader(node, sources))
        else:
            work.append(positions[id(node.steps[0])])
            uses[-1] += node.steps[0].reads()  # a view among them may have been made dense
    kept = {*program.inputs, *program.constants, *program.outputs}
    kept |= {layout.owner for layout in schedule.outputs}
    views = {t: schedule.layouts[t] for step in schedule.views for t in step.plan.outputs}
    return Agenda(work, last_uses(uses, kept), views)


def _shader(node: Fused, sources: FusedSources) -> Callable[[BufferExecution], None]:
    formula, compute = node.formula, node.compute or "float32"
    family = "reduce" if node.over else "map"
    operands = {":dtype": compute, ":over": node.over, **dict(formula.uniforms)}
    operands |= {operand.name: operand.tensor for operand in formula.operands}
    operands |= {output.step.name: output.tensor for output in formula.outputs}
    source = sources.path(f"glsl/{family}.comp.j2", formula, compute)
    interface = ShaderInterface(family, Body(formula=formula))
    plan = Plan(compute=compute, operands=operands)
    return lambda execution: launch(Call(execution, interface, plan, lambda variant: source))
