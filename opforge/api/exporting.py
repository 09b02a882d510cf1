"""`export`: chosen ops or a whole model, as a project that builds without opforge."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

from opforge.checker.arguments.calls import read_call
from opforge.core.errors import BadInput
from opforge.core.graph import program_of_call
from opforge.core.spelling import option
from opforge.exporter import CPUS, TARGETS, Files, exported_project
from opforge.exporter.destination import write
from opforge.exporter.selection import Example, select
from opforge.runner.catalog import Catalog

from . import parameters
from .observer import SILENT, Observer
from .parameters import Dtypes, Names, PathLike

_USUAL_THREADS = 16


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
    is_model: bool = False  # a whole one, and not only its kernels


def export(
    catalog: Catalog,
    /,
    subject: Names | PathLike | None = None,
    *,
    to: str,
    output: PathLike,
    needed_by: PathLike | None = None,
    ops: Names | None = None,
    dtypes: Dtypes = None,
    calls: Names | None = None,
    namespace: str | None = None,
    tuned: bool = False,
    target: str | None = None,
    threads: int | None = None,
    observer: Observer = SILENT,
) -> Exported:
    """Writes a model or ops to the folder `output`, for "c", "torch", "executorch" or "vulkan".

    A `subject` that is a model or a program becomes a whole C library, which may be `tuned` for a
    `target` CPU and at most so many `threads`. For the other targets, or as `needed_by`, it gives
    just the kernels that it needs. Otherwise `subject` is names or globs, as `ops` is. With none of
    these, it exports the registry's own ops, or all. For Vulkan, `calls` such as "mm 8x4 4x2" are
    recorded. Files that the user wrote or edited are never replaced.
    """
    parameters.require_among("to", to, TARGETS)
    folder = parameters.path_of("output", output)
    path = parameters.program_path(subject)
    if path and needed_by is not None:
        raise BadInput(f"give a model or {option('needed_by', '--for')}, not both")
    if path and to == "c":
        for_ops = {option("ops"): ops, option("dtypes"): dtypes, option("calls", "--call"): calls}
        parameters.refuse_given(for_ops, "is for exporting ops, not a whole model")
        return _whole_model(catalog, path, folder, namespace, tuned, target, threads)
    for_models = {option("target"): target, option("threads"): threads}
    parameters.refuse_given(for_models, "is for exporting a whole model as C")
    if calls and to != "vulkan":
        wrong = option('calls is for to="vulkan"', "--call is for --to vulkan")
        raise BadInput(f"{wrong}; kernels for {to} take any shapes, so use {option('ops')}")
    patterns = parameters.names_of("ops", ops)
    examples = [_example(catalog, call) for call in parameters.names_of("calls", calls)]
    if not path:
        patterns += parameters.names_of("subject", subject)
    if path := path or parameters.path_or_none("needed_by", needed_by):
        from opforge.checker.arguments.programs import Prepared, open_with_inputs

        # Another runtime will call every op of the graph, but Vulkan replays what we record.
        no_fold = to != "vulkan"
        prepared, inputs = open_with_inputs(path, catalog, None, no_fold, 0, observer.note)
        if not isinstance(prepared, Prepared) and to == "vulkan":
            raise prepared.flow.refusal()
        called = prepared.folded if isinstance(prepared, Prepared) else prepared.listed
        examples.append(Example(called, inputs))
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
    names = [name for name in map(selection.name_of, selection.ops) if name not in left_out]
    return _written(files, to, folder, selection.name, names, selection.dtypes, notes)


def _whole_model(
    catalog: Catalog,
    path: Path,
    folder: Path,
    namespace: str | None,
    tuned: bool,
    target: str | None,
    threads: int | None,
) -> Exported:
    from opforge.exporter.model.project import export_model
    from opforge.exporter.model.targets import PORTABLE, TUNED_TARGETS

    if tuned or target is not None:
        parameters.require_among("target", target := target or CPUS[0], CPUS)
        threads = _USUAL_THREADS if threads is None else threads
        parameters.require_integer("threads", threads, 1, parameters.MOST_JOBS)
    else:
        why = f"needs {option('tuned')}, as portable code runs on one thread"
        parameters.refuse_given({option("threads"): threads}, why)
    notes: list[str] = []
    chosen = TUNED_TARGETS[target] if target else PORTABLE
    namespace = None if namespace is None else str(namespace)
    made = export_model(path, catalog, namespace, chosen, threads or 1, notes.append)
    done = _written(made.files, "c", folder, made.name, made.ops, made.dtypes, notes)
    return done._replace(is_model=True)


def _written(
    files: Files,
    to: str,
    folder: Path,
    name: str,
    ops: list[str],
    dtypes: tuple[str, ...],
    notes: list[str],
) -> Exported:
    changes = write(files, folder)
    notes += [
        f"{name} is no longer exported, but was edited, so it stays" for name in changes.abandoned
    ]
    return Exported(to, folder, name, ops, dtypes, notes=notes, **vars(changes))


def _example(catalog: Catalog, call: str) -> Example:
    try:
        name, *words = shlex.split(call)
    except ValueError:
        wanted = "must be an op and its arguments: 'mm 8x4 4x2'"
        raise BadInput(f"{option('calls', '--call')} {call!r} {wanted}") from None
    op, arguments = read_call(catalog, name, words, seed=0)
    op.plan(arguments)
    return Example(*program_of_call(op, arguments))
