"""The schema and the Python checks."""

from __future__ import annotations

from ..model import Fold
from ..rules import ir
from ..rules.printing import INDENT, PythonPrinter
from .base import Target
from .records import source_of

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
        "python_schema": source_of,
        "python_text": repr,
    },
)
