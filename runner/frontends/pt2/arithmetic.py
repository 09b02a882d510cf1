"""Arithmetic on dynamic sizes: the expressions in a graph, and its nodes that compute numbers.

PyTorch hands these expressions to `eval`. Here they are parsed, and interpreted from tables.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .archive import Damage

MOST_CHARACTERS = 20_000
MOST_DEPTH = 100
_MOST_BITS = 256


class Unknown(Exception):
    """It depends on a symbol that has no value, or on a function that is not known here."""


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > _MOST_BITS and base not in (-1, 0, 1):
        raise OverflowError("a power is too large")
    return base**exponent


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(lambda a, b: _bounded(function(a, b)), values)


def _bounded(number: Any) -> Any:
    if type(number) is int and number.bit_length() > _MOST_BITS:
        raise OverflowError("a size is too large")
    return number


_COMPARISONS = {
    "eq": ("Eq", "Equality"),
    "ne": ("NotEq", "Ne", "Unequality"),
    "lt": ("Lt", "StrictLessThan"),
    "le": ("LtE", "Le", "LessThan"),
    "gt": ("Gt", "StrictGreaterThan"),
    "ge": ("GtE", "Ge", "GreaterThan"),
}
# Each function, and its names: as a node's target, in SymPy, and in Python's syntax tree.
_NAMES: list[tuple[Callable[..., Any], str]] = [
    (_variadic(operator.add), "_operator.add Add"),
    (operator.sub, "_operator.sub Sub"),
    (_variadic(operator.mul), "_operator.mul Mul Mult"),
    (operator.floordiv, "_operator.floordiv FloorDiv CleanDiv"),
    (lambda a, b: -(-a // b), "CeilDiv"),
    (operator.truediv, "_operator.truediv Div Rational IntTrueDiv FloatTrueDiv"),
    (operator.mod, "_operator.mod Mod PythonMod"),
    (_power, "_operator.pow Pow PowByNatural FloatPow"),
    (lambda a, b: a * _power(2, b), "_operator.lshift LShift"),
    (operator.rshift, "_operator.rshift RShift"),
    (operator.neg, "_operator.neg USub"),
    (operator.pos, "_operator.pos UAdd Integer Identity"),
    (_variadic(operator.and_), "_operator.and_ BitAnd"),
    (_variadic(operator.or_), "_operator.or_ BitOr"),
    (lambda *values: all(values), "And"),
    (lambda *values: any(values), "Or"),
    (operator.not_, "torch.sym_not Not"),
    (max, "torch.sym_max Max max"),
    (min, "torch.sym_min Min min"),
    (abs, "Abs abs"),
    (float, "torch.sym_float ToFloat"),
    (math.trunc, "torch.sym_int math.trunc TruncToInt"),
    (math.floor, "math.floor floor FloorToInt"),
    (math.ceil, "math.ceil ceiling CeilToInt"),
    (round, "builtins.round round RoundToInt"),
    (math.sqrt, "torch._sym_sqrt torch.sym_sqrt math.sqrt OpaqueUnaryFn_sqrt"),
    (lambda condition, yes, no: yes if condition else no, "torch.sym_ite"),
    *((getattr(operator, n), f"_operator.{n} {' '.join(o)}") for n, o in _COMPARISONS.items()),
]
_FUNCTIONS = {name: function for function, names in _NAMES for name in names.split()}
NUMBER_OPS = frozenset(name for name in _FUNCTIONS if "." in name)


def calculate(function: str, *values: Any) -> Any:
    if any(isinstance(value, str | list) for value in values):
        raise TypeError(f"{function} takes only numbers")
    return _bounded(_FUNCTIONS[function](*values))


# A number, a symbol's name, or a function's name followed by its operands.
_Term = Any


@dataclass(frozen=True)
class Expression:
    term: _Term
    symbols: frozenset[str] = field(compare=False)

    def value(self, known: Mapping[str, Any]) -> Any:
        """Raises Unknown."""

        def evaluate(term: _Term) -> Any:
            if isinstance(term, tuple):
                return calculate(term[0], *map(evaluate, term[1:]))
            return known[term] if isinstance(term, str) else term

        try:
            return evaluate(self.term)
        except (KeyError, ArithmeticError, TypeError, ValueError) as error:
            raise Unknown(str(error)) from None


Size = int | Expression


def size_of(size: Size, known: Mapping[str, Any]) -> Any:
    return size.value(known) if isinstance(size, Expression) else size


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expression:
    """Of SymPy's `srepr`, such as `Mul(Integer(2), Symbol('s0'))`, or of Python, such as `2*s0`."""
    symbols: set[str] = set()

    def term(node: ast.expr, depth: int) -> _Term:
        if depth > MOST_DEPTH:
            raise Damage(f"a size is nested more than {MOST_DEPTH} deep (a limit)")
        operands: list[ast.expr]
        match node:
            case ast.Constant(int() | float() as number):
                return _bounded(number)
            case ast.Name(name) | ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                symbols.add(name)
                return name
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
                return float(digits)
            case ast.Call(ast.Name(function), operands, []):
                pass
            case ast.Call(ast.Attribute(ast.Name("math" | "torch" as owner), name), operands, []):
                function = f"{owner}.{name}"
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                function, operands = type(op).__name__, [left, right]
            case ast.Compare(left, [op, *more], [right, *rest]):
                pair, others = ast.Compare(left, [op], [right]), ast.Compare(right, more, rest)
                function, operands = "And", [pair, others]
            case ast.UnaryOp(sign, operand):
                function, operands = type(sign).__name__, [operand]
            case ast.BoolOp(joint, operands):
                function = type(joint).__name__
            case ast.IfExp(condition, yes, no):
                function, operands = "torch.sym_ite", [condition, yes, no]
            case ast.Tuple(operands):  # in a Piecewise
                function = "Tuple"
            case _:
                raise ValueError
        return (function, *(term(operand, depth + 1) for operand in operands))

    try:
        if len(text) > MOST_CHARACTERS:
            raise ValueError
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return Expression(term(tree.body, 0), frozenset(symbols))
    except (SyntaxError, ValueError, OverflowError, MemoryError, RecursionError):
        raise Damage(f"{text[:60]!r} is not an expression of sizes") from None
