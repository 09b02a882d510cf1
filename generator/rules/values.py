"""Conversions between the values of the rule language, and choices among them."""

from __future__ import annotations

from collections.abc import Callable

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from . import ir, lists
from .builder import Builder
from .lists import Maybe, Seq, Stored, Value, kind_of, unwrapped
from .primitives import apply

NUMBERS = (Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.SCALAR)
LISTS = (Kind.INTS, Kind.TENSORS, Kind.FLOATS)
_NOUNS = {
    Kind.BOOL: "a condition",
    Kind.INT: "an integer",
    Kind.FLOAT: "a float",
    Kind.SCALAR: "a Scalar",
    Kind.STR: "a string",
    Kind.DTYPE: "a dtype",
    Kind.INTS: "a list of integers",
    Kind.TENSOR: "a tensor",
    Kind.TENSORS: "a list of tensors",
    Kind.FLOATS: "a list of floats",
}
_CONVERSIONS = {
    (Kind.BOOL, Kind.INT): ("bool_to_int",),
    (Kind.BOOL, Kind.FLOAT): ("bool_to_int", "int_to_float"),
    (Kind.INT, Kind.FLOAT): ("int_to_float",),
    (Kind.SCALAR, Kind.FLOAT): ("scalar_to_float",),
    (Kind.BOOL, Kind.SCALAR): ("bool_to_scalar",),
    (Kind.INT, Kind.SCALAR): ("int_to_scalar",),
    (Kind.FLOAT, Kind.SCALAR): ("float_to_scalar",),
}
_ADVICE: dict[tuple[Kind | None, Kind], str] = {
    (Kind.TENSOR, Kind.INTS): (
        "; use its .shape, or a view such as slice(t, dim, start, count, step)"
    ),
    (Kind.TENSOR, Kind.DTYPE): "; use its .dtype",
    (Kind.INT, Kind.INTS): "; put it in [ ]",
    (Kind.STR, Kind.DTYPE): "; write one such as f32, with no quotes",
    (Kind.DTYPE, Kind.INTS): "; a shape comes before a dtype",
    (Kind.FLOAT, Kind.INT): "; divide with //, or round with floor() or ceil()",
    (Kind.SCALAR, Kind.INT): "; use int()",
}


def noun(value: Value) -> str:
    if isinstance(value, Maybe):
        return f"{noun(value.value)} that may be None (test it with 'is None', or use default())"
    if isinstance(value, Seq):
        return "a list"
    if isinstance(value, tuple):
        return "a tuple"
    return "None" if value is None else _NOUNS[value.kind]


def wrap(expr: ir.Expr, per_dim: bool = True) -> Value:
    return Stored(expr, per_dim and expr.kind is Kind.INTS) if expr.kind in LISTS else expr


def as_list(value: Value) -> Seq:
    if not isinstance(value, Seq):
        raise Mistake(f"expected a list, but this is {noun(value)}{_advice(value, Kind.INTS)}")
    return value


def as_expr(builder: Builder, value: Value) -> ir.Expr:
    if isinstance(value, Seq):
        return lists.stored(builder, value)
    if not isinstance(value, ir.Expr):
        raise Mistake(f"cannot use {noun(value)} here")
    return value


def convert(builder: Builder, value: Value, kind: Kind) -> ir.Expr:
    if isinstance(value, ir.Expr) or (isinstance(value, Seq) and kind in LISTS):
        expr = as_expr(builder, value)
        if expr.kind is kind:
            return expr
        if expr == ir.Const(None, Kind.INTS) and kind in LISTS:
            return ir.Const(None, kind)
        if isinstance(expr, ir.Const) and expr.kind is Kind.INT and kind is Kind.FLOAT:
            return ir.Const(float(expr.value or 0), kind)
        if (expr.kind, kind) in _CONVERSIONS:
            for step in _CONVERSIONS[expr.kind, kind]:
                expr = apply(step, expr)
            return expr
        value = expr
    raise Mistake(f"expected {_NOUNS[kind]}, but this is {noun(value)}{_advice(value, kind)}")


def _advice(value: Value, wanted: Kind) -> str:
    given = kind_of(value)
    if wanted is Kind.BOOL and given is not Kind.TENSOR:
        return "; compare it with something, as in 'n > 0'"
    return _ADVICE.get((given, wanted), "")


def named(builder: Builder, name: str, value: Value) -> Value:
    """`value`, computed once where it can be."""
    if isinstance(value, Maybe):
        return Maybe(value.present, named(builder, name, value.value))
    if isinstance(value, Stored):
        return Stored(builder.let(name, value.expr), value.per_dim)
    if isinstance(value, Seq) and value.per_dim and lists.holds_ints(builder, value):
        return Stored(builder.let(name, lists.stored(builder, value, name)))
    return builder.let(name, value) if isinstance(value, ir.Expr) else value


def choose(
    builder: Builder,
    condition: ir.Expr,
    first: Callable[[], Value],
    second: Callable[[], Value],
    hint: str,
) -> Value:
    """Evaluates only the arm that the condition picks."""
    name = builder.reserve(hint)
    flag_name = builder.reserve(f"{hint}_given")
    blocks: list[list[ir.Statement]] = []
    arms: list[Value] = []
    for arm in (first, second):
        with builder.block() as block:
            arms.append(arm())
        blocks.append(block)
    optional = any(arm is None or isinstance(arm, Maybe) for arm in arms)
    inner = [unwrapped(arm) for arm in arms]
    kind = _common_kind(inner)
    per_dim = all(arm.per_dim for arm in inner if isinstance(arm, Seq))
    needs_storage = any(isinstance(arm, Seq) and lists.borrowed(arm) is None for arm in inner)
    if not (optional or needs_storage or any(blocks)):
        builder.release(name)
        builder.release(flag_name)
        picked = apply("choose", condition, *(convert(builder, arm, kind) for arm in inner))
        return wrap(picked, per_dim)

    result = builder.claim(name, kind, owned=kind in (Kind.INTS, Kind.TENSOR))
    builder.emit(ir.Let(result, ir.Const(None, kind)))
    flag = builder.claim(flag_name, Kind.BOOL)
    if optional:
        builder.emit(ir.Let(flag, ir.FALSE))
    for block, whole, value in zip(blocks, arms, inner, strict=True):
        if value is None:
            continue
        with builder.block(resume=block):
            if kind is Kind.INTS:
                lists.append_all(builder, result, as_list(value))
            else:
                builder.emit(ir.Assign(result, convert(builder, value, kind)))
            if optional:
                builder.emit(
                    ir.Assign(flag, whole.present if isinstance(whole, Maybe) else ir.TRUE)
                )
    builder.emit(ir.If(condition, tuple(blocks[0]), tuple(blocks[1])))
    return Maybe(flag, wrap(result)) if optional else wrap(result)


def _common_kind(arms: list[Value]) -> Kind:
    kinds = set()
    for arm in arms:
        if isinstance(arm, Seq):
            kinds.add(arm.expr.kind if isinstance(arm, Stored) else Kind.INTS)
        elif isinstance(arm, ir.Expr):
            kinds.add(arm.kind)
    if len(kinds) == 1 or (kinds and (kinds <= set(NUMBERS) or kinds <= set(LISTS))):
        return max(kinds, key=(*Kind,).index)
    raise Mistake(f"one choice is {noun(arms[0])}, but the other is {noun(arms[1])}")
