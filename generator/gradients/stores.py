"""The arrays of a loop nest that is being differentiated, and rewrites of its stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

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
    expressions_of,
)
from opforge.core.nest import (
    Array,
    Store,
    clauses_with_elements,
    free_indices,
    is_fixed,
    is_integer,
    with_elements,
)

from ..nests.stores import covers, whole_store
from .drafts import Names

# The reductions that have temporaries, by the clauses under which they were worked out.
Stored = dict[tuple[Expr, tuple[Clause, ...]], Expr]


class Arrays(dict[str, Array]):
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        self._indices: dict[str, list[str]] = {}

    def note(self, store: Store) -> None:
        """Lines are fused only if their indices have the same names."""
        names = [each.name for each in store.target.subscripts if isinstance(each, Index)]
        if len(names) == len(store.target.subscripts):
            self._indices[store.target.name] = names

    def whole(self, target: str, source: str | None = None) -> Store:
        """A copy, or zeros."""
        names = self._indices.get(target, ())
        return whole_store(self[target], self[source] if source else None, names)

    def add(
        self, hint: str, shape: Sequence[Number | Uniform], is_integer: bool, root: str = ""
    ) -> str:
        name = Names(self).new(hint)
        self[name] = Array(name, tuple(shape), is_integer, root=root)
        return name

    def like(self, model: str, hint: str, is_integer: bool | None = None) -> str:
        """A new temporary."""
        array = self[model]
        name = self.add(hint, array.shape, array.is_integer if is_integer is None else is_integer)
        self._indices[name] = self._indices.get(model, [])
        return name

    def covers(self, store: Store) -> bool:
        return covers(store, self[store.target.name])


def with_reads(store: Store, change: Callable[[Element], Expr]) -> Store:
    def visit(element: Element, _: object) -> Expr:
        return change(element)

    places = tuple(with_elements(each, (), visit) for each in store.target.subscripts)
    return Store(
        replace(store.target, subscripts=places),
        with_elements(store.value, (), visit),
        clauses_with_elements(store.clauses, (), visit),
        store.combine,
    )


def reads_renamed(store: Store, names: Mapping[str, str]) -> Store:
    return with_reads(store, lambda e: replace(e, name=names.get(e.name, e.name)))


def with_reductions_stored(store: Store, arrays: Arrays, known: Stored) -> list[Store]:
    """A gradient reads a reduction's value at each of its terms, so that gets a temporary, unless
    data gives its shape. The store itself comes last."""
    done: list[Store] = []

    def rewritten(node: Expr, clauses: tuple[Clause, ...], is_kept: bool = False) -> Expr:
        match node:
            case Apply("select", (test, then, otherwise)):
                test = rewritten(test, clauses)
                arms = (then, test), (otherwise, Apply("not", (test,)))
                args = (test, *(rewritten(arm, (*clauses, guard)) for arm, guard in arms))
                return replace(node, args=args)
            case Apply("and" | "or", (first, *rest)):  # which may not be reached
                return replace(node, args=(rewritten(first, clauses), *rest))
            case Apply(_, args):
                return replace(node, args=tuple(rewritten(arg, clauses) for arg in args))
            case Reduce():
                under = _needed(clauses, free_indices(node))
                inner = replace(node, value=rewritten(node.value, (*clauses, *node.clauses)))
                loops = [clause for clause in under if isinstance(clause, Range)]
                if is_kept or not all(map(_has_size, loops)):
                    return inner
                if (inner, under) not in known:
                    sizes = [loop.stop for loop in loops if isinstance(loop.stop, Number | Uniform)]
                    name = arrays.add(f"{store.target.name}_{node.name}", sizes, is_integer(node))
                    element = Element(
                        name, tuple(Index(loop.index) for loop in loops), is_integer(node)
                    )
                    known[inner, under] = element
                    done.append(Store(element, inner, under))
                    arrays.note(done[-1])
                return known[inner, under]
        return node

    is_sum = isinstance(store.value, Reduce) and store.value.name == "sum"
    value = rewritten(store.value, store.clauses, is_sum)
    return [*done, replace(store, value=value)]


def _needed(clauses: Sequence[Clause], free: frozenset[str]) -> tuple[Clause, ...]:
    """The loops that a value depends on, and the guards that depend on no others."""
    kept: list[Clause] = []
    for clause in reversed(clauses):
        if not isinstance(clause, Range):
            kept.append(clause)
        elif clause.index in free:
            free = (free - {clause.index}).union(*map(free_indices, expressions_of([clause])))
            kept.append(clause)
        else:
            kept = [c for c in kept if isinstance(c, Range) or clause.index not in free_indices(c)]
    return tuple(reversed(kept))


def _has_size(loop: Range) -> bool:
    return is_fixed(loop) and isinstance(loop.start, Number) and loop.start.value >= 0
