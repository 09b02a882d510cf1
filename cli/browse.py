"""`opforge list` and `opforge show`. They run none of a registry's code, and need no compiler."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ..generator.errors import BadInput, did_you_mean
from .options import Json, OpName, Patterns, Registry, open_catalog
from .output import has_colour, print_json, print_table, printable, say

if TYPE_CHECKING:
    from ..runner.op import Op

_LANGUAGES = {"python": "python", "c": "c", "tests": "python"}  # of each target


def list_ops(patterns: Patterns = None, registry: Registry = None, as_json: Json = False) -> None:
    """List the ops, with their families and the backends that can run them."""
    ops = open_catalog(registry).select(patterns or [])
    if as_json:
        print_json({"ops": [_summary(op) for op in ops]})
        return
    rows = [
        [
            op.schema.name.removeprefix("aten::"),
            op.schema.family,
            ",".join(_backends(op)),
            op.schema.doc.strip().partition("\n")[0],
        ]
        for op in ops
    ]
    print_table([["op", "family", "backends", "doc"], *rows])


def _complete_target(incomplete: str) -> list[str]:
    return [target for target in _LANGUAGES if target.startswith(incomplete)]


def show(
    name: OpName,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            "-t",
            metavar="NAME",
            help=f"Print only the generated source for one of: {', '.join(_LANGUAGES)}.",
            autocompletion=_complete_target,
        ),
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Show an op's schema, its rules and its generated source."""
    catalog = open_catalog(registry)
    op = catalog.op(name)
    files = op.sources()
    if target is not None:
        if target not in files:
            known = f"it has {', '.join(files)}{did_you_mean(target.lower(), files)}"
            raise BadInput(f"{op.schema.short_name} has no target '{target}'; {known}")
        files = {target: files[target]}
    texts = {each: path.read_text(encoding="utf-8") for each, path in files.items()}

    if as_json:
        sources = {each: {"path": files[each], "text": texts[each]} for each in files}
        entry = {"registry": op.registry, "entry": op.schema.entry}
        print_json({**_summary(op), **entry, "sources": sources})
    elif target is not None:
        _print_source(texts[target], _LANGUAGES.get(target, "text"))
    else:
        say((str(op.schema), "bold"))
        if op.schema.doc:
            say(op.schema.doc.strip())
        say(f"family: {op.schema.family}; backends: {', '.join(_backends(op))}")
        overloads = catalog.overloads(op.schema.name.partition(".")[0])
        if others := [other.schema.name for other in overloads if other is not op]:
            say(f"other overloads: {', '.join(others)}")
        _print_section(f"entry: {op.registry}", op.schema.entry, "yaml")
        for each, path in files.items():
            _print_section(f"{each}: {path}", texts[each], _LANGUAGES.get(each, "text"))


def _backends(op: Op) -> list[str]:
    from ..runner.backends import BACKENDS
    from ..runner.backends.reference import has_reference

    return [name for name in BACKENDS if name != "reference" or has_reference(op)]


def _summary(op: Op) -> dict[str, object]:
    schema = op.schema
    return {
        "name": schema.name,
        "schema": str(schema),
        "family": schema.family,
        "backends": _backends(op),
        "doc": schema.doc,
    }


def _print_section(title: str, text: str, language: str) -> None:
    say()
    say((f"--- {title}", "bold"))
    _print_source(text, language)


def _print_source(text: str, language: str) -> None:
    text = printable(text.rstrip("\n"))
    if not has_colour(sys.stdout):
        say(text)
        return

    from rich.console import Console
    from rich.syntax import Syntax

    coloured = Syntax(text, language, theme="ansi_dark").highlight(text)
    Console(soft_wrap=True).print(coloured, end="")
