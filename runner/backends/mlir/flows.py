"""Lowers a model with control flow, each part's steps in the region that holds it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from opforge.core.errors import Unsupported
from opforge.core.flow import Cond, Flow, Part, Region, While
from opforge.core.graph import Graph
from opforge.core.system.collector import collector_paused

from .ir.value import Made, Value
from .lowered import Lowered
from .module import Module
from .stablehlo.control import branched, looped

_STILL_RUNS = "--backend {} still runs it, one straight-line part at a time"


@collector_paused()
def lower_flow(
    flow: Flow, dialect: str, ready: Callable[[Graph], Graph], weights_apart: bool
) -> Lowered:
    """`ready` is applied to each part first."""
    if why := _obstacle(flow, dialect):
        raise Unsupported(f"{flow.name}: {why}; {_STILL_RUNS.format(dialect)}")
    lowering = _Lowering(Module(flow, dialect), ready)
    outputs = lowering.region(flow.body)
    lowering.module.values.update(zip(flow.outputs, outputs, strict=True))
    for value in _inside(lowering.module.builder.values):
        lowering.module.require(lowering.module.builder.obstacle(value), value.step)
    return lowering.module.finish(weights_apart)


def _obstacle(flow: Flow, dialect: str) -> str | None:
    if rest := flow.first_rest():
        return f"{rest.cause}, and a module's shapes are fixed"
    if dialect == "tosa":
        return (
            "TOSA 1.0 has branches and loops only in an extension, and these modules use none; "
            "lower it to stablehlo, or write the branch with torch.where"
        )
    loops = (block for block in flow.body.walk() if isinstance(block, While))
    graphs = (graph for loop in loops for graph in (*loop.test.graphs(), *loop.body.graphs()))
    if any(step.is_random for graph in graphs for step in graph.steps):
        return "a module's seeds are constants, so each turn of its loop would draw alike"
    return None


def _inside(values: Sequence[Value]) -> Iterator[Value]:
    for value in (value for value in values if value.made is Made.CONTROL):
        for body in (value.loop.test, value.loop.body) if value.loop else value.branches:
            yield from body.values
            yield from _inside(body.values)


class _Lowering:
    def __init__(self, module: Module, ready: Callable[[Graph], Graph]) -> None:
        self.module, self._ready = module, ready

    def region(self, region: Region) -> list[Value]:
        values = self.module.values
        for block in region.blocks:
            if isinstance(block, Part):
                made = self._part(self._ready(block.graph))
            elif isinstance(block, Cond):
                made = self._cond(block)
            else:
                assert isinstance(block, While)
                made = self._while(block)
            values.update(zip(block.results, made, strict=True))
        return [values[tensor] for tensor in region.outputs]

    def _part(self, graph: Graph) -> list[Value]:
        self.module.add_constants(graph.constants)
        for step in graph.steps:
            self.module.lower(step, None)
        return [self.module.values[tensor] for tensor in graph.outputs]

    def _cond(self, cond: Cond) -> list[Value]:
        if not cond.results:
            return []
        predicate = self.module.values[cond.predicate]
        return branched(
            predicate, lambda: self.region(cond.then), lambda: self.region(cond.otherwise)
        )

    def _while(self, loop: While) -> list[Value]:
        """What the body writes in place is a state too."""
        values, written = self.module.values, loop.body.written()
        carried = (*loop.variables, *written)

        def test(states: list[Value]) -> list[Value]:
            values.update(zip(carried, states, strict=True))
            return self.region(loop.test)

        def turn(states: list[Value]) -> list[Value]:
            values.update(zip(carried, states, strict=True))
            return [*self.region(loop.body), *(values[tensor] for tensor in written)]

        last = looped([values[tensor] for tensor in (*loop.initial, *written)], test, turn)
        values.update(zip(carried, last, strict=True))
        return last[: len(loop.variables)]
