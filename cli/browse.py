"""`opforge list` and `opforge show`. They run none of a registry's code, and need no compiler."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput, Unsupported, did_you_mean
from opforge.core.quoting import printable
from opforge.core.spelling import counted, format_megabytes

from .options import Json, OpName, Patterns, Registry, complete_among, open_ops
from .output import has_colour, print_json, print_table, say

if TYPE_CHECKING:
    from opforge.api.browsing import Coverage, OpSummary
    from opforge.api.surveying import Survey

_MOST_NAMED = 5
_LANGUAGES = {
    "python": "python",
    "steps": "python",
    "c": "c",
    "glsl": "glsl",
    "texture": "glsl",
    "triton": "python",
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
    """List the ops, the backends that have each, and how much of Core ATen each backend covers.

    `show` says why a backend lacks an op.
    """
    if markdown and (needed_by or as_json):
        raise BadInput(f"give one of --markdown and {'--for' if needed_by else '--json'}")
    ops = open_ops(registry)
    if needed_by:
        survey = ops.survey(needed_by, patterns or None)
        if as_json:
            fields = {"ops": survey.ops, "missing": survey.missing, "lacks": survey.lacks}
            print_json({"program": needed_by, **fields})
        else:
            _print_survey(survey)
        if survey.problem:
            raise Unsupported(survey.problem)
    elif markdown:
        from opforge.api.op_reference import reference_page

        sys.stdout.write(printable(reference_page(ops, patterns or None)))
    elif as_json:
        listed = {"ops": [each._asdict() for each in ops.list_ops(patterns or None)]}
        print_json(listed if patterns else {**listed, "core_aten": ops.coverage()._asdict()})
    else:
        _print_list(ops.list_ops(patterns or None))
        if not patterns:
            _print_coverage(ops.coverage())


def _print_list(ops: list[OpSummary]) -> None:
    from opforge.runner.backends import BACKENDS

    def mark(op: OpSummary, backend: str) -> str:
        if backend in op.unsupported:
            return "-"
        return "xfail" if backend in op.expected_failures else "yes"

    rows = [
        [op.name.removeprefix("aten::"), op.family, *(mark(op, b) for b in BACKENDS), op.doc]
        for op in ops
    ]
    print_table([["op", "family", *BACKENDS, "doc"], *rows])


def _print_coverage(coverage: Coverage) -> None:
    total, rows = len(coverage.ops), []
    for backend, lacking in coverage.lacking.items():
        named = ", ".join(name.removeprefix("aten::") for name in lacking[:_MOST_NAMED])
        more = f" and {len(lacking) - _MOST_NAMED} more" * (len(lacking) > _MOST_NAMED)
        rows.append([backend, f"{total - len(lacking)} of {total}", named + more])
    say()
    print_table([["backend", f"Core ATen {coverage.torch_release}", "lacks"], *rows])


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
    """Show an op's schema, its rules, its gradient and its generated source."""
    op = open_ops(registry).show(name)
    files = {each: op.sources[each] for each in _LANGUAGES if each in op.sources}
    if target is not None:
        if target not in files:
            known = f"it has {', '.join(files)}{did_you_mean(target.lower(), files)}"
            raise BadInput(
                f"{op.summary.name.partition('::')[2]} has no target '{target}'; {known}"
            )
        files = {target: files[target]}
    texts = {each: path.read_text(encoding="utf-8") for each, path in files.items()}

    if as_json:
        sources = {each: {"path": files[each], "text": texts[each]} for each in files}
        entry = {"registry": op.registry, "entry": op.entry}
        entry |= {"gradient": op.gradient, "why_no_gradient": op.why_no_gradient}
        print_json({**op.summary._asdict(), **entry, "sources": sources})
    elif target is not None:
        _print_source(texts[target], _LANGUAGES.get(target, "text"))
    else:
        summary = op.summary
        say((summary.schema, "bold"))
        if summary.doc:
            say(summary.doc.strip())
        say(f"family: {summary.family}; backends: {', '.join(summary.backends)}")
        for backend, why in summary.unsupported.items():
            say(f"not on {backend}: {why}")
        for backend, reasons in summary.expected_failures.items():
            say(f"known to fail on {backend}: {'; '.join(reasons)}")
        if op.overloads:
            say(f"other overloads: {', '.join(op.overloads)}")
        if op.why_no_gradient:
            say(f"no gradient: {op.why_no_gradient}")
        _print_section(f"entry: {op.registry}", op.entry, "yaml")
        if op.gradient:
            _print_section("gradient", op.gradient, "yaml")
        for each, path in files.items():
            _print_section(f"{each}: {path}", texts[each], _LANGUAGES.get(each, "text"))


def _print_survey(survey: Survey) -> None:
    ops, backends, weights = survey.ops, list(survey.lacks), survey.weight_bytes
    rows = [
        [
            op["name"].removeprefix("aten::"),
            str(op["count"]),
            ",".join(op["dtypes"]),
            *("yes" if backend in op["backends"] else "-" for backend in backends),
        ]
        for op in ops
    ]
    print_table([["op", "calls", "dtypes", *backends], *rows])
    total = f"{counted(sum(op['count'] for op in ops), 'call')} of {counted(len(ops), 'op')}"
    say()
    say(f"{survey.signature}: {total}", f", {format_megabytes(weights)} of weights" * bool(weights))
    for backend in backends:
        by_reason: dict[str, list[str]] = {}
        for op in ops:
            if not op["missing"] and (why := op["unsupported"].get(backend)):
                by_reason.setdefault(why, []).append(op["name"].removeprefix("aten::"))
        for why, names in by_reason.items():
            say((f"{backend} lacks", "bold"), f" {', '.join(names)}: {why}")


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
