"""Decides, once for every target, which parts of a formula compute on integers.

A formula is read as if all of its numbers had one dtype, the compute dtype, in which they are
called real. Each step gets a real form and, where it can, an integer form. The results choose
between them, and each conversion is an explicit `real` node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from opforge.core import expr as f
from opforge.core.expr import (
    Apply,
    Expr,
    Flag,
    Formula,
    Load,
    Local,
    Number,
    Operand,
    Step,
    Uniform,
)
from opforge.core.integer_bounds import BIT, INT32, within

from ..names import formula_name
from ..rules import ir
from ..rules.budget import check_size
from ..rules.possible_dtypes import FLOATS
from ..rules.primitives import apply, both, negate
from .facts import ROUNDINGS, Facts, Integer, Leaf

_SINGLE = 1 - 2**24, 2**24 - 1  # float32 holds these, and rounds no other integer to one of them
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_STEPWISE = ("floor_div", "mod", "fmod", "divide")  # where a rounded argument is no small error
_SMOOTH = ("add", "sub", "mul", "neg", "abs", "sign")


@dataclass(frozen=True)
class Computing:
    """What is known of the compute dtype."""

    is_float: bool  # in every call
    keeps_integers: bool  # apart from it, as it may be a float, or too narrow for a sum
    float_test: ir.Expr
    # Whether it may be a float in a call where these leaves are all integers.
    is_float_despite: Callable[[frozenset[Leaf]], bool]


class Typing:
    def __init__(self, formula: Formula, facts: Facts, computing: Computing) -> None:
        self._source, self._facts, self._computing = formula, facts, computing
        self._operands = {operand.name: operand for operand in formula.operands}
        self._uniforms, self._flags = dict(formula.uniforms), dict(formula.flags)
        self._steps: dict[str, Step] = {}
        self._taken = {*self._operands, *self._uniforms, *self._flags}
        self._taken |= {step.name for step in formula.steps}
        self._names: dict[object, str] = {}
        self._forms: dict[tuple[int, bool], Expr] = {}  # by the identity of the source's node
        self._wide: set[int] = set()  # the identities of integer forms that int32 may not hold
        for step in formula.steps:
            self._add_forms(step)

    def typed(self, integer_outputs: Iterable[str]) -> Formula:
        """With only the forms that the results need. The named ones are stored as integers."""
        chosen = {name: self._twin(Local(name)) for name in integer_outputs}
        names = [chosen.get(o.step.name, o.step.name) for o in self._source.outputs]
        steps = f.needed_by(names, list(self._steps.values()))
        nodes = f.parts_in(steps)
        is_wide = any(id(node) in self._wide for node in nodes)
        is_wide |= any(step.is_integer and step.reducer is not None for step in steps)
        operands, steps = self._loaded(steps)
        nodes = f.parts_in(steps)
        by_name = {step.name: step for step in steps}
        has_integers = any(getattr(part, "is_integer", False) for part in (*nodes, *steps))
        uniforms = {node.name for node in nodes if isinstance(node, Uniform)}
        flags = {node.name for node in nodes if isinstance(node, Flag)}
        return Formula(
            operands,
            tuple(item for item in self._uniforms.items() if item[0] in uniforms),
            tuple(item for item in self._flags.items() if item[0] in flags),
            steps,
            tuple(
                replace(output, step=by_name[name])
                for output, name in zip(self._source.outputs, names, strict=True)
            ),
            ("int64" if is_wide else "int32") if has_integers else None,
        )

    def _loaded(self, steps: tuple[Step, ...]) -> tuple[tuple[Operand, ...], tuple[Step, ...]]:
        """A tensor of integers that is only ever converted is loaded as real."""
        nodes = f.parts_in(steps)
        operands = []
        for name, operand in self._operands.items():
            uses, converted = nodes.count(Load(name)), nodes.count(_real(Load(name)))
            if uses:
                is_integer = operand.is_integer or (
                    self._is_integer(Load(name)) and uses > converted
                )
                operands.append(replace(operand, is_integer=is_integer))
        # In a reduction the first operand gives the shape, so its integer form may lead.
        first = self._source.operands[0].name if operands else ""
        operands.sort(key=lambda o: o.name not in (first, self._names.get(Load(first))))
        reals = {_real(Load(o.name)): Load(o.name) for o in operands if not o.is_integer}

        def plain(node: Expr) -> Expr:
            if not isinstance(node, Apply):
                return node
            return reals.get(node) or replace(node, args=tuple(map(plain, node.args)))

        return tuple(operands), tuple(replace(step, value=plain(step.value)) for step in steps)

    # Steps

    def _add_forms(self, step: Step) -> None:
        value = self._facts.of(step.value)
        is_exact = self._is_integer(step.value)
        if value and step.is_position and is_exact and not self._holds(value):
            # The first place where the integers equal their extreme.
            along, reducer = self._integer(step.value), str(step.reducer).removeprefix("arg")
            top = Step(self._twin(Local(step.name)), along, False, reducer, True, is_integer=True)
            self._add(top)
            hit = Apply("number", (Apply("eq", (along, Local(top.name)), True),))
            self._add(replace(step, value=hit, reducer="argmax"))
            return
        if value and not step.is_position:
            name, form = self._twin(Local(step.name)), self._integer(step.value)
            self._add(replace(step, name=name, value=form, is_integer=True))
            if is_exact and step.reducer and not self._reduces_as_real(step.reducer, value):
                self._add(replace(step, value=_real(Local(name)), reducer=None))
                return
        self._add(replace(step, value=self._as_real(step.value)))

    def _add(self, step: Step) -> None:
        """Its stage is known only now, as an integer form may take another pass."""
        read = (self._steps[name] for name in f.names_read(step.value) if name in self._steps)
        stage = max((each.stage for each in read), default=0) + bool(step.reducer)
        self._steps[step.name] = replace(step, stage=stage)

    # Where real arithmetic gives what integers would, and so is kept

    def _is_integer(self, node: Expr) -> bool:
        """In every call, and to be kept apart from the compute dtype."""
        value = self._facts.of(node)
        return value is not None and not value.undecided and self._computing.keeps_integers

    def _holds(self, value: Integer) -> bool:
        return within(value.bounds, _SINGLE if self._computing.is_float else BIT)

    def _reduces_as_real(self, reducer: str, terms: Integer) -> bool:
        is_float, are_bits = self._computing.is_float, within(terms.bounds, BIT)
        return is_float and are_bits if reducer in ("sum", "prod") else is_float or are_bits

    def _stays_real(self, node: Apply, result: Integer) -> bool:
        if node.name in ("select", "number", *ROUNDINGS):
            return True
        if node.name in ("min", "max") and self._computing.is_float:  # rounding keeps the order
            return True
        values = [result, *(self._facts.of_all(node.args) or ())]
        return node.name in (*_SMOOTH, "min", "max") and all(map(self._holds, values))

    def _compares_as_real(self, node: Apply, sides: Sequence[Integer]) -> bool:
        if any(side.undecided for side in sides):  # which may be rounded to 16 bits
            return node.name == "nonzero" and isinstance(node.args[0], Leaf)
        if node.name == "nonzero":
            return self._computing.is_float or self._holds(*sides) or isinstance(node.args[0], Load)
        return (any if self._computing.is_float else all)(map(self._holds, sides))

    # Real forms

    def _as_real(self, node: Expr) -> Expr:
        if not isinstance(node, Apply):
            return _real(node) if isinstance(node, Load) and self._is_integer(node) else node
        if (id(node), False) not in self._forms:
            form = self._test(node) if node.name in (*_SIGNS, "nonzero") else self._number(node)
            check_size(getattr(form, "size", 1), getattr(form, "depth", 0))
            self._forms[id(node), False] = form
        return self._forms[id(node), False]

    def _on_reals(self, node: Apply) -> Apply:
        return Apply(node.name, tuple(map(self._as_real, node.args)))

    def _number(self, node: Apply) -> Expr:
        value = self._facts.of(node)
        if value and value.literal is not None:
            return Number(value.literal)
        if value is None or self._stays_real(node, value):
            return self._on_reals(node)
        if value.rule is not None:
            return self._from_rules(value.rule)
        if self._is_integer(node):
            return _real(self._integer(node))
        if node.name in _STEPWISE and (flag := self._flag_for(value.undecided)):
            return Apply("select", (flag, _real(self._integer(node)), self._on_reals(node)))
        return self._on_reals(node)

    def _test(self, node: Apply) -> Expr:
        sides, as_real = self._facts.of_all(node.args), self._on_reals(node)
        if sides is None:
            return as_real
        converts = any(
            isinstance(arg, Apply) and arg.name == "real" and not isinstance(arg.args[0], Load)
            for arg in as_real.args
        )
        if self._compares_as_real(node, sides) and not converts:
            return as_real
        rules = [side.rule for side in sides if side.rule is not None]
        if len(rules) == len(sides):
            test = apply(_SIGNS.get(node.name, "!="), *(*rules, ir.integer(0))[:2])
            return Apply("nonzero", (self._from_rules(apply("bool_to_int", test)),))
        exact = Apply(node.name, tuple(map(self._integer, node.args)), True)
        if all(map(self._is_integer, node.args)):
            return exact
        if flag := self._flag_for(frozenset[Leaf]().union(*(side.undecided for side in sides))):
            arms = (Apply("number", (test,)) for test in (exact, as_real))
            return Apply("nonzero", (Apply("select", (flag, *arms)),))
        return as_real

    def _flag_for(self, undecided: frozenset[Leaf]) -> Flag | None:
        """Whether a call has these integers beside floats. None if no call can."""
        if not undecided or not self._computing.is_float_despite(undecided):
            return None
        leaves = sorted(undecided, key=lambda leaf: leaf.name)
        test = self._computing.float_test
        for leaf in leaves:
            test = both(test, negate(apply("is_float", dtype_of(self._source, leaf))))
        name = self._name(undecided, f"{leaves[0].name}_is_integer")
        self._flags[name] = test
        return Flag(name)

    def _from_rules(self, rule: ir.Expr, is_integer: bool = False) -> Uniform:
        read = dict.fromkeys(part.name for part in ir.parts_of(rule) if isinstance(part, ir.Var))
        name = self._name((rule, is_integer), "_and_".join([*read][:3]) or "value")
        self._uniforms[name] = apply("int_to_scalar", rule)
        return Uniform(name, is_integer)

    # Integer forms

    def _integer(self, node: Expr) -> Expr:
        if (id(node), True) not in self._forms:
            value = self._facts.of(node)
            assert value is not None
            form = self._forms[id(node), True] = self._new_integer(node, value)
            if not within(value.bounds, INT32):
                self._wide.add(id(form))
        return self._forms[id(node), True]

    def _new_integer(self, node: Expr, value: Integer) -> Expr:
        if value.literal is not None:
            return Number(value.literal, True)
        match node:
            case Load(name) if self._facts.leaves[node] & FLOATS:
                twin, tensor = self._twin(node), self._operands[name].tensor
                is_float = apply("is_float", apply("dtype", tensor))
                given = apply("choose", is_float, apply("whole_constant", ir.integer(0)), tensor)
                self._operands[twin] = Operand(twin, given, is_integer=True)
                return Load(twin)
            case Load(name):
                return Load(name)
            case Uniform(name):
                self._uniforms[self._twin(node)] = self._uniforms[name]
                return Uniform(self._twin(node), True)
            case Local():
                return Local(self._twin(node))
            case Apply() if value.rule is not None:
                return self._from_rules(value.rule, is_integer=True)
            case Apply("number", (truth,)):
                one, zero = Number(1, True), Number(0, True)
                return Apply("select", (self._as_real(truth), one, zero), True)
            case Apply("select", (test, *arms)):
                return Apply("select", (self._as_real(test), *map(self._integer, arms)), True)
            case Apply(name, (arg,)) if name in ROUNDINGS:
                return self._integer(arg)
        assert isinstance(node, Apply)
        return Apply(node.name, tuple(map(self._integer, node.args)), True)

    def _twin(self, node: Leaf | Local) -> str:
        return self._name(node, f"{node.name}_int")

    def _name(self, key: object, hint: str) -> str:
        if key not in self._names:
            self._names[key] = formula_name(hint, self._taken)
            self._taken.add(self._names[key])
        return self._names[key]


def _real(node: Expr) -> Apply:
    return Apply("real", (node,))


def dtype_of(formula: Formula, leaf: Leaf) -> ir.Expr:
    if isinstance(leaf, Uniform):
        return apply("elected", apply("scalar_vote", dict(formula.uniforms)[leaf.name]))
    return apply("dtype", next(o.tensor for o in formula.operands if o.name == leaf.name))
