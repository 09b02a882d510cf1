"""Finds which of a formula's values are integers, and what is known of each before any call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opforge.core import integer_bounds as bounds
from opforge.core.expr import (
    BIT_OPERATORS,
    CASTS,
    FLOAT_FUNCTIONS,
    Apply,
    Expr,
    Flag,
    Formula,
    Load,
    Local,
    Number,
    Step,
    Uniform,
    parts_in,
)
from opforge.core.integer_bounds import BIT, INT64, Bounds
from opforge.core.schema import Kind

from ..rules import ir
from ..rules.possible_dtypes import FLOATS, Dtypes
from ..rules.primitives import apply

Leaf = Load | Uniform
ROUNDINGS = ("floor", "ceil", "trunc", "round")
_KEEP_INTEGERS = (
    *("add", "sub", "mul", "neg", "abs", "sign", "min", "max"),
    *("floor_div", "mod", "fmod", "divide", *ROUNDINGS, *BIT_OPERATORS),
)
_FOLDED: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "min": min,
    "max": max,
    "bit_not": operator.invert,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "floor_div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": lambda a, b: a ** min(b, 64 + b % 2),
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 63),
}
_PRIMITIVES = {"add": "add", "sub": "subtract", "mul": "multiply", "min": "min", "max": "max"}
_DIVISIONS = {"floor_div": "floor_divide", "mod": "modulo"}
_LARGEST_RULE = 60  # parts of a value that is handed to the rules


@dataclass(frozen=True)
class Integer:
    """A value that is an integer, at least in the calls where its `undecided` leaves are."""

    bounds: Bounds
    undecided: frozenset[Leaf] = frozenset()  # such as an `Any` tensor, or a Scalar
    rule: ir.Expr | None = None  # how the rules can compute it, if it is the same for a whole call

    @property
    def literal(self) -> int | None:
        return self.bounds[0] if isinstance(self.rule, ir.Const) else None


class Facts:
    def __init__(self, formula: Formula, leaves: Mapping[Leaf, Dtypes], is_float: bool) -> None:
        """`leaves` omits what is never an integer. `is_float`: the formula computes in a float."""
        self.leaves = leaves
        self.must_be_integers: set[Leaf] = set()  # undecided, but their bits are used beside floats
        self._is_float = is_float
        self._uniforms = dict(formula.uniforms)
        self._steps: dict[str, Integer | None] = {}
        self._nodes: dict[int, Integer | None] = {}  # by identity, as hashing walks the whole node
        for step in formula.steps:
            self._steps[step.name] = self._of_step(step)

    def of(self, node: Expr) -> Integer | None:
        match node:
            case Number(value):
                return _literal(value) if isinstance(value, int) else None
            case Load() | Uniform():
                return self._of_leaf(node)
            case Local(name):
                return self._steps[name]
            case Flag():
                return None
        assert isinstance(node, Apply)
        if id(node) not in self._nodes:
            self._nodes[id(node)] = self._of_application(node)
        return self._nodes[id(node)]

    def of_all(self, nodes: Sequence[Expr]) -> list[Integer] | None:
        found = [self.of(node) for node in nodes]
        return [each for each in found if each] if all(found) else None

    def _of_step(self, step: Step) -> Integer | None:
        value = self.of(step.value)
        if value is None or step.is_position:
            return None
        if step.reducer is None:
            return value
        return Integer(INT64 if step.reducer in ("sum", "prod") else value.bounds, value.undecided)

    def _of_leaf(self, leaf: Leaf) -> Integer | None:
        possible = self.leaves.get(leaf, FLOATS)
        if possible <= FLOATS:
            return None
        if possible & FLOATS:
            return Integer(bounds.of_dtypes(possible), frozenset([leaf]))
        match self._uniforms[leaf.name] if isinstance(leaf, Uniform) else None:
            case ir.Apply("int_to_scalar", (rule,)):
                return Integer(INT64, rule=rule)
        return Integer(bounds.of_dtypes(possible))

    def _of_application(self, node: Apply) -> Integer | None:
        name = node.name
        if name == "number":
            return Integer(BIT)
        args = self.of_all(node.args[1:] if name == "select" else node.args)
        if args is None:
            return None
        # Any other power may be a fraction.
        is_whole_power = name == "pow" and args[1].literal is not None and args[1].literal >= 0
        if not (name in _KEEP_INTEGERS or name == "select" or is_whole_power):
            return None
        literals = [arg.literal for arg in args if arg.literal is not None]
        if name in _FOLDED and len(literals) == len(args):
            return _literal(_FOLDED[name](*literals))
        undecided = frozenset[Leaf]().union(*(arg.undecided for arg in args))
        if name in BIT_OPERATORS and self._is_float:
            self.must_be_integers |= undecided
            undecided = frozenset()
        return Integer(bounds.after(name, [a.bounds for a in args]), undecided, _rule(name, args))


def _literal(value: int) -> Integer | None:
    """One that int64 cannot hold is left to the floats."""
    fits = bounds.within((value, value), INT64)
    return Integer((value, value), rule=ir.integer(value)) if fits else None


def _rule(name: str, args: Sequence[Integer]) -> ir.Expr | None:
    rules = [arg.rule for arg in args if arg.rule is not None]
    if len(rules) < len(args) or sum(getattr(rule, "size", 1) for rule in rules) > _LARGEST_RULE:
        return None
    zero = ir.Const(0, Kind.INT)
    if name == "neg":
        return apply("subtract", zero, *rules)
    if name in _DIVISIONS:
        quotient = apply(_DIVISIONS[name], *rules)
        is_safe = args[1].literal not in (None, 0)
        return quotient if is_safe else apply("choose", apply("==", rules[1], zero), zero, quotient)
    return apply(_PRIMITIVES[name], *rules) if name in _PRIMITIVES else None


def needs_float(formula: Formula) -> bool:
    # A Scalar takes the tensors' dtype, as in PyTorch, but a `float` stays one.
    declared = (value for _, value in formula.uniforms if isinstance(value, ir.Apply))
    return any(value.name == "float_to_scalar" for value in declared) or any(
        (isinstance(node, Apply) and node.name in (*FLOAT_FUNCTIONS, *CASTS, "div"))
        or (isinstance(node, Number) and isinstance(node.value, float))
        for node in parts_in(formula.steps)
    )
