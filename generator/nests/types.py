"""Types an expression from its leaves. What has only integers for operands is an integer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from opforge.core.errors import Mistake
from opforge.core.expr import (
    BIT_OPERATORS,
    FLOAT_FUNCTIONS,
    TESTS,
    Apply,
    Element,
    Expr,
    Number,
    Reduce,
)
from opforge.core.nest import FROM_BITS, ONE, TO_BITS, ZERO, integer, is_integer, is_truth

from ..formulas.facts import ROUNDINGS

_KEEP_WHOLE = ("add", "sub", "mul", "neg", "abs", "min", "max", "mod", "fmod")
TRUTH, INTEGER, REAL = range(3)  # each can hold those before it


def kind_of(node: Expr) -> int:
    return TRUTH if is_truth(node) else INTEGER if is_integer(node) else REAL


def typed(node: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """`node` is as the formula reader makes it, with no types."""
    if isinstance(node, Number):
        is_whole = isinstance(node.value, int) and -(2**63) <= node.value < 2**63
        return Number(node.value if is_whole else float(node.value), is_whole)
    if not isinstance(node, Apply):
        return leaf(node)
    return applied(node.name, [typed(arg, leaf) for arg in node.args])


def applied(name: str, args: Sequence[Expr]) -> Expr:
    first = args[0]
    match name:
        case "and" | "or" | "not":
            return Apply(name, tuple(args))
        case "number" | "int":
            return as_integer(first)
        case "float":
            return as_real(first)
        case _ if name.startswith(TO_BITS):
            return Apply(name, (as_real(first),), True)
        case _ if name.startswith(FROM_BITS):
            if not is_integer(first):
                raise Mistake("from_bits takes an integer; declare its tensor as Integer or u8")
            return Apply(name, (first,))
    tests, numbers = (args[:1], args[1:]) if name == "select" else ((), args)
    is_whole_power = name != "pow" or (isinstance(args[1], Number) and args[1].value >= 0)
    needs_reals = name in (*FLOAT_FUNCTIONS, "div", "isnan", "isinf") or not is_whole_power
    if all(map(is_integer, numbers)) and not needs_reals:
        return first if name in ROUNDINGS else integer(name, *args)
    if name in BIT_OPERATORS:
        cause = "& | ^ ~ << >> work on integers, not floats"
        raise Mistake(f"{cause}; declare the tensor as Integer, or write int(...)")
    return Apply(name, (*tests, *map(as_real, numbers)))


def as_real(node: Expr) -> Expr:
    match node:
        case Number(value, True):
            return Number(value)
        case Apply("select", (test, Number(1), Number(0)), True):
            return Apply("number", (test,))
    if is_truth(node):
        return as_real(as_integer(node))
    return Apply("real", (node,)) if is_integer(node) else node


def as_integer(node: Expr) -> Expr:
    if is_truth(node):
        return Apply("select", (node, ONE, ZERO), True)
    return node if is_integer(node) else Apply("int", (node,), True)


def is_whole(node: Expr, temporaries: Collection[str]) -> bool:
    """Whether it has no fraction, given that those temporaries have none."""
    match node:
        case Apply("select", (_, *args)):
            return all(is_whole(arg, temporaries) for arg in args)
        case Apply(name, args, False) if name in _KEEP_WHOLE:
            return all(is_whole(arg, temporaries) for arg in args)
        case Apply(name, _, False):
            return name in (*ROUNDINGS, *TESTS, "floor_div", "sign", "real", "number")
        case Reduce(_, _, value, False):
            return is_whole(value, temporaries)
        case Element(name, _, False):
            return name in temporaries
        case Number(value):
            return float(value).is_integer()
    return is_integer(node)
