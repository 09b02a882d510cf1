"""A program that is planned, compiled and packed, and then only replayed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.errors import OpError
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout
from opforge.core.schedule import Attention, Call, Fused, Node, Product, Schedule
from opforge.core.schema import RULES_ALONE
from opforge.core.sizes import Values, example_of
from opforge.core.system.collector import collector_paused
from opforge.core.system.memory import check_fits
from opforge.runner.passes.attention import explanation, find_attention
from opforge.runner.passes.constants import constant_steps, fold_constants
from opforge.runner.passes.copies import copies_as_formulas, quantize_pieces
from opforge.runner.passes.formulas import LEVELS
from opforge.runner.passes.fuse import LEAST_ELEMENTS, fuse
from opforge.runner.passes.in_place import update_in_place
from opforge.runner.passes.lay_out import lay_out
from opforge.runner.passes.memory import in_turn, lifetimes
from opforge.runner.passes.repeats import merge_repeats

from ..base import Redrawable
from ..fused_sources import kernel_key
from . import winograd
from .affine import finish_in_registers
from .arena import Arenas, arena_uses, place, room_for
from .backend import NativeBackend, returns_early
from .dynamic import quantize_by_formulas
from .gemm import add_packed
from .launches import Compiled, Launcher, own_kernel
from .lookups import look_up_levels
from .narrowing import narrow
from .operands import Operands
from .quantized import is_weighted, weights_to_keep
from .weights import release
from .workspace import Extent, Machine, Workspace

MOST_KERNELS = 48  # if a program would need more of its own, only its larger steps get them
# So long a program repeats its layers, and then each kernel of its own saves many launches.
MANY_STEPS, LEAST_AMONG_MANY = 1000, 32


def planned(
    program: Graph, backend: NativeBackend, least: int, compiled: Compiled | None = None
) -> tuple[Schedule, list[str]]:
    """The nodes to launch, and a line for each constant step."""
    program = backend.inlined(program, folds=True)
    for step in program.steps:
        with step.blamed():
            backend.require(step.op)
    compiled = compiled or Compiled(backend)
    program = merge_repeats(program, _is_dear)
    kept = weights_to_keep(program)

    def keeps(step: Step) -> bool:
        return id(step) in kept

    computed = [step for step in constant_steps(program, keeps) if step.op.schema.family != "copy"]
    if computed:  # they would be compiled one by one
        builds = {(step.op.sources()["c"], step.plan.compute) for step in computed}
        compiled.load(backend.library(*build) for build in builds)
    program, notes = fold_constants(program, backend, keeps)
    if len(program.steps) >= MANY_STEPS:
        least = min(least, LEAST_AMONG_MANY)
    while True:
        operands = Operands(program, least, compiled.has_bfloat16, compiled.is_portable)
        schedule = lay_out(program, least, functools.partial(add_packed, operands))
        look_up_levels(schedule, operands.dequantized)
        operands.dequantized.finish(schedule, backend)
        quantize_by_formulas(schedule, program, least)
        if not compiled.is_portable:
            winograd.choose(schedule)
            find_attention(schedule, least)
        quantize_pieces(schedule)
        copies_as_formulas(schedule, least)
        for node in () if compiled.shares_kernels else schedule.nodes:
            if isinstance(node, Fused) and isinstance(node.plain, Call):
                node.plain = None
        fuse(schedule, least)
        schedule.nodes = [node for node in schedule.nodes if not _does_nothing(node)]
        narrow(schedule, compiled.native_levels)
        if not compiled.is_portable:
            finish_in_registers(schedule, compiled.block_depth)
        kernels = filter(None, map(own_kernel, schedule.nodes))
        count = len({kernel_key(each.formula, each.compute) for each in kernels})
        if count <= MOST_KERNELS or not compiled.shares_kernels:
            return schedule, notes
        least = max(16 * least, LEAST_ELEMENTS)


def _is_dear(step: Step) -> bool:
    """These are what a model repeats, to quantize one value for several layers."""
    family = step.op.schema.family
    return family == "reduce" or (family == "map" and step.plan.left_out_rules)


def _does_nothing(node: Node) -> bool:
    if not isinstance(node, Call) or (step := node.steps[0]).op.schema.family == RULES_ALONE:
        return False
    return returns_early(step.op, step.plan)


def explained(program: Graph, backend: NativeBackend) -> list[str]:
    schedule, lines = planned(program, backend, LEAST_ELEMENTS)
    update_in_place(schedule)
    lines += (f"{node.steps[0]} writes in place" for node in schedule.undoing)
    for node in schedule.nodes:
        if isinstance(node, Product) and is_weighted(node.steps[0]):
            how = " for Winograd's method" if node.routine == "winograd" else ""
            how = ", and multiplies levels" if node.starts.dtype in LEVELS else how
            lines.append(f"{node.steps[0]} has its weights packed{how}")
        elif isinstance(node, Attention):
            lines.append(explanation(node))
    launches, size = len(schedule.nodes), place(schedule)[1]
    totals = f"kernel launches: {launches}; bytes for values between them: {size:,}"
    return [*lines, *schedule.explanation(), totals]


class PreparedProgram:
    """`run_program` for one program. Threads may call it at the same time."""

    @collector_paused()
    def __init__(
        self,
        program: Graph,
        backend: NativeBackend,
        least: int = LEAST_ELEMENTS,
        *,
        shared: Compiled | None = None,
    ) -> None:
        """One of a composed op's calls has `shared` kernels. It only makes workspaces, for the
        dispatcher to run in memory that it lends."""
        compiled = shared or Compiled(backend)
        self._title = program.name
        self._written = [program.inputs.index(tensor) for tensor in program.written_inputs()]
        self._inputs = [_Input(tensor.dtype) for tensor in program.inputs]
        schedule, _ = planned(program, backend, least, compiled)
        if shared is None:  # the dispatcher undoes nothing
            update_in_place(schedule)
        undoing = schedule.undoing
        launcher = Launcher([*schedule.nodes, *undoing.values()], compiled, program.name)
        self.nodes = schedule.nodes
        self._launches = [launcher.launch(node) for node in schedule.nodes]
        self._undoing = {node: launcher.launch(undo) for node, undo in undoing.items()}
        self.packed = launcher.packed  # held, so that other programs can share them
        self._machine = Machine(launcher.replay, backend.threads, launcher.pool)
        self._outputs = [(layout, layout.dim_order) for layout in schedule.outputs]
        self._arrays = [*schedule.inputs, *(layout.buffer for layout in schedule.outputs)]
        self._lifetimes = list(lifetimes(arena_uses(schedule)))
        self._extent = self._extent_at(example_of)
        self._arenas = Arenas.of(program.name)
        self._idle = [] if shared else [self.new_workspace()]
        if not shared:  # so that too large a program is refused now
            size = self._extent.arena_bytes + self._idle[0].scratch_bytes
            self._arenas.give_back(self._arenas.take(size))
        for array in program.constants.values():
            release(array)

    def at(self, values: Values) -> Redrawable:
        """For those values of the program's symbolic sizes."""
        return functools.partial(self, extent=self._extent_at(values))

    def _extent_at(self, value_of: Callable[[Any], Any]) -> Extent:
        results = sum(value_of(layout.buffer.nbytes) for layout, _ in self._outputs)
        check_fits(results, f"{self._title}: a run")
        room = functools.cache(lambda size: room_for(value_of(size)))
        return Extent(value_of, *in_turn(self._lifetimes, lambda buffer: room(buffer.nbytes)))

    def __call__(
        self,
        inputs: Sequence[Array],
        seconds: Array | None = None,
        *,
        draw: int = 0,
        extent: Extent | None = None,
    ) -> list[Array]:
        """`seconds`, if given, is a float64 array that gets the time of each of `nodes`."""
        extent, block = extent or self._extent, None
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.new_workspace()
        try:
            if workspace.extent is not extent:
                workspace.fit(extent)
            block = self._arenas.take(extent.arena_bytes + workspace.scratch_bytes)
            given = [each.dense(array) for each, array in zip(self._inputs, inputs, strict=True)]
            results = [_fresh(*output, extent) for output in self._outputs]
            addresses = [address for _, address in given] + [x.ctypes.data for x in results]
            workspace.run(addresses, block[1], seconds, draw)
        except MemoryError:
            raise OpError(
                f"{self._title}: a run needs more memory than is available (a limit)"
            ) from None
        finally:
            self._idle.append(workspace)
            if block:
                self._arenas.give_back(block)
        for position in self._written:
            if given[position][0] is not inputs[position]:
                inputs[position][...] = given[position][0]
        return results

    def new_workspace(self) -> Workspace:
        return Workspace(self._launches, self._undoing, self._arrays, self._machine, self._extent)


class _Input:
    """Finding an array's address takes longer than a small kernel, and a decoder brings the same
    hundred buffers to every call. So that of the last view is kept; a view cannot be resized."""

    def __init__(self, dtype: str) -> None:
        self._dtype = NUMPY_DTYPES[dtype]
        self._last: tuple[Callable[[], Array | None], int] = lambda: None, 0

    def dense(self, array: Array) -> tuple[Array, int]:
        """With its address."""
        last, address = self._last
        if last() is not array:
            address = array.ctypes.data
            if array.base is not None:
                self._last = weakref.ref(array), address
        # NumPy aligns a complex number only to one of its parts.
        is_aligned = address % self._dtype.itemsize == 0
        if array.flags.c_contiguous and is_aligned and array.dtype == self._dtype:
            return array, address
        array = np.array(array, self._dtype, order="C")
        return array, array.ctypes.data


def _fresh(layout: Layout, order: list[int], extent: Extent) -> Array:
    shape = [*map(extent.value_of, layout.shape)]
    array = np.empty([shape[d] for d in order], NUMPY_DTYPES[layout.dtype])
    moved = [d for d in order if shape[d] != 1]
    if moved == sorted(moved) or not array.size:
        return array.reshape(shape)
    return array.transpose([order.index(d) for d in range(len(order))])
