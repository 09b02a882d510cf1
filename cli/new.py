"""`opforge new`: a starter entry and its reference, which pass as they are."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opforge.api import generating
from opforge.core.quoting import shell_line
from opforge.generator.registry.keys import FAMILIES

from .options import Json, complete_among
from .output import print_json, say


def new(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The op's name, such as softcap or acme::softcap.")
    ],
    family: Annotated[
        str,
        typer.Option(
            "--family",
            "-f",
            metavar="NAME",
            help=f"What kind of op to start from: {', '.join(FAMILIES)}.",
            autocompletion=complete_among(FAMILIES),
        ),
    ] = "map",
    registry: Annotated[
        Path, typer.Option("--registry", metavar="FILE", help="The registry to make, or to add to.")
    ] = generating.DEFAULT_REGISTRY,
    as_json: Json = False,
) -> None:
    """Start an op of your own: an entry and a NumPy reference that pass, for you to edit."""
    started = generating.new(name, family=family, registry=registry)
    backends = "cpu,portable" if family == "own" else "all"
    commands = [
        shell_line(["opforge", *words, "--registry", str(registry)])
        for words in (
            ["run", started.name, *started.words],
            ["check", started.name],
            ["check", started.name, "--backend", backends],
            ["export", "--to", "c", "--ops", started.name, "-o", "exported"],
        )
    ]
    if as_json:
        files = {"created": started.created, "changed": started.changed}
        print_json({"name": started.name, "registry": registry, **files, "next": commands})
        return
    for verb, paths in ("created", started.created), ("changed", started.changed):
        for path in paths:
            say(f"{verb}  {path}")
    say(
        (started.name, "bold"), " works as it is. Make its entry and its reference yours, and then:"
    )
    for command in commands:
        say(f"  {command}")
