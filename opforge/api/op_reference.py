"""The op reference, as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from opforge.core import dtypes
from opforge.core.op import OpDef
from opforge.runner.backends import BACKENDS
from opforge.runner.catalog import Catalog

from .browsing import list_ops
from .parameters import Names, names_of

_INTRODUCTION = """\
# Ops

Generated from the registry by `opforge list --markdown`. Do not edit.

A call must meet its parameters' types and the op's rules, which also give the results' shapes and
dtypes. A backend that has an op may still lack a dtype or a size, and then says so.
"""
_GROUPS = {
    "integers": dtypes.INTEGERS,
    "floats": dtypes.FLOATS,
    "complex": dtypes.COMPLEX,
    "float8": dtypes.FLOAT8,
}


def reference_page(catalog: Catalog, patterns: Names | None = None) -> str:
    ops = catalog.select(names_of("ops", patterns))
    lacking = [each.unsupported for each in list_ops(catalog, patterns)]
    families: dict[str, list[str]] = {}
    for op in sorted(ops, key=_title):
        link = f"[`{_title(op)}`](#{re.sub(r'[.:]', '', _title(op).lower())})"
        families.setdefault(op.schema.family, []).append(link)
    lines = [_INTRODUCTION, "| Family | Ops |", "|---|---|"]
    lines += [
        f"| `{name}` ({len(links)}) | {' '.join(links)} |" for name, links in families.items()
    ]
    for op, reasons in sorted(zip(ops, lacking, strict=True), key=lambda pair: _title(pair[0])):
        lines += _section(op, reasons)
    return "\n".join(lines) + "\n"


def _title(op: OpDef) -> str:
    return op.schema.name.removeprefix("aten::")


def _section(op: OpDef, lacking: Mapping[str, str]) -> Iterator[str]:
    schema = op.schema
    code = f"{schema}\n\n{schema.rules}"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    yield from ("", f"## {_title(op)}", "")
    yield from (schema.doc, "") if schema.doc else ()
    yield from (f"{fence}python", code, fence, "")
    takers: dict[tuple[str, ...], list[str]] = {}
    for param in schema.params:
        if param.dtypes:
            takers.setdefault(param.dtypes, []).append(f"`{param.name}`")
    for allowed, names in takers.items():
        yield f"- {', '.join(names)}: {_spelled(allowed)}"
    yield f"- On {', '.join(name for name in BACKENDS if name not in lacking)}"
    yield from (f"- Not on {backend}: {why}" for backend, why in lacking.items())


def _spelled(allowed: tuple[str, ...]) -> str:
    def group_of(dtype: str) -> str:
        whole = (
            name for name, group in _GROUPS.items() if dtype in group and {*group} <= {*allowed}
        )
        return next(whole, dtype)

    return ", ".join(dict.fromkeys(map(group_of, allowed)))
