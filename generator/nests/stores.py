"""Collects a body's stores, and adds those that make each safe to run in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from opforge.core.errors import Mistake
from opforge.core.expr import (
    Clause,
    Element,
    Expr,
    Index,
    Number,
    Range,
    Reduce,
    expressions_of,
    parts_of,
)
from opforge.core.nest import (
    ONE,
    ZERO,
    Array,
    Statement,
    Store,
    Sweep,
    clauses_with_elements,
    elements_in,
    free_indices,
    step_of,
    substituted,
    with_elements,
)
from opforge.core.schema import MAX_RANK

from .lines import Block
from .tensors import Size

_RECURRENCE = (
    "a loop that reads what its earlier turns wrote is a recurrence; write it under 'scan'"
)

# The `for` blocks that a line stands in, each with its index.
Loops = tuple[tuple[Block, str], ...]


class Stores:
    def __init__(self, new_name: Callable[[str], str]) -> None:
        self.arrays: dict[str, Array] = {}
        self.statements: list[Statement] = []
        self.writes = Counter[str]()
        self.sweep: Range | None = None
        self._new_name = new_name
        self._in_sweep: list[Store] = []
        self._complete: set[str] = set()  # the arrays that a line has set every element of
        self._accesses: list[tuple[Loops, Element, bool]] = []  # and whether it is a write

    def temporary(
        self, hint: str, shape: Sequence[Size], is_integer: bool, home: str = ""
    ) -> Array:
        array = Array(self._new_name(hint), tuple(shape), is_integer, home=home or None)
        self.arrays[array.name] = array
        return array

    def close_sweep(self, backwards: Expr) -> None:
        assert self.sweep is not None
        self.statements.append(Sweep(self.sweep, backwards, tuple(self._in_sweep)))
        self.sweep, self._in_sweep = None, []

    def fill(self, array: Array, source: Array | None = None, names: Sequence[str] = ()) -> None:
        """With zeros or a copy, ahead of any open sweep."""
        self.statements.append(whole_store(array, source, names))
        self.writes[array.name] += 1

    def covers(self, store: Store) -> bool:
        swept = (self.sweep,) if self.sweep else ()
        return covers(replace(store, clauses=swept + store.clauses), self.arrays[store.target.name])

    def add(self, store: Store, loops: Loops, shown: str) -> None:
        inner = (part.clauses for part in parts_of(store.value) if isinstance(part, Reduce))
        depth = len(store.ranges) + max(map(len, inner), default=0)
        if max(len(store.target.subscripts), depth) > MAX_RANK:
            raise Mistake(f"a line may have at most {MAX_RANK} indices (a limit)")
        name = store.target.name
        own = [e for e in _elements_read(store) if e.name == name]
        self._check_loops(store, loops, shown)
        if own and (store.collides or store.combine or set(own) != {store.target}):
            is_new = self.arrays[name].home and name not in self._complete
            if is_new and not self.sweep and set(own) != {store.target}:
                raise Mistake(f"{shown} is read where it may not be set yet; {_RECURRENCE}")
            store = self._reading_old_values(store)
        self._append(store)
        if self.covers(store):
            self.mark_complete(name)

    def mark_complete(self, name: str) -> None:
        self._complete.add(name)

    def _append(self, store: Store) -> None:
        (self._in_sweep if self.sweep else self.statements).append(store)
        self.writes[store.target.name] += 1

    def _reading_old_values(self, store: Store) -> Store:
        """As in NumPy, a line sees its target as it was before the line."""
        array = self.arrays[store.target.name]
        places = elements_in(*expressions_of(store.clauses), *store.target.subscripts)
        sizes = [each.stop for each in store.ranges if each.start == ZERO]
        shape = [size for size in sizes if isinstance(size, Size)]
        if len(shape) == len(store.ranges) and all(e.name != array.name for e in places):
            values = self.temporary(f"next_{array.name}", shape, array.is_integer)
            indices = tuple(Index(each.index) for each in store.ranges)
            value = Element(values.name, indices, array.is_integer)
            self._append(Store(value, store.value, store.clauses))
            return replace(store, value=value)
        before = self.temporary(f"old_{array.name}", array.shape, array.is_integer)
        self._append(whole_store(before, array))

        def old(element: Element, _: object) -> Expr:
            return replace(element, name=before.name) if element.name == array.name else element

        subscripts = tuple(with_elements(each, (), old) for each in store.target.subscripts)
        return Store(
            replace(store.target, subscripts=subscripts),
            with_elements(store.value, (), old),
            clauses_with_elements(store.clauses, (), old),
            store.combine,
        )

    def _check_loops(self, store: Store, loops: Loops, shown: str) -> None:
        """Each line runs to its end before the next, which is what a `for` means only if its turns
        are independent."""
        used = free_indices(store.value) | free_indices(store.target)
        changing = tuple(loop for loop in loops if store.combine or loop[1] in used)
        new = [(loops, element, False) for element in _elements_read(store)]
        new.append((changing, store.target, True))
        self._accesses += new
        for loops_a, a, writes_a in new:
            for loops_b, b, writes_b in self._accesses:
                if a.name != b.name or writes_a == writes_b:
                    continue
                for _, index in set(loops_a) & set(loops_b):
                    pairs = zip(a.subscripts, b.subscripts, strict=True)
                    if not any(p == q and step_of(p, index) == ONE for p, q in pairs):
                        raise Mistake(f"{(a.spelling or b.spelling or [shown])[0]}: {_RECURRENCE}")


def covers(store: Store, array: Array) -> bool:
    """Whether it sets every element of its array."""
    dims = [
        pair
        for pair in zip(store.target.subscripts, array.shape, strict=True)
        if pair != (ZERO, ONE)
    ]
    wanted = {Range(getattr(subscript, "name", ""), ZERO, size) for subscript, size in dims}
    are_bare = all(isinstance(subscript, Index) for subscript, _ in dims)
    return (
        are_bare and len(wanted) == len(dims) and wanted == {*store.clauses} and not store.combine
    )


def _elements_read(store: Store) -> list[Element]:
    return elements_in(*expressions_of(store.clauses), *store.target.subscripts, store.value)


def whole_store(array: Array, source: Array | None, names: Sequence[str] = ()) -> Store:
    """Given the index names of the lines near it, a backend can run them in one loop."""
    if len(set(names)) != len(array.shape):
        names = [f"i_{dim}" for dim in range(len(array.shape))]
    indices = tuple(map(Index, names))
    ranges = tuple(Range(name, ZERO, size) for name, size in zip(names, array.shape, strict=True))
    value = (
        Element(source.name, indices, source.is_integer) if source else Number(0, array.is_integer)
    )
    return Store(Element(array.name, indices, array.is_integer), value, ranges)


def as_reduction(store: Store) -> Store:
    """`out[m] += x[m, k]` adds a sum over k, which backends know how to make quickly."""
    free, first = free_indices(store.target), len(store.clauses)
    for position, clause in reversed([*enumerate(store.clauses)]):
        if isinstance(clause, Range) and clause.index in free:
            break
        first = position if isinstance(clause, Range) else first
    inner = store.clauses[first:]
    # Were the loops empty, the target would not be touched, and so need not be in range.
    if not (store.combine and inner and all(isinstance(s, Index) for s in store.target.subscripts)):
        return store
    reducer = {"add": "sum", "mul": "prod"}.get(store.combine, store.combine)
    value = Reduce(reducer, inner, store.value, store.target.is_integer)
    return replace(store, value=value, clauses=store.clauses[:first])


def with_distinct_indices(store: Store, taken: set[str]) -> Store:
    """No reduction in it then has an index whose name is that of a loop round it."""
    taken = taken | {each.index for each in store.ranges}

    def apart(node: Expr) -> Expr:
        return substituted(node, {}, taken)

    clauses: list[Clause] = [
        Range(c.index, apart(c.start), apart(c.stop)) if isinstance(c, Range) else apart(c)
        for c in store.clauses
    ]
    target = replace(store.target, subscripts=tuple(map(apart, store.target.subscripts)))
    return Store(target, apart(store.value), tuple(clauses), store.combine)
