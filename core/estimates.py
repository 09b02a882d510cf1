"""Interval arithmetic, which shows that most subscripts are in range without visiting them.

An estimate is an expression whose values are intervals. A number or a uniform is its own interval,
and an `Element` with no subscripts spans all that its tensor holds. Besides `ARITHMETIC` there are:

    anything()       any int64
    between(a, b)    from the lowest of a to the highest of b
    either(a, b)     what covers both
    at_least(a, b)   a, without what is below the lowest of b
    at_most(a, b)    a, without what is above the highest of b

templates/c/runtime/nest_estimates.h is the twin of `interval`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from .expr import Apply, Clause, Element, Expr, Index, Number, Range, Reduce, Uniform
from .integer_bounds import INT64, Bounds, after, hull
from .nest import ONE, elements_in

ANYTHING = Apply("anything", (), True)
ARITHMETIC = ("add", "sub", "mul", "neg", "min", "max", "floor_div", "mod", "bit_and")
_LARGEST = 120
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}

# For an element of an array: an estimate of all that the array holds.
Contents = Callable[[Element], Expr]


def estimate_of(node: Expr, clauses: Sequence[Clause], contents: Contents) -> Expr:
    known: dict[Expr, Expr] = {}
    for clause in clauses:
        if isinstance(clause, Range):
            start, stop = (_of(end, known, contents) for end in (clause.start, clause.stop))
            known[Index(clause.index)] = _apply("between", start, _apply("sub", stop, ONE))
        else:
            _learn(clause, True, known, contents)
    return _of(node, known, contents)


def whole_tensor(element: Element) -> Expr:
    """A table that is read at only a few places is not worth a scan."""
    return ANYTHING if elements_in(*element.subscripts) else Element(element.name, (), True)


def _apply(name: str, *args: Expr) -> Expr:
    node = Apply(name, args, True)
    return node if node.size <= _LARGEST else ANYTHING


def _learn(test: Expr, holds: bool, known: dict[Expr, Expr], contents: Contents) -> None:
    match test:
        case Apply("not", (inner,)):
            _learn(inner, not holds, known, contents)
        case Apply("and" | "or" as name, parts) if holds == (name == "and"):
            for part in parts:
                _learn(part, holds, known, contents)
        case Apply(name, sides, True) if name in _OPPOSITE:
            name = name if holds else _OPPOSITE[name]
            low, high = sides if name in ("lt", "le") else sides[::-1]
            below, above = _of(low, known, contents), _of(high, known, contents)
            is_strict = name in ("lt", "gt")
            if not isinstance(low, Number):
                most = _apply("sub", above, ONE) if is_strict else above
                known[low] = _apply("at_most", below, most)
            if not isinstance(high, Number):
                least = _apply("add", below, ONE) if is_strict else below
                known[high] = _apply("at_least", above, least)


def _of(node: Expr, known: Mapping[Expr, Expr], contents: Contents) -> Expr:
    if node in known:
        return known[node]
    match node:
        case Number() | Uniform():
            return node
        case Element():
            return contents(node)
        case Apply("select", (test, *arms)):
            estimates = []
            for arm, holds in zip(arms, (True, False), strict=True):
                _learn(test, holds, within := dict(known), contents)
                estimates.append(_of(arm, within, contents))
            return _apply("either", *estimates)
        case Apply(name, args) if name in ARITHMETIC:
            return _apply(name, *(_of(arg, known, contents) for arg in args))
        case Reduce("argmax" | "argmin", (Range(_, start, stop), *_)):
            first, last = (
                _of(start, known, contents),
                _apply("sub", _of(stop, known, contents), ONE),
            )
            return _apply("between", first, _apply("max", first, last))
    return ANYTHING


def interval(estimate: Expr, leaf: Callable[[Uniform | Element], Bounds]) -> Bounds:
    if isinstance(estimate, Number):
        return int(estimate.value), int(estimate.value)
    if isinstance(estimate, Uniform | Element):
        return leaf(estimate)
    assert isinstance(estimate, Apply)
    args = [interval(arg, leaf) for arg in estimate.args]
    a, b = (args[0], args[-1]) if args else (INT64, INT64)
    match estimate.name:
        case "between":
            return a[0], b[1]
        case "either":
            return hull(args)
        case "at_least":
            return max(a[0], b[0]), a[1]
        case "at_most":
            return a[0], min(a[1], b[1])
        case "min" | "max":
            pick = min if estimate.name == "min" else max
            return pick(a[0], b[0]), pick(a[1], b[1])
        case "floor_div" if min(b) > 0:
            return hull((p // q, p // q) for p in a for q in b)
        case "mod" if min(b) > 0:
            return 0, b[1] - 1
        case "bit_and" if b[0] >= 0:
            return 0, b[1]
        case "add" | "sub" | "mul" | "neg":
            return after(estimate.name, args)
    return INT64
