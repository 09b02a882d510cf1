"""The window family. Its windows are listed by rules, one axis at a time."""

from __future__ import annotations

import ast

from opforge.core.errors import SourceError
from opforge.core.schema import Kind

from ..model import Kernel
from ..rules import ir, values
from ..rules.primitives import apply, minus, negate
from .base import Family

_REDUCERS = {"SUM": "sum", "MAX": "max", "MIN": "min"}
_FORMS = "'out = t', 'out = SUM(t)', or 'out = MAX(t)' or MIN, with perhaps 'where = ARGMAX(t)'"
_ONE = ir.integer(1)


def analyze_window(family: Family) -> Kernel:
    fields, builder = family.entry.family_fields, family.builder
    reducer, source, target, positions = _read_formula(family)
    for key in {"pick": ("count", "step", "weight", "divisor"), "sum": ()}.get(
        reducer, ("weight", "divisor")
    ):
        if key in fields:
            raise SourceError(fields[key].locate(), f"'{key}' does not apply to this formula")
    axes, weighted = family.typed("axes", Kind.INT), "weight" in fields
    family.do("plan_windows", source, target, axes)
    if positions:
        family.require_int64("the result of positions", positions)
        family.require_shape("the result of positions", positions, apply("shape", target))
    dtype = family.compute_in(lambda: apply("dtype", target))
    if weighted:
        not_float = negate(apply("is_float", dtype))
        builder.refuse_if(not_float, "taps with weights need a float dtype, not ", dtype)

    def size_of(axis: ir.Expr) -> ir.Expr:
        return apply("int_at", apply("shape", target), minus(axis, axes))

    def value(key: str, kind: Kind, **positions: ir.Expr) -> ir.Expr:
        if key not in fields:
            return values.convert(builder, _ONE, kind)
        scope = family.rules.scope.within(fields[key])
        for name, position in positions.items():
            scope = scope.bind(name, position)
        return builder.let(key, family.rules.typed(fields[key].expression(), scope, kind))

    filled = apply(">", apply("numel", target), ir.integer(0))
    if weighted:
        with builder.when(filled), builder.loop(axes) as a:
            family.do("plan_weights", size_of(a), value("count", Kind.INT, a=a))
    with (
        builder.block() as tables,
        builder.when(filled),
        builder.loop(axes) as a,
        builder.loop(size_of(a)) as o,
    ):
        start, step = (value(key, Kind.INT, a=a, o=o) for key in ("start", "step"))
        count = value("count", Kind.INT, a=a, **{} if weighted else {"o": o})
        family.do("add_window", a, start, count, step, value("divisor", Kind.FLOAT, a=a, o=o))
        if weighted:
            with builder.loop(count) as k:
                family.do("add_weight", a, value("weight", Kind.FLOAT, a=a, o=o, k=k))
    given = {
        "from": source,
        "to": target,
        "positions": positions or ir.Const(None, Kind.TENSOR),
        "axes": axes,
        "reducer": ir.text(reducer),
        "weighted": ir.Const(weighted, Kind.BOOL),
    }
    return Kernel(tuple(given.items()), reducer=reducer, tables=tuple(tables), weighted=weighted)


def _read_formula(family: Family) -> tuple[str, ir.Expr, ir.Expr, ir.Expr | None]:
    """The reducer, the source, the result, and the result that takes positions."""
    snippet = family.entry.family_fields["do"]
    scope = family.rules.scope.within(snippet)
    lines = []
    for node in snippet.parse().body:
        match node:
            case ast.Assign([ast.Name() as out], ast.Call(ast.Name(name), [ast.Name() as t], [])):
                pass
            case ast.Assign([ast.Name() as out], ast.Name() as t):
                name = ""
            case _:
                raise snippet.error(node, f"a window's formula is {_FORMS}")
        source, target = (family.rules.typed(side, scope, Kind.TENSOR) for side in (t, out))
        family.require_new(out.id, target)
        lines.append((name, source, target))
    match lines:
        case [(name, source, target)] if name in ("", *_REDUCERS):
            return _REDUCERS.get(name, "pick"), source, target, None
        case [("MAX" | "MIN" as name, source, target), (second, same, positions)] if (
            second == f"ARG{name}" and same == source and positions != target
        ):
            return _REDUCERS[name], source, target, positions
    raise SourceError(snippet.locate(), f"a window's formula is {_FORMS}")
