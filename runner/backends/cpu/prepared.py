"""A program that is planned, compiled and packed, and then only replayed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import OpError
from opforge.core.graph import Graph
from opforge.core.layout import Layout
from opforge.core.schedule import Call, Formula, Node, Product, Schedule
from opforge.core.system.collector import collector_paused
from opforge.core.system.memory import check_fits
from opforge.runner.passes.constants import constant_steps, fold_constants
from opforge.runner.passes.fuse import fuse
from opforge.runner.passes.lay_out import translate

from . import winograd
from .arena import place
from .backend import NativeBackend, returns_early
from .fused_source import fused_of
from .launches import Launcher
from .weights import release
from .workspace import Machine, Workspace

# A step on fewer elements saves less by a kernel of its own than compiling that could repay.
LEAST_ELEMENTS = 2048
MOST_KERNELS = 48  # if a program would need more of its own, only its larger steps get them


def planned(program: Graph, backend: NativeBackend, least: int) -> tuple[Schedule, list[str]]:
    """The nodes to launch, and a line for each constant step."""
    computed = [step for step in constant_steps(program) if step.op.schema.family != "copy"]
    if computed:  # they would be compiled one by one
        backend.loaded(list({backend.library(step.op, step.plan.compute) for step in computed}))
    program, notes = fold_constants(program, backend)
    while True:
        graph = translate(program, least)
        fuse(graph, least)
        nodes = (node.plain or node if isinstance(node, Formula) else node for node in graph.nodes)
        graph.nodes = [node for node in nodes if not _does_nothing(node)]
        if len({fused.text for fused in map(fused_of, graph.nodes) if fused}) <= MOST_KERNELS:
            winograd.choose(graph)
            return graph, notes
        least = 16 * max(least, LEAST_ELEMENTS)


def _does_nothing(node: Node) -> bool:
    return isinstance(node, Call) and returns_early(node.steps[0].op, node.steps[0].plan)


def explained(program: Graph, backend: NativeBackend) -> list[str]:
    graph, lines = planned(program, backend, LEAST_ELEMENTS)
    lines += [f"{step} is a view, and moves nothing" for step in graph.views]
    for node in graph.nodes:
        steps = list({id(step): step for step in node.steps}.values())
        if isinstance(node, Product):
            how = " for Winograd's method" if node.routine == "winograd" else ""
            lines.append(f"{steps[0]} has its weights packed{how}")
        if len(steps) > 1:
            lines.append(f"one kernel does {'; '.join(map(str, steps))}")
    _, size = place(graph.nodes, {*graph.inputs, *(layout.buffer for layout in graph.outputs)})
    return [*lines, f"kernel launches: {len(graph.nodes)}; bytes for values between them: {size:,}"]


class PreparedProgram:
    """`run_program` for one program. Threads may call it at the same time."""

    @collector_paused()
    def __init__(self, program: Graph, backend: NativeBackend, least: int = LEAST_ELEMENTS) -> None:
        self._title = program.name
        self._written = [program.inputs.index(tensor) for tensor in program.written_inputs()]
        self._dtypes = [NUMPY_DTYPES[tensor.dtype] for tensor in program.inputs]
        graph, _ = planned(program, backend, least)
        launcher = Launcher(graph.nodes, backend, program.name)
        self.nodes = graph.nodes
        self._launches = [launcher.launch(node) for node in graph.nodes]
        self.packed = launcher.packed  # held, so that other programs can share them
        self._machine = Machine(launcher.replay, backend.threads, launcher.pool)
        self._outputs = graph.outputs
        self._arrays = [*graph.inputs, *(layout.buffer for layout in graph.outputs)]
        self._placed = place(graph.nodes, set(self._arrays))
        check_fits(sum(layout.buffer.nbytes for layout in graph.outputs), f"{self._title}: a run")
        self._idle = [self._new_workspace()]
        for array in program.constants.values():
            release(array)

    def __call__(
        self, inputs: Sequence[Array], seconds: Array | None = None, *, draw: int = 0
    ) -> list[Array]:
        """`seconds`, if given, is a float64 array that gets the time of each of `nodes`."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            given = [
                _dense(array, dtype) for array, dtype in zip(inputs, self._dtypes, strict=True)
            ]
            results = [_fresh(layout) for layout in self._outputs]
            workspace.run([*given, *results], seconds, draw)
        except MemoryError:
            raise OpError(
                f"{self._title}: a run needs more memory than is available (a limit)"
            ) from None
        finally:
            self._idle.append(workspace)
        for position in self._written:
            if given[position] is not inputs[position]:
                inputs[position][...] = given[position]
        return results

    def _new_workspace(self) -> Workspace:
        return Workspace(self._launches, self._arrays, self._placed, self._machine, self._title)


def _dense(array: Array, dtype: np.dtype[np.generic]) -> Array:
    # NumPy aligns a complex number only to one of its parts.
    is_usable = array.flags.c_contiguous and array.ctypes.data % dtype.itemsize == 0
    return array if is_usable and array.dtype == dtype else np.array(array, dtype, order="C")


def _fresh(layout: Layout) -> Array:
    order = layout.dim_order
    array = np.empty([layout.shape[d] for d in order], NUMPY_DTYPES[layout.dtype])
    moved = [d for d in order if layout.shape[d] != 1]
    if moved == sorted(moved) or not layout.numel:
        return array.reshape(layout.shape)
    return array.transpose([order.index(d) for d in range(len(order))])
