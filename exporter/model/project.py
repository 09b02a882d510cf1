"""`export MODEL --to c`: the library, with a CMake project, a self-test and a README."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opforge.core import dtypes
from opforge.core.errors import BadInput
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.spelling import option
from opforge.core.system.collector import collector_paused
from opforge.generator.c_interface import namespace_problem
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.backends.cpu.launches import Launch
from opforge.runner.catalog import Catalog

from .. import Files, Note
from ..c.sources import CSources
from ..rendering import FOLDER, render
from . import weights as weights_file
from .covering import plans_for
from .dims import Domain
from .flattening import Flattened
from .interface import Interface, Names
from .kernels import Kernels
from .memory import Memory
from .plans import Plan, may_refuse, written_by
from .ports import ports_of
from .rehearsal import Rehearsal
from .subject import Subject
from .table import Table
from .targets import StandIn, Target
from .weights import Blob, Weights

# A header or a CMake target of these names would hide the system's.
_TAKEN = frozenset(
    """
    all assert c clean complex ctype errno features fenv float help install inttypes limits m math
    memory package pthread sched signal stdarg stdbool stddef stdint stdio stdlib string strings
    test threads time unistd
    """.split()  # noqa: SIM905
)
_REPLAY_STACK = 1024  # of_replay's frame, beside its arguments


class ModelProject(NamedTuple):
    files: Files
    name: str
    ops: list[str]
    dtypes: tuple[str, ...]


class _StatePiece(NamedTuple):
    name: str
    offset: int
    size: int
    first: int  # the offset of its first value in the weights, or -1 for zeros


@collector_paused()
def export_model(
    path: Path, catalog: Catalog, namespace: str | None, target: Target, threads: int, note: Note
) -> ModelProject:
    """Nothing is written: `destination.write` does that."""
    if namespace is not None and (problem := _name_problem(namespace)):
        raise BadInput(f"{option('namespace')} {namespace!r} cannot be used: {problem}")
    subject, evaluator = Subject.read(path, catalog, note), get_backend("cpu")
    assert isinstance(evaluator, NativeBackend)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", path.stem)
    name = namespace or ("model" if _name_problem(stem) else stem)
    subject.require_exportable(evaluator)
    dims = subject.dims(names := Names(name))
    stand_in = StandIn(target)

    def planner(body: Graph | Flow, domain: Domain) -> Plan:
        return Plan.of(Flattened(body, catalog, evaluator, stand_in), domain, stand_in)

    plans = plans_for(subject, dims, planner, note)
    interface = Interface(dims, ports_of(subject, plans, names))
    memory = Memory(plans, subject.port_count, threads, not target.is_portable)
    kernels, weights = Kernels(name), Weights(16 if target.is_portable else 64)
    table = Table(kernels, weights, memory, interface.ports)
    for plan in plans:
        table.add(plan)
    state = _state(subject, memory, weights)
    weights.seal()
    rehearsal = Rehearsal(plans[0], memory, stand_in)
    rehearsal.run(subject.inputs)
    if rehearsal.is_cut_short:
        note(f"a loop is long, so the self-test checks only the first {rehearsal.turns:,} steps")
    if rehearsal.refusal:
        note(f"the self-test's inputs are refused, so it stops there: {rehearsal.refusal}")
    flags = [*CSources.flags]
    if not target.is_portable:
        flags += [*CSources.tuned_flags, *target.flags]
        kernels.runtime.add_header(FOLDER.parent / "c" / "runtime" / "gemm_dot.h")
    stack = rehearsal.stack + _REPLAY_STACK + table.argument_bytes
    context: dict[str, Any] = {
        "name": name,
        "title": path.name,
        "target": target,
        "threads": threads,
        "interface": interface,
        "memory": memory,
        "weights": weights,
        "weights_file": weights_file.FILE,
        "table": table,
        "state": state,
        "rehearsal": rehearsal,
        "flags": flags,
        "stack": -(-stack // 512) * 512,
        "traits": not target.is_portable and stand_in.traits_in_c("bfloat16" in table.dtypes),
    }
    files = _library(kernels, plans, context) | _self_test(subject, interface, context)
    ops = sorted({op for plan in plans for op in plan.flat.ops})
    held = tuple(dtype for dtype in dtypes.NAMES if dtype in table.dtypes)
    return ModelProject(dict(sorted(files.items())), name, ops, held)


def _name_problem(name: str) -> str | None:
    is_taken = name.lower() in _TAKEN
    return "C or CMake has that name already" if is_taken else namespace_problem(name)


def _state(subject: Subject, memory: Memory, weights: Weights) -> list[_StatePiece]:
    pieces, count = [], subject.port_count
    for tensor, first, offset in zip(
        subject.body.inputs[count:], subject.inputs[count:], memory.state, strict=True
    ):
        raw = np.ascontiguousarray(first).reshape(-1).view(np.uint8)
        start = weights.add(raw) if raw.any() else -1
        pieces.append(_StatePiece(tensor.name, offset, raw.size, start))
    return pieces


def _library(kernels: Kernels, plans: Sequence[Plan], context: dict[str, Any]) -> Files:
    name, weights, table = context["name"], context["weights"], context["table"]
    # An op's own kernel may convert through any dtype, and so may the self-test.
    has_ops = any(may_refuse(step) for plan in plans for step in plan.steps)
    held = {*table.dtypes, "int32", "float32", "float64", *(dtypes.NAMES if has_ops else ())}
    files = kernels.files() | {
        f"include/{name}.h": render("model/header.h.j2", **context),
        "src/config.h": render(
            "model/config.h.j2",
            prefix=name,
            dtypes=[dtypes.macro(dtype) for dtype in dtypes.NAMES if dtype in held],
            makes_up=has_ops,
            externals=kernels.externals(),
            **context,
        ),
        "src/model.c": render("model/model.c.j2", **context),
        "src/steps.c": render("model/steps.c.j2", **context),
    }
    compiled = sorted(path for path in files if path.endswith(".c"))
    return files | {
        "src/weights.c": render("model/weights.c.j2", lines=weights.lines(), **context),
        weights_file.FILE: weights.content,
        "CMakeLists.txt": render("model/CMakeLists.txt.j2", compiled=compiled, **context),
        "README.md": render(
            "model/README.md.j2",
            machine=platform.machine(),
            refuses_late=any(map(_refuses_late, plans)),
            **context,
        ),
    }


def _refuses_late(plan: Plan) -> bool:
    """Whether a rule on data can fail once an input or the state has been written for good."""
    has_written, inputs = False, set(plan.flat.inputs)
    for step in plan.steps[: plan.flat.end]:
        if not isinstance(step, Launch):
            continue
        if has_written and any(each.plan.left_out_rules for each in step.node.steps):
            return True
        if step.node not in plan.flat.undoing:
            has_written |= any(plan.flat.home(x.buffer) in inputs for _, x in written_by(step))
    return False


def _self_test(subject: Subject, interface: Interface, context: dict[str, Any]) -> Files:
    example = Blob(16)
    given = {
        port.name: np.ascontiguousarray(array)
        for port, array in zip(interface.ports, subject.inputs[: subject.port_count], strict=False)
    }
    starts = {name: example.add(array) for name, array in given.items()}
    sizes = {name: array.nbytes for name, array in given.items()}
    files = {f"test/{n}": (FOLDER / "model" / n).read_bytes() for n in ("selftest.c", "stack.h")}
    files["test/selftest.h"] = render("model/selftest.h.j2", **context)
    files["test/example.c"] = render(
        "model/example.c.j2", lines=example.lines(), starts=starts, sizes=sizes, **context
    )
    return files | ({"test/example.c.bin": bytes(example.content)} if example.is_large else {})
