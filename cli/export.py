"""`opforge export`: chosen ops as a project that builds without opforge."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opforge.core.errors import BadInput
from opforge.core.spelling import counted
from opforge.exporter import TARGETS

from .options import Json, Registry, complete_among, complete_op, open_ops
from .output import Terminal, note, print_json, say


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
    done = open_ops(registry).export(
        needed_by,
        to=to,
        output=output,
        ops=_items("--ops", ops),
        dtypes=_items("--dtypes", dtypes),
        calls=calls or None,
        namespace=namespace,
        tuned=tuned,
        observer=Terminal(),
    )
    if as_json:
        print_json(done._asdict())
        return
    for line in done.notes:
        note(line)
    counts = {"written": done.written, "unchanged": done.unchanged, "removed": done.removed}
    tally = ", ".join(f"{len(names)} {what}" for what, names in counts.items() if names)
    say(f"Exported {counted(len(done.ops), 'op')} as {done.name} (files: {tally}).")
    say(f"{output / 'README.md'} says how to use them.")


def _items(option: str, given: list[str] | None) -> list[str] | None:
    items = [item for word in given or [] for item in word.replace(",", " ").split()]
    if given and not items:
        raise BadInput(f"{option} is empty; leave it out to export all")
    return items or None
