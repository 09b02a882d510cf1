"""Single calls of a composed op.

Its generated C calls the kernels of its steps one by one, which takes no preparing. On `cpu`, a
call with a large value is fused as a program is, and the dispatcher replays it from then on."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from typing import TYPE_CHECKING

from opforge.core import dtypes
from opforge.core.abi import CList, CTensor
from opforge.core.arrays import ALIGNMENT
from opforge.core.binding import Arguments
from opforge.core.composed import Called, ComposedOp, Steps
from opforge.core.graph import Graph, program_of_call
from opforge.core.op import OpDef
from opforge.core.schedule import Node
from opforge.core.seeds import takes_seed

from .build import Library
from .launches import Compiled
from .prepared import PreparedProgram

if TYPE_CHECKING:
    from .backend import NativeBackend

# Elements in a step's result. Below it, fusing saves less than preparing a new shape would cost.
FUSED_FROM = 16384
MOST_PROGRAMS = 128  # for each op


class _Callee(ctypes.Structure):
    """`of_callee` in templates/c/runtime/steps.h."""

    _fields_ = (("name", c_char_p), ("builds", c_void_p * 2 * len(dtypes.CODES)))


class _Program(ctypes.Structure):
    """`program` in templates/c/host/programs.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("run", "replay", "launch_scratch", "message", "names")),
        ("results", CList),
        *((name, c_int64) for name in ("input_count", "arena_bytes", "scratch_bytes")),
        ("may_refuse", c_bool),
    )


class ComposedCalls:
    def __init__(self, op: ComposedOp, backend: NativeBackend) -> None:
        self._op, self._backend = op, backend
        # Otherwise its arguments' forms do not settle what a call does.
        self._fuses = backend.name == "cpu" and not (op.schema.shapes_read_data or takes_seed(op))
        self.idle: dict[bytes, list[_Program]] = {}  # the dispatcher takes from these
        self._prepared: dict[bytes, tuple[Graph, PreparedProgram]] = {}
        self._compiled = Compiled(backend)
        self._lock = threading.Lock()

    @property
    def library(self) -> Library:
        return _library(self._op, self._backend, FUSED_FROM if self._fuses else None)

    def is_fused(self, steps: Steps) -> bool:
        made = (tensor for called in steps.called for tensor in called.plan.outputs)
        return self._fuses and any(tensor.numel >= FUSED_FROM for tensor in made)

    def link(self, steps: Steps) -> None:
        """Gives the op's C, and that of each composed op within it, the builds that they call."""
        links = list(self._links(self._op, self.library, steps))
        self._compiled.load(each for _, own, library, _ in links for each in (own, library))
        loaded = self._compiled.libraries
        for caller, own, library, called in links:
            op, build = called.op, dtypes.CODES[called.plan.compute or "float32"]
            table = (_Callee * len(caller.callees)).in_dll(
                loaded[own], f"{caller.identifier}_callees"
            )
            callee = table[caller.callees.index(op)]
            callee.name = _NAMES.setdefault(op.schema.name, op.schema.short_name.encode())
            for place, stage in (1, "run"), (0, "plan"):  # another thread looks at `plan` first
                function = loaded[library][f"{op.identifier}_{stage}"]
                callee.builds[build][place] = ctypes.cast(function, c_void_p).value

    def _links(
        self, caller: ComposedOp, own: Library, steps: Steps
    ) -> Iterator[tuple[ComposedOp, Library, Library, Called]]:
        for called in steps.called:
            op = called.op
            if isinstance(op, ComposedOp) and called.plan.steps:
                library = _library(op, self._backend, None)
                yield from self._links(op, library, called.plan.steps)
            else:
                library = self._backend.library(op.sources()["c"], called.plan.compute)
            yield caller, own, library, called

    def add_program(self, key: bytes, arguments: Arguments) -> None:
        """One more for that key, since the others are in use if there are any."""
        if (known := self._prepared.get(key)) is None:
            graph, _ = program_of_call(self._op, arguments, keeps_strides=True)
            known = graph, PreparedProgram(graph, self._backend, shared=self._compiled)
        program = _program(*known)
        with self._lock:
            self._prepared[key] = known
            self.idle.setdefault(key, []).append(program)
            if len(self._prepared) > MOST_PROGRAMS:
                oldest = next(iter(self._prepared))
                del self._prepared[oldest], self.idle[oldest]


_NAMES: dict[str, bytes] = {}  # C keeps pointers to them


def _library(op: ComposedOp, backend: NativeBackend, fused_from: int | None) -> Library:
    """It holds the addresses of its callees, so other versions of those need another."""
    defines = (f"-DOF_FUSED_FROM={fused_from}",) if fused_from else ()
    return Library(op.sources()["c"], backend.flags, defines, " ".join(_sources_within(op)))


def _sources_within(op: OpDef) -> Iterator[str]:
    for callee in op.callees if isinstance(op, ComposedOp) else ():
        yield str(callee.sources()["c"])
        yield from _sources_within(callee)


def _program(graph: Graph, prepared: PreparedProgram) -> _Program:
    workspace = prepared.new_workspace()
    results = [CTensor() for _ in graph.outputs]
    for result, tensor in zip(results, graph.outputs, strict=True):
        result.describe(tensor.dtype, tensor.shape, tensor.strides)
    names = [_name(node).encode() for node in prepared.nodes]
    steps = (step for node in prepared.nodes for step in node.steps)
    program = _Program(
        *workspace.addresses(),
        workspace.array(c_char_p, names).items,
        workspace.array(CTensor, results),
        len(graph.inputs),
        workspace.extent.arena_bytes + ALIGNMENT,  # never 0, so that there is an address
        workspace.scratch_bytes,
        any(step.plan.left_out_rules for step in steps),
    )
    vars(program)["kept"] = prepared, workspace, names
    return program


def _name(node: Node) -> str:
    """How its refusals start, after the name of the op that was called."""
    step = node.steps[0] if node.steps else None
    return f"{step.within}{step.op.schema.short_name}: ".partition(": ")[2] if step else ""
