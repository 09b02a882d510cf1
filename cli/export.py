"""`opforge export`: chosen ops or a whole model, as a project that builds without opforge."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opforge.core.errors import BadInput
from opforge.core.spelling import counted
from opforge.exporter import CPUS, TARGETS

from .options import Json, Registry, complete_among, complete_op, open_ops
from .output import Terminal, note, print_json, say


def export(
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="[MODEL]", help="A .pt2 model or an .ops program, to export whole as C."
        ),
    ] = None,
    *,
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
        typer.Option("--for", metavar="MODEL", help="Just the kernels that a model needs."),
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
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CPU",
            help=f"What a whole model is tuned for: {', '.join(CPUS)}. By default, the first.",
            autocompletion=complete_among(CPUS),
        ),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most that a tuned model can run on. By default, 16."),
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Write ops or a whole model as a project that builds without opforge. Your own files are
    never replaced.

    \b
      opforge export model.pt2 --to c --namespace net -o net
      opforge export --to c --ops add.Tensor,mm --dtypes float32 -o kernels
      opforge export --to c --for model.pt2 -o kernels
      opforge export --to torch --registry my_ops.yaml -o my_package
      opforge export --to vulkan --call 'mm 128x768 768x768' -o shaders
    """
    done = open_ops(registry).export(
        model,
        needed_by=needed_by,
        to=to,
        output=output,
        ops=_items("--ops", ops),
        dtypes=_items("--dtypes", dtypes),
        calls=calls or None,
        namespace=namespace,
        tuned=tuned,
        target=target,
        threads=threads,
        observer=Terminal(),
    )
    if as_json:
        print_json(done._asdict())
        return
    for line in done.notes:
        note(line)
    counts = {"written": done.written, "unchanged": done.unchanged, "removed": done.removed}
    tally = ", ".join(f"{len(names)} {what}" for what, names in counts.items() if names)
    what = model if done.is_model else counted(len(done.ops), "op")
    say(f"Exported {what} as {done.name} (files: {tally}).")
    say(f"{output / 'README.md'} says how to use {'it' if done.is_model else 'them'}.")


def _items(option: str, given: list[str] | None) -> list[str] | None:
    items = [item for word in given or [] for item in word.replace(",", " ").split()]
    if given and not items:
        raise BadInput(f"{option} is empty; leave it out to export all")
    return items or None
