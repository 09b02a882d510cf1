"""`opforge list` and `opforge show`. They run none of a registry's code, and need no compiler."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opforge.core.errors import BadInput, did_you_mean

from .options import Json, OpName, Patterns, Registry, complete_among, open_catalog
from .output import has_colour, print_json, print_table, printable, say

if TYPE_CHECKING:
    from opforge.core.op import OpDef

_LANGUAGES = {
    "python": "python",
    "c": "c",
    "glsl": "glsl",
    "texture": "glsl",
    "tosa": "python",
    "stablehlo": "python",
    "tests": "python",
}


def list_ops(
    patterns: Patterns = None,
    needed_by: Annotated[
        Path | None,
        typer.Option(
            "--for", metavar="MODEL", help="Those of a model or program, with counts and dtypes."
        ),
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a reference page: schemas, dtypes and rules.")
    ] = False,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """List the ops, and the backends that have each. `show` says why one does not."""
    from opforge.runner.backends import BACKENDS

    if needed_by:
        from .model_ops import list_needs

        if markdown:
            raise BadInput("give one of --markdown and --for")
        list_needs(needed_by, patterns or [], open_catalog(registry), as_json)
        return
    ops = open_catalog(registry).select(patterns or [])
    summaries = [_summary(op) for op in ops]
    if markdown:
        from .op_reference import reference_page

        if as_json:
            raise BadInput("give one of --markdown and --json")
        sys.stdout.write(
            printable(reference_page(ops, [each["unsupported"] for each in summaries]))
        )
        return
    if as_json:
        print_json({"ops": summaries})
        return

    def mark(summary: dict[str, Any], backend: str) -> str:
        if backend in summary["unsupported"]:
            return "-"
        return "xfail" if backend in summary["expected_failures"] else "yes"

    rows = [
        [
            each["name"].removeprefix("aten::"),
            each["family"],
            *(mark(each, b) for b in BACKENDS),
            each["doc"],
        ]
        for each in summaries
    ]
    print_table([["op", "family", *BACKENDS, "doc"], *rows])


def show(
    name: OpName,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            "-t",
            metavar="NAME",
            help=f"Print only the generated source for one of: {', '.join(_LANGUAGES)}.",
            autocompletion=complete_among(_LANGUAGES),
        ),
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Show an op's schema, its rules and its generated source."""
    from opforge.checker.cases.hints import entry_with_hint

    catalog = open_catalog(registry)
    op = catalog.op(name)
    paths = op.sources()
    paths["tosa"] = paths["stablehlo"] = paths["mlir"]  # one lowering serves both dialects
    files = {each: paths[each] for each in _LANGUAGES if each in paths}
    if target is not None:
        if target not in files:
            known = f"it has {', '.join(files)}{did_you_mean(target.lower(), files)}"
            raise BadInput(f"{op.schema.short_name} has no target '{target}'; {known}")
        files = {target: files[target]}
    texts = {each: path.read_text(encoding="utf-8") for each, path in files.items()}

    if as_json:
        sources = {each: {"path": files[each], "text": texts[each]} for each in files}
        entry = {"registry": op.registry, "entry": entry_with_hint(op)}
        print_json({**_summary(op), **entry, "sources": sources})
    elif target is not None:
        _print_source(texts[target], _LANGUAGES.get(target, "text"))
    else:
        say((str(op.schema), "bold"))
        if op.schema.doc:
            say(op.schema.doc.strip())
        summary = _summary(op)
        say(f"family: {op.schema.family}; backends: {', '.join(summary['backends'])}")
        for backend, why in summary["unsupported"].items():
            say(f"not on {backend}: {why}")
        for backend, reasons in summary["expected_failures"].items():
            say(f"known to fail on {backend}: {'; '.join(reasons)}")
        overloads = catalog.overloads(op.schema.name.partition(".")[0])
        if others := [other.schema.name for other in overloads if other is not op]:
            say(f"other overloads: {', '.join(others)}")
        _print_section(f"entry: {op.registry}", entry_with_hint(op), "yaml")
        for each, path in files.items():
            _print_section(f"{each}: {path}", texts[each], _LANGUAGES.get(each, "text"))


def _summary(op: OpDef) -> dict[str, Any]:
    from opforge.checker.runs.expected_failures import expected_failures
    from opforge.runner.backends import BACKENDS, get_backend

    schema = op.schema
    unsupported = {name: why for name in BACKENDS if (why := get_backend(name).lacks(op))}
    listed = {
        name: [e.reason for e in expected_failures(op.registry, name) if e.names(schema.name)]
        for name in BACKENDS
    }
    return {
        "name": schema.name,
        "schema": str(schema),
        "family": schema.family,
        "backends": [name for name in BACKENDS if name not in unsupported],
        "unsupported": unsupported,
        "expected_failures": {name: reasons for name, reasons in listed.items() if reasons},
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
