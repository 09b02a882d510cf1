"""A program as one list of nodes and jumps. The engine plans each straight part of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opforge.core.arrays import Array
from opforge.core.flow import Cond, Flow, Part, Region, While
from opforge.core.graph import Graph
from opforge.core.layout import Buffer, Layout
from opforge.core.op import Ops
from opforge.core.schedule import Call, Copy, Node
from opforge.core.tensor import Tensor
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.prepared import planned
from opforge.runner.passes.fold import fold
from opforge.runner.passes.in_place import update_in_place

from .targets import StandIn


@dataclass(eq=False)
class Jump:
    about: str
    unless: Layout | None = None  # a bool. The jump is made if it is false.
    target: int = 0  # the number of an entry, or their count to end the run


Entry = Node | Jump


class Flattened:
    """`inputs` and `outputs` are the buffers that hold the program's, each whole and row-major."""

    def __init__(
        self, program: Graph | Flow, catalog: Ops, evaluator: NativeBackend, stand_in: StandIn
    ) -> None:
        self._catalog, self._evaluator, self._stand_in = catalog, evaluator, stand_in
        self.entries: list[Entry] = []
        self.ops: set[str] = set()
        self.undoing: dict[Node, Node] = {}  # takes back a node's write if a later one refuses
        self._homes: dict[Buffer, Buffer] = {}  # a part's own names for the values around it
        self._layouts = {tensor: Layout.declared(tensor) for tensor in program.inputs}
        self.program = program
        self.inputs = [layout.buffer for layout in self._layouts.values()]
        if isinstance(program, Graph):
            given = self._graph(program, is_whole=True)
        else:
            given = self._flow(program.body, program.constants)
        self.outputs: list[Layout] = []
        for layout in given:
            taken = {*self.inputs, *(each.buffer for each in self.outputs)}
            is_fit = layout.is_whole and layout.is_row_major and layout.buffer not in taken
            self.outputs.append(layout if is_fit else self._copied(layout))
        self.end = len(self.entries)  # of a run
        self.entries += self.undoing.values()

    def home(self, buffer: Buffer) -> Buffer:
        return self._homes.get(buffer, buffer)

    def _graph(self, graph: Graph, is_whole: bool = False) -> list[Layout]:
        folded, _ = fold(graph, self._catalog)
        self.ops.update(step.op.schema.name for step in folded.steps)
        # Every step gets a kernel that is fused and has no rules, however small it is.
        schedule, _ = planned(folded, self._evaluator, 0, self._stand_in)
        if is_whole:
            update_in_place(schedule)
            self.undoing = schedule.undoing
        for buffer, tensor in zip(schedule.inputs, graph.inputs, strict=True):
            self._homes[buffer] = self._layouts[tensor].buffer
        for node in schedule.nodes:
            self.entries += (node not in self.undoing and _as_copies(node)) or [node]
        return schedule.outputs

    def _flow(self, body: Region, constants: Mapping[Tensor, Array]) -> list[Layout]:
        self._constants = constants
        return self._region(body)

    def _layout(self, tensor: Tensor) -> Layout:
        return self._layouts.get(tensor) or Layout.of(self._constants[tensor])

    def _region(self, region: Region) -> list[Layout]:
        for block in region.blocks:
            if isinstance(block, Part):
                made = self._graph(block.graph)
            elif isinstance(block, Cond):
                made = self._cond(block)
            else:
                assert isinstance(block, While)
                made = self._while(block)
            self._layouts.update(zip(block.results, made, strict=True))
        return [*map(self._layout, region.outputs)]

    def _cond(self, cond: Cond) -> list[Layout]:
        results = [*map(Layout.declared, cond.results)]
        skip = self._jump("if the condition is false", self._layout(cond.predicate))
        self._assign(results, self._region(cond.then))
        leave = self._jump("past the other branch")
        skip.target = len(self.entries)
        self._assign(results, self._region(cond.otherwise))
        leave.target = len(self.entries)
        return results

    def _while(self, loop: While) -> list[Layout]:
        variables = [*map(Layout.declared, loop.variables)]
        self._assign(variables, map(self._layout, loop.initial))
        self._layouts.update(zip(loop.variables, variables, strict=True))
        start = len(self.entries)
        leave = self._jump("out of the loop, once its test is false", *self._region(loop.test))
        self._assign(variables, self._region(loop.body))
        self._jump("back to the loop's test").target = start
        leave.target = len(self.entries)
        return [
            variable if result.strides == tensor.strides else self._copied(variable, result)
            for variable, tensor, result in zip(
                variables, loop.variables, loop.results, strict=True
            )
        ]

    def _jump(self, about: str, unless: Layout | None = None) -> Jump:
        self.entries.append(jump := Jump(about, unless))
        return jump

    def _assign(self, targets: Sequence[Layout], sources: Iterable[Layout]) -> None:
        """All at once, as a source may be another's target."""
        changed = [pair for pair in zip(sources, targets, strict=True) if pair[0] != pair[1]]
        written = {target.buffer for _, target in changed}
        safe = [self._copied(x) if x.buffer in written else x for x, _ in changed]
        self.entries += (Copy([], x, target) for x, (_, target) in zip(safe, changed, strict=True))

    def _copied(self, layout: Layout, like: Tensor | None = None) -> Layout:
        target = Layout.declared(like) if like else Layout.new(layout.shape, layout.dtype)
        self.entries.append(Copy([], layout, target))
        return target


def _as_copies(node: Node) -> list[Copy] | None:
    """A step that only moves elements needs none of its op's code. The engine keeps that code
    where a value is written in place, as the state is."""
    if not isinstance(node, Call) or node.snapshots:
        return None
    step = node.steps[0]
    if step.op.schema.family != "copy" or step.plan.left_out_rules or step.is_random:
        return None
    made = dict(zip(step.plan.outputs, node.results, strict=True))
    return Copy.planned_by(step, {**node.arguments, **made})
