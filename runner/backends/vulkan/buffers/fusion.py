"""Makes the shaders of what the passes fuse in a program: its attention and its formulas."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opforge.core.body import Body
from opforge.core.expr import Formula
from opforge.core.graph import Graph, Step
from opforge.core.plan import Plan
from opforge.core.schedule import Attention, Fused, Node, Schedule
from opforge.runner.backends.attention import fuse_attention
from opforge.runner.backends.execution import Agenda, agenda_of, fused_call, values_of
from opforge.runner.backends.fused_sources import FusedSources
from opforge.runner.passes.attention import explanation
from opforge.runner.passes.fuse import LEAST_ELEMENTS, MAX_OPERANDS, fuse
from opforge.runner.passes.lay_out import lay_out_as_declared

from .attention import attention_call
from .call import Call
from .execution import BufferExecution
from .interface import ShaderInterface
from .launchers import launch
from .weights import packed_in

Launch = Callable[[BufferExecution], None]


def _with_attention(program: Graph) -> Schedule:
    packed = packed_in(program)
    schedule = lay_out_as_declared(replace(program, inputs=(*program.inputs, *packed)))

    def reads_floats(node: Attention) -> bool:
        return not any(layout.buffer.value in packed for layout in node.reads())

    fuse_attention(schedule, program, LEAST_ELEMENTS, reads_floats)
    return schedule


def scheduled(program: Graph, storage_buffers: int = MAX_OPERANDS) -> Schedule:
    schedule = _with_attention(program)
    fuse(schedule, LEAST_ELEMENTS, min(MAX_OPERANDS, storage_buffers))
    return schedule


def explained(program: Graph) -> list[str]:
    schedule = scheduled(program)
    found = (node for node in schedule.nodes if isinstance(node, Attention))
    return [*map(explanation, found), *schedule.explanation()]


def fused_agenda(program: Graph, storage_buffers: int) -> Agenda:
    schedule, sources = scheduled(program, storage_buffers), FusedSources()
    return agenda_of(schedule, program, lambda node: _shader(node, sources))


def attention_agenda(program: Graph) -> list[tuple[Step, Launch | None]]:
    """For a host that runs every other step by its op's own shader, views included. Attention
    takes the turn of its last step."""
    schedule, sources = _with_attention(program), FusedSources()
    found = {id(node.steps[-1]): node for node in schedule.nodes}
    views = set(map(id, schedule.views))
    needed, agenda = set(program.outputs), list[tuple[Step, Launch | None]]()
    for step in reversed(program.steps):
        if isinstance(node := found.get(id(step)), Attention):
            agenda.append((step, _shader(node, sources)))
            needed.update(values_of(node))
        elif node or (id(step) in views and not needed.isdisjoint(step.plan.outputs)):
            agenda.append((step, None))
            needed.update(step.reads())
    return agenda[::-1]


def _shader(node: Node, sources: FusedSources) -> Launch | None:
    if isinstance(node, Attention):
        return _launch("attention", *attention_call(node), sources)
    if isinstance(node, Fused):
        return _launch(*fused_call(node), node.formula, sources)
    return None


def _launch(name: str, plan: Plan, formula: Formula, sources: FusedSources) -> Launch:
    """`name` is that of the template and of the launcher."""
    source = sources.path(f"glsl/{name}.comp.j2", formula, plan.operands[":dtype"])
    interface = ShaderInterface(name, Body(formula=formula))
    return lambda execution: launch(Call(execution, interface, plan, lambda variant: source))
