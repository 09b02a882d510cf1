"""Prints a schema or a body as the Python that makes it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from opforge.core import dtypes
from opforge.core.body import Body
from opforge.core.expr import Formula, Output
from opforge.core.nest import Check, Nest, Store, Sweep
from opforge.core.schema import Kind, Param, Schema

from ..rules.printing import INDENT, python_literal

_DTYPE_SETS = {
    dtypes.ALL: "ALL",
    dtypes.ALL[1:]: "ALL[1:]",
    dtypes.FLOATS: "FLOATS",
    dtypes.CONVERTIBLE: "CONVERTIBLE",
}
_PREFIXES = {Formula.__module__: "f.", Nest.__module__: "nest."}  # as generated files import them


def source_of(value: object) -> str:
    if isinstance(value, Kind):
        return f"Kind.{value.name}"
    if isinstance(value, tuple):
        return f"({', '.join(map(source_of, value))}{',' * (len(value) == 1)})"
    return _record(value) if is_dataclass(value) else python_literal(value)


def _record(record: Any) -> str:
    """Without the fields that have their defaults. A large record has a field to a line."""
    is_large = isinstance(record, Schema | Body | Formula | Nest | Store | Check | Sweep)
    is_schema = isinstance(record, Schema | Param)
    given = []
    for field in fields(record):
        value = getattr(record, field.name)
        if not field.compare or value == field.default:
            continue
        text = _in_lines(value) if is_large else source_of(value)
        if isinstance(record, Formula) and field.name == "steps":
            text = "STEPS"
        if isinstance(record, Formula) and field.name == "outputs":
            text = f"({_lines(_output(record, each) for each in value)})"
        if field.name == "dtypes" and value in _DTYPE_SETS:
            text = f"rt.dtypes.{_DTYPE_SETS[value]}"
        is_named = is_large or is_schema or field.default is not MISSING
        given.append(f"{field.name}={text}" if is_named else text)
    name = _PREFIXES.get(type(record).__module__, "") + type(record).__name__
    return f"{name}({_lines(given) if is_large else ', '.join(given)})"


def _output(formula: Formula, output: Output) -> str:
    return f"f.Output(STEPS[{formula.steps.index(output.step)}], {source_of(output.tensor)})"


def steps_source(formula: Formula) -> str:
    """What the name STEPS must hold where the formula is printed."""
    return _in_lines(formula.steps)


def _in_lines(value: object) -> str:
    """A long text or a list of records, a line or a record at a time."""
    if isinstance(value, str) and "\n" in value:
        return f"({_lines(map(repr, value.splitlines(keepends=True)), end='')})"
    if isinstance(value, tuple) and value and not isinstance(value[0], str):
        return f"({_lines(map(source_of, value))})"
    return source_of(value)


def _lines(items: Iterable[str], end: str = ",") -> str:
    text = "".join(f"\n{item}{end}" for item in items)
    return text and text.replace("\n", f"\n{INDENT}") + "\n"
