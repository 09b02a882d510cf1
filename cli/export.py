"""`opforge export`: chosen ops as a project that builds without opforge."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..generator.errors import BadInput, did_you_mean
from ..runner.exporting import TARGETS, exported_files
from .options import Json, Registry, complete_op, open_catalog
from .output import counted, note, print_json, say


def _complete_target(incomplete: str) -> list[str]:
    return [name for name in TARGETS if name.startswith(incomplete)]


def export(
    to: Annotated[
        str,
        typer.Option(
            metavar="TARGET", help=f"{', '.join(TARGETS)}.", autocompletion=_complete_target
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
    dtypes: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Such as float32,int64. By default, all."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Replaces `aten` in exported names.")
    ] = None,
    tuned: Annotated[
        bool, typer.Option("--tuned", help="Build the vector code by default, not the portable.")
    ] = False,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Write ops as a project that builds without opforge. Your own files are never replaced.

    \b
      opforge export --to c --ops add.Tensor,mm --dtypes float32 -o kernels
      opforge export --to torch --registry my_ops.yaml -o my_package
    """
    from ..runner.exporting.destination import write
    from ..runner.exporting.selection import select

    if to not in TARGETS:
        hint = did_you_mean(to.lower(), TARGETS)
        raise BadInput(f"--to is '{to}', but must be one of {', '.join(TARGETS)}{hint}")
    notes: list[str] = []
    selection = select(
        open_catalog(registry),
        _items("--ops", ops),
        [_dtype_name(word) for word in _items("--dtypes", dtypes)],
        namespace=namespace,
        tuned=tuned,
        note=notes.append,
    )
    changes = write(exported_files(to, selection, notes.append), output)
    notes += [
        f"{name} is no longer exported, but was edited, so it stays" for name in changes.abandoned
    ]
    if as_json:
        names = [selection.name_of(op) for op in selection.ops]
        chosen = {"name": selection.name, "ops": names, "dtypes": selection.dtypes}
        print_json({"to": to, "folder": output, **chosen, **vars(changes), "notes": notes})
        return
    for line in notes:
        note(line)
    counts = {
        "written": changes.written,
        "unchanged": changes.unchanged,
        "removed": changes.removed,
    }
    files = ", ".join(f"{len(names)} {what}" for what, names in counts.items() if names)
    say(f"Exported {counted(len(selection.ops), 'op')} as {selection.name} (files: {files}).")
    say(f"{output / 'README.md'} says how to use them.")


def _items(option: str, given: list[str] | None) -> list[str]:
    items = [item for word in given or [] for item in word.replace(",", " ").split()]
    if given and not items:
        raise BadInput(f"{option} is empty; leave it out to export all")
    return items


def _dtype_name(word: str) -> str:
    from .word_values import Misread, read_dtype

    try:
        return read_dtype(word).name
    except Misread as error:
        raise BadInput(f"--dtypes: {error}") from None
