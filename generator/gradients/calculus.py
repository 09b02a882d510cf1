"""The chain rule over one expression, from its root down to its leaves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from opforge.core.expr import (
    ROUND_TO,
    Apply,
    Clause,
    Element,
    Expr,
    Load,
    Local,
    Number,
    Range,
    Reduce,
    parts_of,
)
from opforge.core.nest import FROM_BITS, TO_BITS, is_integer, is_truth

from .drafts import NoGradient

NOUGHT, UNIT = Number(0), Number(1)
_STEPWISE = ("floor", "ceil", "trunc", "round", "sign", "floor_div", "number", "real", "int")


def call(name: str, *args: Expr | float) -> Expr:
    """Without factors of 1 and double negations."""
    nodes = tuple(Number(arg) if isinstance(arg, int | float) else arg for arg in args)
    match name, nodes:
        case ("mul", (node, Number(1)) | (Number(1), node)) | ("div" | "pow", (node, Number(1))):
            return node
        case "neg", (Apply("neg", (node,)),):
            return node
        case "add", (a, Apply("neg", (b,), False)):
            return Apply("sub", (a, b))
        case "sub", (Number(a), Number(b)):
            return Number(a - b)
    return Apply(name, nodes)


def times(*factors: Expr | float) -> Expr:
    product: Expr = UNIT
    for factor in factors:
        product = call("mul", product, factor)
    return product


def total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: call("add", a, b), terms)


def _less_square(x: Expr) -> Expr:
    return times(call("sub", 1, x), call("add", 1, x))


# From a function's argument and its value, its derivative; for the second table, 1 over that.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "abs": lambda x, y: call("sign", x),
    "rsqrt": lambda x, y: times(-0.5, y, y, y),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: call("exp", x),
    "sin": lambda x, y: call("cos", x),
    "cos": lambda x, y: call("neg", call("sin", x)),
    "tan": lambda x, y: call("add", 1, times(y, y)),
    "asin": lambda x, y: call("rsqrt", _less_square(x)),
    "acos": lambda x, y: call("neg", call("rsqrt", _less_square(x))),
    "sinh": lambda x, y: call("cosh", x),
    "cosh": lambda x, y: call("sinh", x),
    "tanh": lambda x, y: _less_square(y),
    "erf": lambda x, y: times(2 / math.sqrt(math.pi), call("exp", call("neg", times(x, x)))),
    "asinh": lambda x, y: call("rsqrt", call("add", times(x, x), 1)),
    "acosh": lambda x, y: call("rsqrt", call("neg", _less_square(x))),
}
_RUNS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sqrt": lambda x, y: times(2, y),
    "log": lambda x, y: x,
    "log1p": lambda x, y: call("add", 1, x),
    "log2": lambda x, y: times(x, math.log(2)),
    "log10": lambda x, y: times(x, math.log(10)),
    "atan": lambda x, y: call("add", 1, times(x, x)),
    "atanh": lambda x, y: _less_square(x),
}


class Term(NamedTuple):
    """What a leaf's gradient gains, at each point of the clauses."""

    leaf: Expr
    value: Expr
    clauses: tuple[Clause, ...]

    @property
    def name(self) -> str:
        assert isinstance(self.leaf, Load | Local | Element)
        return self.leaf.name


# Reduces a value in the way of a reducer such as "sum", over the loop that is being differentiated.
Reducing = Callable[[str, Expr], Expr]


def share_of(reducer: str, x: Expr, y: Expr, seed: Expr, reduce: Reducing) -> Expr:
    """The gradient of one term `x` of a reduction whose value is `y`. Equal extremes share it."""
    if reducer == "sum":
        return seed
    if reducer in ("max", "min"):
        wins = call("or", call("eq", x, y), call("ne", x, x))
        return call("select", wins, call("div", seed, reduce("sum", call("number", wins))), 0)
    assert reducer == "prod"
    is_zero = call("eq", x, 0)
    zeros, rest = (
        reduce("sum", call("number", is_zero)),
        reduce("prod", call("select", is_zero, 1, x)),
    )
    alone = call("select", call("and", call("eq", zeros, 1), is_zero), rest, 0)
    return times(seed, call("select", call("eq", zeros, 0), call("div", rest, x), alone))


class ChainRule:
    def __init__(
        self,
        is_active: Callable[[Expr], bool],
        body: Iterable[Expr],
        behind: Callable[[Expr], Expr] = lambda node: node,
    ) -> None:
        """`is_active` says whether a leaf has a gradient, and `behind` what a name stands for."""
        self._is_active, self._behind = is_active, behind
        self._has_relus = not any(_may_smooth(part) for node in body for part in parts_of(node))
        self._in_arms: set[str] = set()  # the names that an arm reads, and those behind them

    def reaches(self, node: Expr) -> bool:
        """Whether any gradient passes through it."""
        match node:
            case Apply(name, (Apply(inner, (x,)),)) if _is_cast(name, inner):
                return self.reaches(x)
            case _ if is_truth(node) or is_integer(node):
                return False
            case Apply(name, args):
                return name not in _STEPWISE and any(map(self.reaches, args))
            case Reduce(_, _, value):
                return self.reaches(value)
        return not isinstance(node, Number) and self._is_active(node)

    def terms(
        self, name: str, value: Expr, seed: Expr, clauses: tuple[Clause, ...] = ()
    ) -> Iterator[Term]:
        """Of the line that gives `name` its value. Lines must come from the last to the first.

        Where the arms that read it are not taken its seed is 0, which must not meet its
        infinities. A sum of products is left as it is, so that its gradients are GEMMs."""
        is_in_arm = name in self._in_arms
        is_product = isinstance(value, Reduce) and getattr(value.value, "name", "") == "mul"
        for term in self._terms(value, seed, clauses):
            if is_in_arm or not all(isinstance(c, Range) for c in term.clauses[len(clauses) :]):
                self._in_arms.add(term.name)
            if is_in_arm and not is_product and term.value != seed:
                term = term._replace(value=call("select", call("eq", seed, 0), 0, term.value))
            yield term

    def _terms(self, node: Expr, seed: Expr, clauses: tuple[Clause, ...]) -> Iterator[Term]:
        """An arm that is not taken gets no term at all, so its infinities do no harm."""
        if not self.reaches(node):
            return
        match node:
            case Apply("select", (test, then, otherwise)):
                yield from self._terms(then, seed, (*clauses, test))
                yield from self._terms(otherwise, seed, (*clauses, call("not", test)))
            case Apply("max", (x, Number(0)) | (Number(0), x)) if self._has_relus:
                yield from self._terms(x, seed, (*clauses, call("not", call("le", x, 0))))
            case Apply("max" | "min" as name, (a, b)):
                share = call("select", call("eq", a, b), times(0.5, seed), seed)
                for own, other in (a, b), (b, a):  # neither loses to a NaN, as in PyTorch
                    loses = call("lt" if name == "max" else "gt", own, other)
                    yield from self._terms(own, share, (*clauses, call("not", loses)))
            case Apply(name, args):
                for arg, value in self._partials(name, args, node, seed):
                    yield from self._terms(arg, value, clauses)
            case Reduce(name, loops, x):
                seed = share_of(name, x, node, seed, lambda how, term: Reduce(how, loops, term))
                yield from self._terms(x, seed, (*clauses, *loops))
            case _:
                yield Term(node, seed, clauses)

    def _partials(
        self, name: str, args: tuple[Expr, ...], y: Expr, g: Expr
    ) -> Iterable[tuple[Expr, Expr]]:
        a, b = args[0], args[-1]
        if name in _SLOPES:
            return [(a, times(g, _SLOPES[name](a, y)))]
        if name in _RUNS:
            return [(a, call("div", g, _RUNS[name](a, y)))]
        match name:
            case _ if name.startswith(ROUND_TO):
                return [(a, g)]
            case _ if name.startswith(FROM_BITS) and isinstance(a, Apply):
                return [(a.args[0], g)]
            case "neg":
                return [(a, call("neg", g))]
            case "add" | "sub":
                return [(a, g), (b, g if name == "add" else call("neg", g))]
            case "mul":
                return [(a, times(2, g, a))] if a == b else [(a, times(g, b)), (b, times(g, a))]
            case "div" | "divide":
                if (power := self._logistic(b)) is not None:
                    # The plain rule would multiply 0 by infinity, once the exponential overflows.
                    below = power, times(g, y, call("sub", call("div", 1, b), 1))
                    return [(a, times(g, call("div", 1, b))), below]
                return [(a, call("div", g, b)), (b, call("neg", times(call("div", g, b), y)))]
            case "mod" | "fmod":
                whole = call("round", call("div", call("sub", a, y), b))
                return [(a, g), (b, call("neg", times(g, whole)))]
            case "pow":
                base = times(g, b, call("pow", a, call("sub", b, 1)))
                if not isinstance(b, Number) or not b.value:
                    base = call("select", call("eq", b, 0), 0, base)
                is_flat = call("and", call("eq", a, 0), call("ge", b, 0))
                return [(a, base), (b, call("select", is_flat, 0, times(g, y, call("log", a))))]
            case "atan2":
                scaled = call("div", g, call("add", times(a, a), times(b, b)))
                return [(a, times(scaled, b)), (b, call("neg", times(scaled, a)))]
        raise NoGradient(f"{name} has no derivative")

    def _logistic(self, divisor: Expr) -> Expr | None:
        """The u of 1 + exp(u)."""
        match self._behind(divisor):
            case Apply("add", (Number(1), other) | (other, Number(1))):
                match self._behind(other):
                    case Apply("exp", (power,)):
                        return power
        return None


def _may_smooth(node: Expr) -> bool:
    """Whether its kink may cancel that of max(x, 0), as in softplus and ELU."""
    return isinstance(node, Apply) and (
        node.name == "abs" or (node.name == "min" and NOUGHT in node.args)
    )


def _is_cast(outer: str, inner: str) -> bool:
    """Loop nests have `cast` as a float's bits, read back."""
    return outer.startswith(FROM_BITS) and inner == TO_BITS + outer.removeprefix(FROM_BITS)


def element_of(term: Term) -> Element:
    assert isinstance(term.leaf, Element)
    return term.leaf
