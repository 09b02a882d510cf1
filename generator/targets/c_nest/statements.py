"""Prints stores, checks and the steps of scans."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opforge.core.expr import (
    Apply,
    Clause,
    Element,
    Expr,
    Index,
    Number,
    Range,
    children_of,
    expressions_of,
)
from opforge.core.nest import (
    ONE,
    ZERO,
    Check,
    Statement,
    Store,
    Sweep,
    evaluated_by,
    free_indices,
    integer,
    step_of,
    substituted,
)

from .checks import Checks
from .groups import owned_dim
from .lanes import access_of, vectors_at_once, with_lanes_last
from .layouts import Layout
from .scopes import Names, Scope

# Indices that the function itself sets. No name in a registry has a space.
FIRST, STOP = Index("tile first"), Index("tile stop")
OWNED = Index("owned first"), Index("owned stop")


class Statements(Checks):
    def __init__(self, names: Names, layout: Layout) -> None:
        super().__init__(names.copy(), layout.arrays)
        self.layout, self.group = layout, layout.group

    def statement(self, statement: Statement) -> None:
        """Nothing is hoisted from one statement to ahead of another."""
        if isinstance(statement, Sweep):
            self._sweep(statement)
            return
        self.note_shared(evaluated_by(statement))
        with self.at(scope := Scope()):
            if isinstance(statement, Check):
                self.check(statement)
            else:
                self._store(statement)
        self.emit(*scope.lines)

    def note_shared(self, nodes: Sequence[Expr]) -> None:
        uses, pending = Counter[Expr](), list(nodes)
        while pending:
            uses[node := pending.pop()] += 1
            pending += children_of(node) if uses[node] == 1 else ()
        self.shared = {node for node in uses if uses[node] > 1 and not isinstance(node, Index)}

    def _sweep(self, sweep: Sweep) -> None:
        start, stop = self.ends(sweep.over)
        backwards, turn = self.value(sweep.backwards, "truth"), self.names.new("turn")
        index = self.names.of("index", sweep.over.index)
        outer, self.loops = self.loops, (*self.loops, sweep.over)
        with self.block(f"for (int64_t {turn} = {start}; {turn} < {stop}; {turn}++) {{", Scope()):
            mirrored = f"{stop} - 1 - ({turn} - {start})"
            self.emit(f"OF_MAYBE_UNUSED const int64_t {index} = {backwards} ? {mirrored} : {turn};")
            for statement in sweep.statements:
                self.statement(statement)
        self.loops = outer

    def _store(self, store: Store) -> None:
        self.target, lanes = store.target.name, self.group.lanes_of(store)
        clauses, value = self._within_tile(store, lanes), store.value
        if store.combine:
            value = Apply(store.combine, (store.target, value), store.target.is_integer)
        with contextlib.ExitStack() as stack:
            if isinstance(value, Element) and self._may_be_one(store.target, value):
                both = (f"frame->{self.names.of('array', e.name)}" for e in (store.target, value))
                stack.enter_context(self.when(" != ".join(both)))
            last = clauses[-1] if clauses else None
            if lanes and isinstance(last, Range) and _is_chosen_or_copied(value, lanes):
                stack.enter_context(self.under(clauses[:-1], later=[last]))
                ends = self.ends(last)
                stack.enter_context(self.when(" < ".join(ends)))
                self._row(store.target, value, last, f"{ends[1]} - {ends[0]}")
                return
            nodes = [*expressions_of(clauses), store.target, value]
            stack.enter_context(self.under(clauses, lanes, vectors_at_once(nodes, lanes or "")))
            self.write(store.target, value)

    def _within_tile(self, store: Store, lanes: str | None) -> list[Clause]:
        shared = self.group.shared
        ordered = (lanes and with_lanes_last(store.clauses, lanes, True)) or store.clauses
        clauses = [
            Range(shared[-1].index, FIRST, STOP) if clause in shared else clause
            for clause in ordered
            if clause not in shared[:-1]
        ]
        dim = owned_dim(self.group)
        return clauses if dim is None else _within_share(clauses, store.target.subscripts[dim])

    def _may_be_one(self, a: Element, b: Element) -> bool:
        """Whether one is a temporary that may have been given the other's memory."""
        is_home = self.arrays[a.name].home == b.name or self.arrays[b.name].home == a.name
        is_private = a.name in self.layout.private or b.name in self.layout.private
        return is_home and a.subscripts == b.subscripts and not is_private

    def _row(self, target: Element, value: Expr, loop: Range, count: str) -> None:
        """A choice is made once for the row, and a row that needs no conversion moves as bytes."""
        index = loop.index
        match value:
            case Apply("select", (test, then, otherwise)) if index not in free_indices(test):
                with self.when(self.value(test, "truth")):
                    self._row(target, then, loop, count)
                with self.otherwise():
                    self._row(target, otherwise, loop, count)
            case Apply("select", (Apply("lt", (ramp, bound), True), *_)) if _is_cut(value, index):
                self._cut_row(target, value, loop, substituted(ramp, {index: ZERO}), bound)
            case Number() if _is_zero(value) and _is_row(target, index):
                array = f"&{self.array(target.name)}"
                with self.when(f"{self.step(target, index)} == 1"):
                    self.emit(f"of_clear_row({array}, {self.start_of(target, loop)}, {count});")
                with self.otherwise():
                    self._by_vectors(target, value, loop)
            case Element() if _is_row(value, index):
                pair = [(f"&{self.array(each.name)}", each) for each in (target, value)]
                steps = ", ".join(f"{array}, {self.step(each, index)}" for array, each in pair)
                with self.when(f"of_is_alike({steps})"):
                    self.prefetch_row(value, loop, count)
                    starts = (f"{array}, {self.start_of(each, loop)}" for array, each in pair)
                    self.emit(f"of_copy_row({', '.join(starts)}, {count});")
                with self.otherwise():
                    self._by_vectors(target, value, loop)
            case _:
                self._by_vectors(target, value, loop)

    def _cut_row(self, target: Element, value: Apply, loop: Range, base: Expr, bound: Expr) -> None:
        """Up to where `base + index` reaches `bound` it has one value, and from there the other."""
        terms = [self.value(each, "integer") for each in (base, bound, loop.start, loop.stop)]
        with self.when(" && ".join(f"of_is_moderate({term})" for term in terms)):
            cut = integer("min", integer("max", integer("sub", bound, base), loop.start), loop.stop)
            parts = replace(loop, stop=cut), replace(loop, start=cut)
            for part, arm in zip(parts, value.args[1:], strict=True):
                start, stop = self.ends(part)
                with self.when(f"{start} < {stop}"):
                    self._row(target, arm, part, f"{stop} - {start}")
        with self.otherwise():
            self._by_vectors(target, value, loop)

    def _by_vectors(self, target: Element, value: Expr, loop: Range) -> None:
        with self.under([loop], loop.index, vectors_at_once([target, value], loop.index)):
            self.write(target, value)


def _is_row(value: Expr, index: str) -> bool:
    moves = type(value) is Element and index in free_indices(value)
    return moves and isinstance(value, Element) and access_of(value, index).kind == "row"


def _is_chosen_or_copied(value: Expr, index: str) -> bool:
    is_choice = isinstance(value, Apply) and value.name == "select"
    is_settled = is_choice and index not in free_indices(children_of(value)[0])
    return _is_row(value, index) or is_settled or _is_cut(value, index) or _is_zero(value)


def _is_zero(value: Expr) -> bool:
    return isinstance(value, Number) and value.value == 0 and math.copysign(1, value.value) > 0


def _is_cut(value: Expr, index: str) -> bool:
    """Whether it is a row of an array up to some place, and something else from there on."""
    match value:
        case Apply("select", (Apply("lt", (ramp, bound), True), then, _)):
            is_fixed = index not in free_indices(bound)
            return is_fixed and step_of(ramp, index) == ONE and _is_row(then, index)
    return False


def _within_share(clauses: Sequence[Clause], subscript: Expr) -> list[Clause]:
    """Leaves out the writes to other owners' rows. The last clause is the loop of the lanes."""
    *outer, last = clauses
    assert isinstance(last, Range)
    if last.index not in free_indices(subscript):
        tests = Apply("ge", (subscript, OWNED[0]), True), Apply("lt", (subscript, OWNED[1]), True)
        return [*outer, *tests, last]
    base = substituted(subscript, {last.index: ZERO})
    low, high = (integer("sub", end, base) for end in OWNED)
    clipped = Range(last.index, integer("max", last.start, low), integer("min", last.stop, high))
    return [*outer, Apply("lt", (last.start, last.stop), True), clipped]
