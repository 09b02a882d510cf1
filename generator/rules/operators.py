"""Arithmetic and comparison in rules. Integers are checked int64, and divide as Python's do."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from opforge.core.errors import Mistake
from opforge.core.schema import Kind

from . import ir, lists
from .builder import Builder
from .lists import Computed, Joined, Literal, Maybe, Seq, Value, is_a, kind_of
from .primitives import apply, either, negate
from .values import NUMBERS, as_list, convert, noun

_ON_INTEGERS: dict[type[ast.operator], tuple[str, Callable[[int, int], int]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("subtract", operator.sub),
    ast.Mult: ("multiply", operator.mul),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("modulo", operator.mod),
}
_ON_FLOATS: dict[type[ast.operator], str] = {
    ast.Add: "float+",
    ast.Sub: "float-",
    ast.Mult: "float*",
    ast.Div: "float/",
}
_SIGNS: dict[type[ast.cmpop], str] = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


def whole_number(value: int) -> ir.Const:
    if not -(2**63) <= value < 2**63:
        raise Mistake("this number does not fit int64 (a limit)")
    return ir.integer(value)


def _are_integers(*values: Value) -> bool:
    return all(kind_of(value) in (Kind.BOOL, Kind.INT) for value in values)


def arithmetic(builder: Builder, sign: ast.operator, left: Value, right: Value) -> Value:
    match sign, left, right:
        case ast.Add(), Seq(), Seq():
            return Joined((as_list(left), as_list(right)))
        case ast.Mult(), Literal((item,)), _:
            count = apply("max", convert(builder, right, Kind.INT), ir.integer(0))
            return Computed(count, lambda index, trusted: item, per_dim=True)
        case ast.Pow(), ir.Const(int(base)), ir.Const(int(power)) if power >= 0:
            return whole_number(base ** min(power, 64 + power % 2))
    if _are_integers(left, right) and type(sign) in _ON_INTEGERS:
        name, fold = _ON_INTEGERS[type(sign)]
        match left, right:
            case ir.Const(int(a)), ir.Const(int(b)) if b != 0:
                return whole_number(fold(a, b))
        return apply(name, convert(builder, left, Kind.INT), convert(builder, right, Kind.INT))
    if kind_of(left) in NUMBERS and kind_of(right) in NUMBERS and type(sign) in _ON_FLOATS:
        operands = (convert(builder, side, Kind.FLOAT) for side in (left, right))
        return apply(_ON_FLOATS[type(sign)], *operands)
    cause = f"this operator does not apply to {noun(left)} and {noun(right)}"
    raise Mistake(cause + _advice(left, right, "; in rules, numbers have + - * / // and %"))


def _advice(left: Value, right: Value, for_numbers: str = "") -> str:
    if left is None or right is None:
        return "; write 'is None'"
    kinds = {kind_of(left), kind_of(right)}
    if Kind.TENSOR in kinds:
        return "; rules see a tensor's .shape and .dtype, and only the formula sees its elements"
    if kinds == {Kind.DTYPE, Kind.STR}:
        return "; write a dtype such as f32, with no quotes"
    if isinstance(left, Seq) != isinstance(right, Seq):
        return "; put a lone number in [ ], or use len()"
    return for_numbers if kinds <= {*NUMBERS} else ""


def minus_sign(builder: Builder, value: Value) -> Value:
    match value:
        case ir.Const(float(number)):
            return ir.Const(-number, Kind.FLOAT)
        case _ if kind_of(value) is Kind.SCALAR:
            return apply("negate_scalar", convert(builder, value, Kind.SCALAR))
    return arithmetic(builder, ast.Sub(), ir.integer(0), value)


def compare(builder: Builder, test: ast.cmpop, left: Value, right: Value) -> ir.Expr:
    match test:
        case ast.Is() | ast.IsNot():
            if right is not None:
                raise Mistake("'is' only compares with None")
            given: ir.Expr = ir.Const(left is not None, Kind.BOOL)
            if isinstance(left, Maybe):
                given = left.present
            elif is_a(left, Kind.TENSOR):  # from a list with holes
                given = apply("present", left)
            return given if isinstance(test, ast.IsNot) else negate(given)
        case ast.In() | ast.NotIn():
            found = _contains(builder, as_list(right), left)
            return found if isinstance(test, ast.In) else negate(found)
    sign = _SIGNS[type(test)]
    if kind_of(left) in NUMBERS and kind_of(right) in NUMBERS:
        kind = Kind.INT if _are_integers(left, right) else Kind.FLOAT
        return apply(sign, convert(builder, left, kind), convert(builder, right, kind))
    if sign in ("==", "!="):
        same = _equal(builder, left, right)
        return same if sign == "==" else negate(same)
    raise Mistake(f"cannot order {noun(left)} and {noun(right)}{_advice(left, right)}")


def _equal(builder: Builder, left: Value, right: Value) -> ir.Expr:
    if isinstance(left, Maybe) and not isinstance(right, Maybe):
        return apply("and", left.present, compare(builder, ast.Eq(), left.value, right))
    if isinstance(left, Seq) and isinstance(right, Seq):
        return apply("same_ints", *(convert(builder, side, Kind.INTS) for side in (left, right)))
    kind = kind_of(left)
    if kind in (Kind.STR, Kind.DTYPE) and kind_of(right) is kind:
        sides = (convert(builder, side, kind) for side in (left, right))
        return apply("same_text" if kind is Kind.STR else "==", *sides)
    raise Mistake(f"cannot compare {noun(left)} with {noun(right)}{_advice(left, right)}")


def _contains(builder: Builder, seq: Seq, wanted: Value) -> ir.Expr:
    if not isinstance(seq, Literal):
        return apply("contains", lists.stored(builder, seq), convert(builder, wanted, Kind.INT))
    found: ir.Expr = ir.FALSE
    for item in seq.items:
        found = either(found, compare(builder, ast.Eq(), wanted, item))
    return found
