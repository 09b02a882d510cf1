"""About how much a loop nest computes, without running it."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.core.expr import (
    Apply,
    Clause,
    Element,
    Expr,
    Index,
    Number,
    Range,
    Reduce,
    Uniform,
    children_of,
)
from opforge.core.nest import Nest, Statement, Store, Sweep, elements_in, is_integer, is_truth
from opforge.core.plan import Plan

Point = Mapping[str, float]  # each index, at the middle of its range

_FUNCTIONS: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "abs": abs,
    "mod": lambda a, b: min(a, b / 2),
    "select": lambda test, a, b: max(a, b),
    **dict.fromkeys(("div", "floor_div", "divide"), lambda a, b: a / b if b else 0.0),
}


class NestWork:
    """A loop whose length varies counts as long as it is halfway through the loops around it.
    Guards are taken to hold."""

    def __init__(self, nest: Nest, plan: Plan) -> None:
        self._operands, self._has_data = plan.operands, plan.has_data
        self._held: dict[str, float] = {}  # a typical element of each temporary
        self.steps = 0.0  # values that are stored or reduced
        self.products = 0.0  # of reals, that are then summed
        self.reads: dict[str, float] = defaultdict(float)  # elements, by array
        self.writes: dict[str, float] = defaultdict(float)
        self._run(nest.validation, {}, 1)
        self.steps_to_check = self.steps  # which make the values that subscripts depend on
        self._run(nest.statements, {}, 1)

    def _run(self, statements: Sequence[Statement], at: Point, times: float) -> None:
        for statement in statements:
            if isinstance(statement, Sweep):
                inner, count = self._under([statement.over], at)
                self._run(statement.statements, inner, times * count)
            elif isinstance(statement, Store):
                inner, count = self._under(statement.clauses, at)
                self.steps += times * count
                self.writes[statement.target.name] += times * count
                for node in (*statement.target.subscripts, statement.value):
                    self._count(node, inner, times * count)
                if is_integer(statement.value):
                    self._held[statement.target.name] = self._typical(statement.value, inner)

    def _count(self, node: Expr, at: Point, times: float) -> None:
        if isinstance(node, Reduce):
            inner, count = self._under(node.clauses, at)
            self.steps += times * count
            is_product = isinstance(node.value, Apply) and node.value.name == "mul"
            if node.name == "sum" and is_product and not node.is_integer:
                self.products += times * count
            self._count(node.value, inner, times * count)
            return
        if isinstance(node, Element):
            self.reads[node.name] += times
        for child in children_of(node):
            self._count(child, at, times)

    def _under(self, clauses: Sequence[Clause], at: Point) -> tuple[Point, float]:
        count = 1.0
        for clause in clauses:
            if isinstance(clause, Range):
                ascends = bool(elements_in(clause.start))
                start, stop = (self._typical(e, at, ascends) for e in (clause.start, clause.stop))
                count *= max(stop - start, 0) if math.isfinite(stop - start) else math.inf
                at = {**at, clause.index: (start + stop - 1) / 2}
        return at, 0 if math.isnan(count) else count

    def _typical(self, node: Expr, at: Point, ascends: bool = False) -> float:
        match node:
            case Number(value):
                return float(value)
            case Uniform(name):
                return float(self._operands[name])
            case Index(name):
                return at.get(name, 0.0)
            case Element():
                return self._element(node, at, ascends)
            case Reduce(name, clauses, value):
                inner, count = self._under(clauses, at)
                return self._typical(value, inner) * (count if name == "sum" else 1)
            case Apply(name, args) if not is_truth(node):
                values = [self._typical(arg, at, ascends) for arg in args]
                return _FUNCTIONS[name](*values) if name in _FUNCTIONS else values[0]
        return 1.0

    def _element(self, element: Element, at: Point, ascends: bool) -> float:
        """Offsets are taken to rise evenly. Of anything else, this gives the mean."""
        data: Any = getattr(self._operands.get(element.name), "data", None)
        if data is None or not data.size or not self._has_data:
            return self._held.get(element.name, 0.0)
        if ascends and data.ndim == 1:
            share = self._typical(element.subscripts[0], at) / max(data.size - 1, 1)
            return float(data.min()) + (float(data.max()) - float(data.min())) * share
        column = tuple(
            int(each.value) % size if isinstance(each, Number) else slice(None)
            for each, size in zip(element.subscripts, data.shape, strict=False)
        )
        return float(np.abs(data[column].astype(np.float64)).mean())
