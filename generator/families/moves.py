"""The copy, gather and scatter families."""

from __future__ import annotations

import ast

from opforge.core.errors import SourceError
from opforge.core.plan import COMBINES
from opforge.core.schema import Kind

from ..model import Kernel
from ..rules import ir, lists, values
from ..rules.expressions import located
from ..rules.lists import Seq, Value
from ..rules.primitives import apply, minus
from .base import Family


def analyze_copy(family: Family) -> Kernel:
    if not family.entry.family_fields:
        return Kernel()
    builder = family.builder

    def tensors(value: Value) -> Value:
        values.convert(
            builder, value.example(builder) if isinstance(value, Seq) else value, Kind.TENSOR
        )
        return value

    sources, targets = family.field("from", tensors), family.field("to", tensors)
    if isinstance(sources, Seq) != isinstance(targets, Seq):
        raise family.error("'from' and 'to' must be two tensors, or two lists of tensors")

    def each_pair(primitive: str) -> None:
        def visit(pair: Value) -> None:
            assert isinstance(pair, tuple)
            sides = [values.convert(builder, side, Kind.TENSOR) for side in pair]
            if primitive == "plan_copy":
                family.require_real(zip(("the source", "the target"), sides, strict=True))
            family.do(primitive, *sides)

        if isinstance(sources, Seq) and isinstance(targets, Seq):
            lists.zipped(builder, [sources, targets]).each(builder, visit)
        else:
            visit((sources, targets))

    if isinstance(sources, Seq) and isinstance(targets, Seq):
        given, wanted = sources.length(builder), targets.length(builder)
        if given != wanted:
            differ = apply("!=", given, wanted)
            builder.refuse_if(differ, "cannot copy ", given, " tensors into ", wanted)
    each_pair("plan_copy")
    with builder.block() as copies:
        each_pair("copy")
    return Kernel(copies=tuple(copies))


def analyze_gather(family: Family) -> Kernel:
    kinds = {"from": Kind.TENSOR, "dim": Kind.INT, "index": Kind.TENSOR, "to": Kind.TENSOR}
    given = {key: family.typed(key, kind) for key, kind in kinds.items()}
    family.do("require_gather", *given.values())
    _require_in_range(family, given["index"], given["from"], given["dim"], used_by=given["to"])
    return Kernel(tuple(given.items()))


def analyze_scatter(family: Family) -> Kernel:
    keys = ("onto", "from", "dim", "index", "to")
    given = {key: family.typed(key, Kind.INT if key == "dim" else Kind.TENSOR) for key in keys}
    combine = _combine(family)
    reducer = "set" if combine == ir.integer(COMBINES.index("set")) else "combine"
    family.require_new("to", given["to"])
    family.do("require_broadcast", ir.text("onto"), given["onto"], apply("shape", given["to"]))
    family.do("require_scatter", *(given[key] for key in keys[1:]))
    if reducer != "set":
        family.compute_in(lambda: apply("dtype", given["to"]))
    _require_in_range(family, given["index"], given["to"], given["dim"], used_by=given["index"])
    return Kernel((*given.items(), ("combine", combine)), reducer=reducer)


def _combine(family: Family) -> ir.Expr:
    """A position in COMBINES. A conditional may choose among those that compute."""
    snippet = family.entry.family_fields.get("combine")
    if snippet is None or snippet.text == "set":
        return ir.integer(COMBINES.index("set"))

    def numbered(node: ast.expr) -> ast.expr:
        match node:
            case ast.IfExp(test, then, otherwise):
                return ast.copy_location(ast.IfExp(test, numbered(then), numbered(otherwise)), node)
            case ast.Name(name) if name in COMBINES[1:]:
                return ast.copy_location(ast.Constant(COMBINES.index(name)), node)
        cause = "'combine' is set, or else add, mul, max, min or a conditional that chooses one"
        raise SourceError(snippet.locate(), cause)

    node, scope = numbered(snippet.expression()), family.rules.scope.within(snippet)
    with located(scope, node):
        return family.builder.let("combine", family.rules.typed(node, scope, Kind.INT))


def _require_in_range(
    family: Family, index: ir.Expr, indexed: ir.Expr, dim: ir.Expr, used_by: ir.Expr
) -> None:
    builder, zero = family.builder, ir.integer(0)
    # The entry's own rule, if it has one, comes first and has the better words.
    with builder.block() as check, builder.when(apply(">", apply("numel", used_by), zero)):
        size = builder.let("size", apply("int_at", apply("shape", indexed), dim))
        data = lists.Data(index, zero, apply("numel", index))
        culprit = builder.declare("culprit", data.first_outside(zero, minus(size, ir.integer(1))))
        found, value = apply(">=", culprit, zero), data.at(builder, culprit, trusted=True)
        builder.refuse_if(found, "the index ", value, " is outside a dim of size ", size)
    family.rules.data_rules += tuple(check)
