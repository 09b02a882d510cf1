"""Changes a call's sizes and integer arguments until the rules that relate them hold.

This is a local search. Each step takes a broken comparison, and moves one unknown to where the two
sides meet, by the secant method. It prefers the move that leaves the fewest rules broken."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.estimates import interval
from opforge.core.expr import Element, Uniform
from opforge.core.integer_bounds import Bounds
from opforge.core.nest import arrays_read
from opforge.core.op import OpDef
from opforge.core.plan import Plan
from opforge.core.schema import Kind, Param
from opforge.core.tensor import Tensor

from ..nest_work import NestWork
from .rng import Rng
from .traced_rules import Site, Trace, trace_rules

# A dim's name or an argument's, with a position in it. `_RANK` stands for a tensor's rank.
Unknown = tuple[str, int]
Values = dict[Unknown, int]

_RANK, _MOST_DIMS = -1, 6
_MOST_STEPS = 12
_SECANT_STEPS = 3
_LARGEST = 1 << 22
_SUBSCRIPTS = 10**6  # where the numbers of their comparisons start


def solve_sizes(op: OpDef, arguments: Arguments, rng: Rng) -> dict[str, Any]:
    """The new shapes of tensors, and the new values of integers. Empty if the call needs no change,
    or none was found."""
    problem = _Problem(op, arguments, rng)
    values = problem.solved(problem.start)
    if values is not None and problem.strays(values):
        problem.has_subscripts = True
        values = problem.solved(values)
    if values is None or values == problem.start:
        return {}
    before, after = problem.spelled(problem.start), problem.spelled(values)
    return {name: value for name, value in after.items() if value != before[name]}


class _Problem:
    def __init__(self, op: OpDef, arguments: Arguments, rng: Rng) -> None:
        self._op, self._rng = op, rng
        self._described = op.described(arguments)
        self._parts: dict[str, list[Unknown]] = {}  # of each shape, integer or list of integers
        self._least: Values = {}
        self.start: Values = {}
        self.has_subscripts = False  # whether they count as rules
        for param in op.schema.params:
            self._add(param, arguments[param.name])

    def _add(self, param: Param, value: Any) -> None:
        name = param.name
        if isinstance(value, np.ndarray):
            numbers, least = list(value.shape), 0
            parts = _dims_of(param, value.ndim)
            if param.pattern is None:
                self.start[name, _RANK], self._least[name, _RANK] = value.ndim, 0
                numbers += [2] * (_MOST_DIMS - value.ndim)
                parts = _dims_of(param, len(numbers))
        elif param.kind in (Kind.INT, Kind.INTS) and value is not None:
            if param.truths or param.is_seed:
                return
            numbers = value if isinstance(value, list) else [value]
            least = -_LARGEST if param.minimum is None else param.minimum
            parts = [(name, position) for position in range(len(numbers))]
        else:
            return
        self._parts[name] = parts
        for part, number in zip(parts, numbers, strict=True):
            self.start.setdefault(part, number)
            self._least[part] = least

    def spelled(self, values: Values) -> dict[str, Any]:
        spelled: dict[str, Any] = {}
        for name, parts in self._parts.items():
            numbers = [values[part] for part in parts][: values.get((name, _RANK))]
            spelled[name] = numbers[0] if isinstance(self._described[name], int) else numbers
        return spelled

    def _call(self, values: Values) -> dict[str, Any]:
        call = dict(self._described)
        for name, value in self.spelled(values).items():
            is_tensor = isinstance(call[name], Tensor)
            call[name] = Tensor.dense(value, call[name].dtype) if is_tensor else value
        return call

    def strays(self, values: Values) -> bool:
        """Whether a subscript leaves its tensor, whatever the data."""
        nest = self._op.body.nest
        if nest is None or all(map(arrays_read, nest.checks)):
            return False
        plan = self._trace(values).plan
        if not plan.operands or NestWork(nest, plan).steps > _LARGEST:
            return False
        try:
            self._op.run_rules(Plan(has_data=False), self._call(values))
        except OpError:
            return True
        except Unsupported:  # its shapes depend on data
            return False
        return False

    def _trace(self, values: Values) -> Trace:
        trace = trace_rules(self._op, self._call(values), blind=True)
        nest = self._op.body.nest
        if nest is None or not (self.has_subscripts and trace.plan.operands):
            return trace

        def bounds(leaf: Uniform | Element) -> Bounds:
            number = trace.plan.operands[leaf.name] if isinstance(leaf, Uniform) else 0
            return number, number

        for number, check in enumerate(nest.checks, _SUBSCRIPTS):
            highest, size = interval(check.estimate, bounds)[1], interval(check.size, bounds)[0]
            trace.sides[number, 0] = highest + 1, size
            if size <= highest < _LARGEST:
                trace.breaches.append((number, 0))
        return trace

    def solved(self, values: Values) -> Values | None:
        trace, moved = self._trace(values), set[Unknown]()
        for _ in range(_MOST_STEPS):
            if not trace.breaches:
                return values
            site = trace.breaches[0]
            if site is None or trace.gap(site) is None:
                return None
            step = self._best_step(values, trace, site, moved)
            if step is None:
                return None
            unknown, values, trace = step
            moved.add(unknown)
        return None

    def _best_step(
        self, values: Values, trace: Trace, site: Site, moved: set[Unknown]
    ) -> tuple[Unknown, Values, Trace] | None:
        focus = self._rng.recipe.focus
        best, lowest = None, math.inf
        for unknown in self._rng.shuffled(values):
            # Undoing a move, losing the size that the call is about, or emptying it comes last.
            cost = 1.5 * (unknown in moved) + 1.2 * bool(focus and values[unknown] == focus.size)
            for value in self._tries(values, unknown, trace, site):
                changed = {**values, unknown: value}
                after = self._trace(changed)
                if site in after.breaches or (site not in after.sides and not after.is_complete):
                    continue
                total = cost + len(after.breaches) + 1.4 * (value == 0) + 0.3 * (value == 1)
                if total < lowest:
                    best, lowest = (unknown, changed, after), total
                break
            if lowest <= len(trace.breaches) - 1:
                break
        return best

    def _tries(self, values: Values, unknown: Unknown, trace: Trace, site: Site) -> Iterator[int]:
        """Values of the unknown that may mend the comparison."""
        most = _MOST_DIMS if unknown[1] == _RANK else _LARGEST
        tried = {values[unknown]}
        for value in self._guesses(values, unknown, trace, site):
            if value not in tried and self._least[unknown] <= value <= most:
                tried.add(value)
                yield value

    def _guesses(self, values: Values, unknown: Unknown, trace: Trace, site: Site) -> Iterator[int]:
        def probed(value: int) -> Trace:
            return self._trace({**values, unknown: value})

        old, gap = values[unknown], trace.gap(site) or 0
        if site in trace.divisions:
            dividend, divisor = trace.divisions[site]
            if old == divisor and abs(dividend) < _LARGEST:
                yield from self._rng.shuffled(_divisors(abs(dividend))[1:-1])
                yield from (dividend, 1)
            if probed(old + 1).divisions.get(site, (dividend,))[0] != dividend:
                yield from [old * divisor] * self._rng.happens(0.5)
                yield from (old - gap + divisor, old - gap, old * divisor)
            return
        if abs(old) > _LARGEST:
            yield self._rng.between(1, 4)
            return
        # A long stride gets over the flat stretches of a floor division.
        new = old + 1 if unknown[1] == _RANK else 2 * abs(old) + 64
        for _ in range(_SECANT_STEPS):
            new_gap = probed(new).gap(site)
            if new_gap is None or new_gap == gap:
                return
            root = new - new_gap * (new - old) / (new_gap - gap)
            beyond = 1 if root > values[unknown] or gap == 0 else -1
            nearest = round(root)
            if self._rng.happens(0.6):  # an inequality should not always be tight
                yield nearest + beyond * self._rng.between(1, abs(nearest) // 2 + 1)
            yield from (nearest, nearest + beyond, nearest - beyond)
            old, gap, new = new, new_gap, max(nearest, self._least[unknown])


def _dims_of(param: Param, rank: int) -> list[Unknown]:
    """A name that types share is one unknown. A number in a type has a rule that keeps it."""
    pattern = param.pattern or ("*_",)
    dims: list[Unknown] = []
    for item in map(str, pattern):
        width = rank - len(pattern) + 1 if item.startswith("*") else 1
        is_named = item.lstrip("*") != "_" and not item.isdigit()
        first = len(dims)
        dims += [(item, k) if is_named else (param.name, first + k) for k in range(width)]
    return dims


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
