"""`opforge export`: chosen ops as a project that builds without opforge."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput, did_you_mean
from opforge.core.spelling import counted
from opforge.exporter import TARGETS, exported_project

from .options import Json, Registry, complete_among, complete_op, dtype_names, open_catalog
from .output import note, print_json, say

if TYPE_CHECKING:
    from opforge.exporter.selection import Example
    from opforge.runner.catalog import Catalog


def export(
    to: Annotated[
        str,
        typer.Option(
            metavar="TARGET", help=f"{', '.join(TARGETS)}.", autocompletion=complete_among(TARGETS)
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")
    ],
    ops: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B",
            help="Names or globs. By default, the ops of --registry, or else all.",
            autocompletion=complete_op,
        ),
    ] = None,
    needed_by: Annotated[
        Path | None,
        typer.Option("--for", metavar="MODEL", help="Just what this model or program needs."),
    ] = None,
    dtypes: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Such as float32,int64. By default, all."),
    ] = None,
    calls: Annotated[
        list[str] | None,
        typer.Option(
            "--call", metavar="'OP ARGS'", help="For vulkan: a call to record, as for `run`."
        ),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Replaces the ops' own, such as `aten`.")
    ] = None,
    tuned: Annotated[
        bool,
        typer.Option(
            "--tuned",
            help="Build the vector code by default, not the portable. "
            "For vulkan, use optional features.",
        ),
    ] = False,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Write ops as a project that builds without opforge. Your own files are never replaced.

    \b
      opforge export --to c --ops add.Tensor,mm --dtypes float32 -o kernels
      opforge export --to c --for model.pt2 -o kernels
      opforge export --to torch --registry my_ops.yaml -o my_package
      opforge export --to vulkan --call 'mm 128x768 768x768' -o shaders
    """
    from opforge.exporter.destination import write
    from opforge.exporter.selection import select

    if to not in TARGETS:
        hint = did_you_mean(to.lower(), TARGETS)
        raise BadInput(f"--to is '{to}', but must be one of {', '.join(TARGETS)}{hint}")
    notes: list[str] = []
    if calls and to != "vulkan":
        raise BadInput(f"--call is for --to vulkan; kernels for {to} take any shapes, so use --ops")
    catalog = open_catalog(registry)
    examples = [_example(catalog, call) for call in calls or []]
    if needed_by:
        from opforge.exporter.selection import Example

        from .programs import prepare_with_inputs

        # Another runtime will call every op of the graph, but Vulkan replays what we record.
        prepared, inputs = prepare_with_inputs(needed_by, catalog, [], to != "vulkan", seed=0)
        examples.append(Example(prepared.folded, inputs))
    selection = select(
        catalog,
        _items("--ops", ops),
        dtype_names("--dtypes", _items("--dtypes", dtypes)),
        examples=examples,
        namespace=namespace,
        tuned=tuned,
        note=notes.append,
    )
    files, left_out = exported_project(to, selection, notes.append)
    changes = write(files, output)
    exported = [name for name in map(selection.name_of, selection.ops) if name not in left_out]
    notes += [
        f"{name} is no longer exported, but was edited, so it stays" for name in changes.abandoned
    ]
    if as_json:
        chosen = {"name": selection.name, "ops": exported, "dtypes": selection.dtypes}
        print_json({"to": to, "folder": output, **chosen, **vars(changes), "notes": notes})
        return
    for line in notes:
        note(line)
    counts = {
        "written": changes.written,
        "unchanged": changes.unchanged,
        "removed": changes.removed,
    }
    tally = ", ".join(f"{len(names)} {what}" for what, names in counts.items() if names)
    say(f"Exported {counted(len(exported), 'op')} as {selection.name} (files: {tally}).")
    say(f"{output / 'README.md'} says how to use them.")


def _example(catalog: Catalog, call: str) -> Example:
    from opforge.checker.arguments.calls import read_call
    from opforge.core.graph import program_of_call
    from opforge.exporter.selection import Example

    try:
        name, *words = shlex.split(call)
    except ValueError:
        raise BadInput(f"--call {call!r} must be an op and its arguments: 'mm 8x4 4x2'") from None
    op, arguments = read_call(catalog, name, words, seed=0)
    op.plan(arguments)
    return Example(*program_of_call(op, arguments))


def _items(option: str, given: list[str] | None) -> list[str]:
    items = [item for word in given or [] for item in word.replace(",", " ").split()]
    if given and not items:
        raise BadInput(f"{option} is empty; leave it out to export all")
    return items
