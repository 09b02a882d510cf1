"""The loops and guards round an expression, and what they and the call's sizes say of its value."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opforge.core import dtypes, integer_bounds
from opforge.core.estimates import ARITHMETIC, interval
from opforge.core.expr import Apply, Element, Expr, Flag, Index, Number, Range, Reduce, Uniform
from opforge.core.integer_bounds import INT64, Bounds
from opforge.core.nest import TO_BITS, ZERO, free_indices, integer, is_integer

from ..ir.builder import Builder
from .arrays import Arrays
from .fields import Axes, Axis, Field, in_loop_order

# The differences between the two sides at which each comparison holds.
_HOLDS = {"lt": (INT64[0], -1), "le": (INT64[0], 0), "gt": (1, INT64[1]), "ge": (0, INT64[1])}
_HOLDS |= {"eq": (0, 0)}


@dataclass(frozen=True, eq=False)
class Binding:
    """What an index stands for. With an `axis`, it counts along that from its lowest value."""

    field: Field
    bounds: Bounds
    axis: Axis | None = None


@dataclass(frozen=True)
class Linear:
    """A constant, plus multiples of expressions that are not sums themselves."""

    constant: int
    terms: Mapping[Expr, int] = field(default_factory=dict)

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor * times
        constant = self.constant + other.constant * times
        return Linear(constant, {term: factor for term, factor in terms.items() if factor})


@dataclass(frozen=True)
class Run:
    """A subscript that is `start + step * position` along an axis or, with no axis, `start`."""

    start: int
    step: int = 1
    axis: Axis | None = None

    @property
    def length(self) -> int:
        return self.axis.size if self.axis else 1

    def inside(self, size: int) -> tuple[int, int]:
        """The first position at which it is within a dim of that size, and how many there are."""
        near, far = -self.start, size - 1 - self.start
        if self.step < 0:
            near, far = -far, -near
        first = max(-(-near // abs(self.step)), 0)
        return first, max(min(far // abs(self.step) + 1, self.length) - first, 0)

    def lowest(self, first: int, count: int) -> int:
        return self.start + self.step * (first if self.step > 0 else first + count - 1)


@dataclass(frozen=True)
class Frame:
    arrays: Arrays
    indices: Mapping[str, Binding] = field(default_factory=dict)
    # What holds wherever the value is used. Elsewhere it may be rubbish.
    guards: tuple[Field, ...] = ()
    built: ChainMap[Any, Field] = field(default_factory=ChainMap)  # reads and reductions
    # Bounds already found, by the identity of an expression, which is kept beside them.
    _found: dict[int, tuple[Expr, Bounds]] = field(default_factory=dict)

    @property
    def builder(self) -> Builder:
        return self.arrays.builder

    def bound(self, index: str, binding: Binding) -> Frame:
        return replace(self, indices={**self.indices, index: binding}, _found={})

    def fixed(self, index: str, number: int) -> Frame:
        value = self.builder.constant(number, "int64")
        return self.bound(index, Binding(Field(value), (number, number)))

    def guarded(self, test: Field) -> Frame:
        return replace(self, guards=(*self.guards, test), built=self.built.new_child())

    def axes_of(self, node: Expr) -> Axes:
        """All that it may depend on."""
        names = sorted(free_indices(node))
        return in_loop_order(axis for name in names for axis in self.indices[name].field.axes)

    def linear(self, node: Expr) -> Linear:
        match node:
            case Apply("add" | "sub", (left, right)):
                return self.linear(left).plus(self.linear(right), 1 if node.name == "add" else -1)
            case Apply("neg", (operand,)):
                return Linear(0).plus(self.linear(operand), -1)
            case Apply("mul", (left, right)):
                factor, other = sorted(map(self.linear, (left, right)), key=lambda f: len(f.terms))
                if not factor.terms:
                    return Linear(0).plus(other, factor.constant)
            case Apply("select", (test, then, otherwise)):
                if (holds := self.decided(test)) is not None:
                    return self.linear(then if holds else otherwise)
        low, high = self._term_bounds(node)
        return Linear(low) if low == high else Linear(0, {node: 1})

    def run_of(self, subscript: Expr) -> Run | None:
        form = self.linear(subscript)
        if self.exact_bounds(form) is None:
            return None
        match list(form.terms.items()):
            case []:
                return Run(form.constant)
            case [(Index(name), step)] if (binding := self.indices[name]).axis:
                return Run(form.constant + step * binding.bounds[0], step, binding.axis)
        return None

    def bounds(self, node: Expr) -> Bounds:
        """Of an integer, whatever the guards say and whatever the arrays hold."""
        return self.exact_bounds(self.linear(node)) or INT64

    def exact_bounds(self, form: Linear) -> Bounds | None:
        """None if it may wrap."""
        low = high = form.constant
        for term, factor in form.terms.items():
            least, most = sorted(factor * end for end in self._term_bounds(term))
            low, high = low + least, high + most
        return (low, high) if integer_bounds.within((low, high), INT64) else None

    def _term_bounds(self, node: Expr) -> Bounds:
        if id(node) not in self._found:
            self._found[id(node)] = node, self._new_term_bounds(node)
        return self._found[id(node)][1]

    def _new_term_bounds(self, node: Expr) -> Bounds:
        match node:
            case Number(value):
                return int(value), int(value)
            case Uniform(name):
                return (int(self.arrays.operands[name]),) * 2
            case Index(name) if name in self.indices:
                return self.indices[name].bounds
            case Element(name):
                return self.arrays.bounds(name)
            case Apply("select", (_, *arms)):
                return integer_bounds.hull(map(self.bounds, arms))
            case Apply(name) if name.startswith(TO_BITS):
                return 0, 2 ** dtypes.DTYPES[name.removeprefix(TO_BITS)].bits - 1
            case Apply(name, args) if all(map(is_integer, args)):
                return self._bounds_after(name, [self.bounds(arg) for arg in args])
            case Reduce("argmax" | "argmin", (Range(_, start, stop), *_)):
                first = self.bounds(start)
                return first[0], max(first[1], self.bounds(stop)[1] - 1)
        return INT64

    def _bounds_after(self, name: str, args: list[Bounds]) -> Bounds:
        if all(low == high for low, high in args):
            numbers = (self.builder.constant(low, "int64") for low, _ in args)
            return (int(self.builder.apply(name, *numbers).known),) * 2
        if name == "floor_div" and args[1][1] < 0 and args[0][0] > INT64[0]:
            args = [(-high, -low) for low, high in args]
        if name not in ARITHMETIC:
            return integer_bounds.after(name, args)
        leaves: dict[Expr, Bounds] = {Uniform(str(i)): each for i, each in enumerate(args)}
        return interval(Apply(name, tuple(leaves)), leaves.__getitem__)

    def decided(self, test: Expr) -> bool | None:
        """Its truth, if that is the same everywhere and known now."""
        match test:
            case Flag(name):
                return bool(self.arrays.operands[name])
            case Apply("not", (inner,)):
                return None if (holds := self.decided(inner)) is None else not holds
            case Apply("and" | "or" as name, parts):
                found, settling = {self.decided(part) for part in parts}, name == "or"
                return settling if settling in found else None if None in found else not settling
            case Apply("ne" | "nonzero", (left, *right)):
                return self.decided(Apply("not", (Apply("eq", (left, *(right or [ZERO]))),)))
            case Apply(name, (left, right)) if name in _HOLDS and is_integer(left):
                return self._compared(_HOLDS[name], left, right)
        return None

    def _compared(self, wanted: Bounds, left: Expr, right: Expr) -> bool | None:
        if any(self.exact_bounds(self.linear(side)) is None for side in (left, right)):
            return None
        gap = self.exact_bounds(self.linear(integer("sub", left, right)))
        if gap is None:
            return None
        if gap[1] < wanted[0] or gap[0] > wanted[1]:
            return False
        return integer_bounds.within(gap, wanted) or None


Evaluate = Callable[[Expr, Frame], Field]
