"""`export`: chosen ops as a project that builds without opforge."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

from opforge.checker.arguments.calls import read_call
from opforge.core.errors import BadInput
from opforge.core.graph import program_of_call
from opforge.core.spelling import option
from opforge.exporter import TARGETS, exported_project
from opforge.exporter.destination import write
from opforge.exporter.selection import Example, select
from opforge.runner.catalog import Catalog

from . import parameters
from .observer import SILENT, Observer
from .parameters import Dtypes, Names, PathLike


class Exported(NamedTuple):
    to: str
    folder: Path
    name: str  # of the library or the package
    ops: list[str]
    dtypes: tuple[str, ...]
    written: tuple[str, ...]  # files, relative to the folder
    unchanged: tuple[str, ...]
    removed: tuple[str, ...]
    abandoned: tuple[str, ...]  # no longer exported, but edited, so left in place
    notes: list[str]


def export(
    catalog: Catalog,
    /,
    subject: Names | PathLike | None = None,
    *,
    to: str,
    output: PathLike,
    ops: Names | None = None,
    dtypes: Dtypes = None,
    calls: Names | None = None,
    namespace: str | None = None,
    tuned: bool = False,
    observer: Observer = SILENT,
) -> Exported:
    """Writes ops to the folder `output`, for "c", "torch", "executorch" or "vulkan".

    `subject` is a model or a program, for just the kernels that it needs; or else names or globs,
    as `ops` is. With neither, it exports the registry's own ops, or all. For Vulkan, `calls` such
    as "mm 8x4 4x2" are recorded. Files that the user wrote or edited are never replaced.
    """
    parameters.require_among("to", to, TARGETS)
    folder = parameters.path_of("output", output)
    if calls and to != "vulkan":
        wrong = option('calls is for to="vulkan"', "--call is for --to vulkan")
        raise BadInput(f"{wrong}; kernels for {to} take any shapes, so use {option('ops')}")
    patterns = parameters.names_of("ops", ops)
    examples = [_example(catalog, call) for call in parameters.names_of("calls", calls)]
    if path := parameters.program_path(subject):
        from opforge.checker.arguments.programs import prepare_with_inputs

        # Another runtime will call every op of the graph, but Vulkan replays what we record.
        no_fold = to != "vulkan"
        prepared, inputs = prepare_with_inputs(path, catalog, None, no_fold, 0, observer.note)
        examples.append(Example(prepared.folded, inputs))
    else:
        patterns += parameters.names_of("subject", subject)
    notes: list[str] = []
    selection = select(
        catalog,
        patterns,
        parameters.dtype_names(option("dtypes"), dtypes),
        examples=examples,
        namespace=None if namespace is None else str(namespace),
        tuned=tuned,
        note=notes.append,
    )
    files, left_out = exported_project(to, selection, notes.append)
    changes = write(files, folder)
    names = [name for name in map(selection.name_of, selection.ops) if name not in left_out]
    notes += [
        f"{name} is no longer exported, but was edited, so it stays" for name in changes.abandoned
    ]
    return Exported(
        to, folder, selection.name, names, selection.dtypes, notes=notes, **vars(changes)
    )


def _example(catalog: Catalog, call: str) -> Example:
    try:
        name, *words = shlex.split(call)
    except ValueError:
        wanted = "must be an op and its arguments: 'mm 8x4 4x2'"
        raise BadInput(f"{option('calls', '--call')} {call!r} {wanted}") from None
    op, arguments = read_call(catalog, name, words, seed=0)
    op.plan(arguments)
    return Example(*program_of_call(op, arguments))
