"""`opforge cache`: what the cache holds, and clearing it."""

from __future__ import annotations

from typing import Annotated, Literal

import typer

import opforge
from opforge.core.spelling import counted, format_megabytes

from .options import Json
from .output import print_json, print_table, say


def cache(
    action: Annotated[
        Literal["show", "clear"], typer.Argument(metavar="[show|clear]", help="What to do.")
    ] = "show",
    as_json: Json = False,
) -> None:
    """Show what the cache holds, or clear it. Only what opforge wrote is removed."""
    found = opforge.cache(clear=action == "clear")
    (folder, limit, held, removed), total = found, found.bytes
    freed = sum(removed)
    if as_json:
        kinds = {kind: {"entries": len(sizes), "bytes": sum(sizes)} for kind, sizes in held.items()}
        report = {"folder": folder, "limit_bytes": limit, "bytes": total, "kinds": kinds}
        print_json(report | ({"removed_bytes": freed} if action == "clear" else {}))
    elif action == "clear":
        say(f"removed {counted(len(removed), 'item')}, {format_megabytes(freed)}, from {folder}")
        if kept := sum(map(len, held.values())):
            say(f"kept {counted(kept, 'item')} in use by a running process")
    else:
        say(f"{folder}: {format_megabytes(total)} of at most {format_megabytes(limit)}")
        rows = [[kind, str(len(s)), format_megabytes(sum(s))] for kind, s in held.items() if s]
        print_table(rows, header=False, indent=2)
