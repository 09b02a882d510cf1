"""Recognises the scan that is a plain running sum."""

from __future__ import annotations

import ast

from opforge.core.schema import Kind

from ..model import Kernel
from ..nests.lines import Line
from ..nests.tensors import Tensors
from ..rules import ir, values
from ..rules.possible_dtypes import FLOATS, PossibleDtypes
from ..rules.primitives import apply
from .base import Family


def running_sum(
    family: Family, over: ast.expr, start: list[Line], steps: list[Line], end: list[Line]
) -> Kernel | None:
    """The plain running sum of one tensor has a kernel of its own on every backend, which works on
    many steps at once and keeps a float32 total in float64. It takes each term in the result's
    dtype, as `torch.cumsum` does."""
    texts = [(ast.unparse(line.target), ast.unparse(line.value)) for line in (*start, *steps)]
    rules, fields = family.rules, family.entry.family_fields
    match texts, steps:
        case [(state, "0"), _, (out, copied)], [Line(value=ast.BinOp(a, ast.Add(), b)) as step, _]:
            terms = {ast.unparse(a), ast.unparse(b)} - {state}
        case _:
            return None
    is_plain = len(terms) == 1 and state == step.name == copied and not (step.blocks or end)
    if not is_plain or "reverse" in fields:
        return None
    source, target = (rules.scope.values.get(name) for name in (min(terms), out))
    result = rules.result_seen_through(target)
    if not (
        isinstance(source, ir.Expr) and source.kind is Kind.TENSOR and isinstance(target, ir.Expr)
    ):
        return None
    if len(rules.results) != 1 or result is None or not result.is_row_major:
        return None
    if not _may_convert_terms(family, source, target, out):
        return None
    tensors, scope = Tensors(rules, str), rules.scope.within(fields["over"])
    shape = f"{out}.shape if {out}.rank > 0 else [1]"
    texts_by_key = {
        "out": f"reshape({out}, {shape})",
        "source": f"expand({min(terms)}, {shape})",
        "dim": f"axis({ast.unparse(over)}, {out}.rank)",
    }
    if tensors.root_of(source) not in rules.params:
        return None
    given = [(key, tensors.rule(text, over, scope, key)) for key, text in texts_by_key.items()]
    family.compute_in(lambda: apply("dtype", target))
    return Kernel(tuple((k, values.as_expr(family.builder, v)) for k, v in given), routine="cumsum")


def _may_convert_terms(family: Family, source: ir.Expr, target: ir.Expr, out: str) -> bool:
    if "compute" in family.entry.fields:
        return family.entry.fields["compute"].text == f"{out}.dtype"
    terms, totals = map(PossibleDtypes(family.rules), (source, target))
    return (terms | totals) <= FLOATS or (terms.isdisjoint(FLOATS) and totals <= {"int32", "int64"})
