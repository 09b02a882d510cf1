"""What a pass of a loop nest can come to in one call, by interval arithmetic: how many turns its
loops take, and whether 32 bits hold its integers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opforge.core import dtypes
from opforge.core.expr import Apply, Clause, Element, Expr, Index, Number, Range, Reduce, Uniform
from opforge.core.integer_bounds import BIT, INT32, INT64, Bounds, after, hull, within
from opforge.core.nest import (
    FROM_BITS,
    TO_BITS,
    Array,
    Store,
    clauses_with_elements,
    free_indices,
    is_fixed,
    is_integer,
    step_of,
    with_elements,
)
from opforge.generator.nests.passes import Pass

from .indexing import ceil_div

# The low 32 bits of their results follow from those of their arguments.
_MODULAR = ("add", "sub", "mul", "neg", "bit_and", "bit_or", "bit_xor", "bit_not", "select")
_PATIENCE = 2  # rounds in which a state's bounds may grow before they are given up


@dataclass
class Measure:
    turns: int = 0  # of all the loops of one invocation
    is_wide: bool = False


class Measures:
    """Passes are measured in the order in which they run."""

    def __init__(
        self,
        numbers: Mapping[str, Any],
        contents: Callable[[Array], Bounds | None],
        dtype_of: Callable[[Array], str],
    ) -> None:
        """`contents` bounds what an array holds before the nest runs, if it holds anything."""
        self._numbers, self._contents, self._dtype_of = numbers, contents, dtype_of
        self._written: dict[str, Bounds] = {}
        self._indices: dict[str, Bounds] = {}
        self._arrays: Mapping[str, Array] = {}
        self._found = Measure()

    def fixed(self, node: Expr) -> int:
        assert isinstance(node, Number | Uniform)
        return int(node.value if isinstance(node, Number) else self._numbers[node.name])

    def held(self, array: Array) -> Bounds:
        known = (self._contents(array), self._written.get(array.name))
        return hull([(0, 0), *filter(None, known)])

    def of(self, measured: Pass) -> Measure:
        self._arrays = measured.known
        repeats = measured.over or any(store.collides for store in measured.stores)
        rounds = 0
        while True:
            before, self._found, rounds = dict(self._written), Measure(), rounds + 1
            self._under(measured.grid, 0, [])
            turns = self._under([measured.over] if measured.over else [], 1, [])
            for store in measured.stores:
                self._store(store, turns)
            grown = [
                name for name in measured.reread if self._written.get(name) != before.get(name)
            ]
            if not (grown and repeats):
                return self._found
            if rounds >= _PATIENCE:
                self._written |= {name: self._range_of(self._arrays[name]) for name in grown}

    def _store(self, store: Store, turns: int) -> None:
        target, array = store.target, self._arrays[store.target.name]
        value = store.value
        if store.combine:
            value = Apply(store.combine, (target, value), target.is_integer)
        turns = self._under(store.clauses, turns, [target, value])
        self._subscripts(target, turns)
        bounds = self._bounds(value, turns)
        if array.is_integer:
            room = self._range_of(array)
            if room in (INT64, BIT):  # a narrower store keeps only the low bits
                self._need(bounds)
            bounds = bounds if within(bounds, room) else room
            self._written[array.name] = hull([bounds, self._written.get(array.name, bounds)])

    def _range_of(self, array: Array) -> Bounds:
        dtype = self._dtype_of(array)
        return BIT if dtype == "bool" else dtypes.integer_range(dtype)

    def _under(self, clauses: Sequence[Clause], turns: int, nodes: Sequence[Expr]) -> int:
        """How often the nodes are reached, if the clauses are reached that often."""
        for at, clause in enumerate(clauses):
            if not isinstance(clause, Range):
                self._bounds(clause, turns)
                continue
            low = self._need(self._bounds(clause.start, turns))[0]
            high = self._need(self._bounds(clause.stop, turns))[1]
            self._indices[clause.index] = low, max(high - 1, low)
            counts = [] if is_fixed(clause) else self._crossed(clause, clauses[at + 1 :], nodes)
            turns *= max(min([high - low, *counts]), 0)
            self._found.turns += turns
        return turns

    def _crossed(self, loop: Range, inner: Sequence[Clause], nodes: Sequence[Expr]) -> list[int]:
        """How many steps fit in each dim that every turn steps along. No subscript leaves its dim,
        so the loop has no more turns than that."""
        counts = []

        def note(element: Element, clauses: tuple[Clause, ...]) -> Expr:
            ranges = [each for each in clauses if isinstance(each, Range) and is_fixed(each)]
            if sum(self.fixed(r.stop) > self.fixed(r.start) for r in ranges) == len(clauses):
                shape = self._arrays[element.name].shape
                for subscript, size in zip(element.subscripts, shape, strict=True):
                    is_own = free_indices(subscript).isdisjoint(each.index for each in ranges)
                    step = step_of(subscript, loop.index)
                    if is_own and isinstance(step, Number | Uniform) and self.fixed(step):
                        counts.append(ceil_div(self.fixed(size), abs(self.fixed(step))))
            return element

        clauses_with_elements(inner, (), note)
        for node in nodes:
            with_elements(node, tuple(inner), note)
        return counts

    def _need(self, bounds: Bounds) -> Bounds:
        self._found.is_wide |= not within(bounds, INT32)
        return bounds

    def _subscripts(self, element: Element, turns: int) -> None:
        """Their low 32 bits are enough, as offsets have no more."""
        for subscript in element.subscripts:
            self._bounds(subscript, turns)

    def _bounds(self, node: Expr, turns: int) -> Bounds:
        """Of an integer. Other nodes are walked only for the integers and loops in them."""
        match node:
            case Number(_, True) | Uniform(_, True):
                return self.fixed(node), self.fixed(node)
            case Index(name):
                return self._indices[name]
            case Element():
                self._subscripts(node, turns)
                return self.held(self._arrays[node.name]) if node.is_integer else BIT
            case Reduce():
                return self._reduced(node, turns)
            case Apply():
                return self._applied(node, turns)
        return BIT

    def _applied(self, node: Apply, turns: int) -> Bounds:
        args, name = [self._bounds(arg, turns) for arg in node.args], node.name
        reads_low_bits = name.startswith(FROM_BITS) and not name.endswith("64")
        if name not in _MODULAR and not reads_low_bits:
            for bounds in args:
                self._need(bounds)
        if not is_integer(node):
            return BIT
        if name.startswith(TO_BITS) and not name.endswith("64"):
            return 0, 2 ** (8 * dtypes.ITEM_SIZE[name.removeprefix(TO_BITS)]) - 1
        if name in ("min", "max"):
            lows, highs = zip(*args, strict=True)
            return (min(lows), min(highs)) if name == "min" else (max(lows), max(highs))
        if name == "floor_div" and args[1][0] > 0:
            return hull((p // q, p // q) for p in args[0] for q in args[1])
        return after(name, args[name == "select" :])

    def _reduced(self, node: Reduce, turns: int) -> Bounds:
        outer = dict(self._indices)
        inner = self._under(node.clauses, turns, [node.value])
        low, high = bounds = self._bounds(node.value, inner)
        first, indices, self._indices = node.clauses[0], self._indices, outer
        if node.name.startswith("arg") and isinstance(first, Range):
            self._need(bounds)
            return hull([indices[first.index], self._bounds(first.start, 0)])
        if not node.is_integer:
            return BIT
        if node.name == "sum":
            return after("mul", [(low, high), (0, inner // max(turns, 1))])
        if node.name == "prod":
            return BIT if within(bounds, BIT) else INT64
        is_empty = not all(
            isinstance(each, Range)
            and is_fixed(each)
            and self.fixed(each.stop) > self.fixed(each.start)
            for each in node.clauses
        )
        return self._need(INT64 if is_empty else bounds)  # of nothing, it is an end of int64
