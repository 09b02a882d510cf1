"""The schema and the Python checks."""

from __future__ import annotations

from dataclasses import MISSING, fields

from opforge.core import dtypes
from opforge.core.schema import Kind, Param, Schema

from ..model import Fold
from ..rules import ir
from ..rules.printing import INDENT, PythonPrinter
from .base import Target


def _schema_source(schema: Schema) -> str:
    lines = ["Schema("]
    for name, value in _set_fields(schema):
        if name == "params":
            params = (
                f"        Param({', '.join(f'{k}={_literal(v)}' for k, v in _set_fields(param))}),"
                for param in schema.params
            )
            lines += ["    params=(", *params, "    ),"]
        elif isinstance(value, str) and "\n" in value:
            pieces = (f"        {line!r}" for line in value.splitlines(keepends=True))
            lines += [f"    {name}=(", *pieces, "    ),"]
        else:
            lines.append(f"    {name}={value!r},")
    return "\n".join([*lines, ")"])


def _set_fields(record: Schema | Param) -> list[tuple[str, object]]:
    pairs = ((field, getattr(record, field.name)) for field in fields(record))
    return [(f.name, value) for f, value in pairs if f.default is MISSING or value is not f.default]


def _literal(value: object) -> str:
    if isinstance(value, Kind):
        return f"Kind.{value.name}"
    if isinstance(value, float) and abs(value) == float("inf"):
        return f"float('{value}')"
    named = {dtypes.ALL: "ALL", dtypes.ALL[1:]: "ALL[1:]", dtypes.FLOATS: "FLOATS"}
    return (
        f"rt.dtypes.{named[value]}" if isinstance(value, tuple) and value in named else repr(value)
    )


_PRINTER = PythonPrinter()


def _fold_source(fold: Fold) -> str:
    arguments = ", ".join(f"{name!r}: {_PRINTER.expr(value)}" for name, value in fold.arguments)
    rewrite = f"yield rt.Rewrite({fold.line}, {fold.op!r}, {{{arguments}}})"
    lines = [*_PRINTER.lines(fold.preparation), rewrite]
    if fold.condition != ir.TRUE:
        lines = [f"if {_PRINTER.expr(fold.condition)}:", *(INDENT + line for line in lines)]
    lines[:0] = _PRINTER.lines(fold.tests)
    if fold.maker:
        used = set(ir.read_by(fold.reads))
        lines[:0] = [f"{v.name} = made_[{name!r}]" for v, name in fold.maker.captures if v in used]
        found = f"made_by({_PRINTER.expr(fold.maker.tensor)}, {fold.maker.op!r})"
        lines = [f"if (made_ := {found}) is not None:", *(INDENT + line for line in lines)]
    return "\n".join(lines)


PYTHON = Target(
    files=lambda op: {f"python/{op.identifier}.py": "python/checks.py.j2"},
    filters={
        "python": _PRINTER.expr,
        "python_block": _PRINTER.block,
        "python_fold": _fold_source,
        "python_function": _PRINTER.function,
        "python_schema": _schema_source,
        "python_text": repr,
    },
)
