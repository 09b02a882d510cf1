"""Fuses statements into groups that go through their shared indices together, a tile at a time.
A temporary that only one group uses then needs room for only a tile, and stays in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opforge.core.expr import Element, Expr, Range
from opforge.core.nest import (
    ONE,
    ZERO,
    Array,
    Check,
    Statement,
    Store,
    free_indices,
    is_fixed,
    leaves_of,
    step_of,
    stores_of,
)

from ...nests.contractions import Contracted, contracted
from ...nests.independence import elements_of, parallel_loops, shared_loops
from .bounds import bounds_of
from .lanes import store_lanes, with_lanes_last


@dataclass(frozen=True)
class Group:
    statements: tuple[Statement, ...]
    shared: tuple[Range, ...] = ()  # threads share these out; a tile has a block of the last

    @property
    def has_checks(self) -> bool:
        return any(isinstance(each, Check) for each in leaves_of(self.statements))

    @property
    def elements(self) -> list[Element]:
        return elements_of(self.statements)

    def lanes_of(self, store: Store) -> str | None:
        return store_lanes(store, [each.index for each in self.shared[:-1]])


def grouped(
    statements: Sequence[Statement], arrays: Mapping[str, Array]
) -> list[Group | Contracted]:
    def largest(node: Expr) -> int:
        return max(map(abs, bounds_of(node, arrays)))

    groups: list[Group | Contracted] = []
    for statement in statements:
        last = groups[-1] if groups else None
        if isinstance(statement, Store) and (found := contracted(statement, arrays, largest)):
            groups.append(found)
        elif isinstance(last, Group) and (fused := _fused(last, statement, arrays)):
            groups[-1] = fused
        else:
            groups.append(alone(statement, arrays))
    return groups


def alone(statement: Statement, arrays: Mapping[str, Array]) -> Group:
    group = Group((statement,))
    if group.has_checks:
        return group
    shared = shared_loops(group.statements, arrays)
    if isinstance(statement, Store) and statement.collides:  # whole rows are moved at a time
        shared = [each for each in shared if each.index != store_lanes(statement)]
    return _tiled(group, shared)


def _fused(group: Group, statement: Statement, arrays: Mapping[str, Array]) -> Group | None:
    """Only if that leaves as much to share among threads as the smaller of the two had."""
    both = Group((*group.statements, statement))
    scatters = [each for each in both.statements if isinstance(each, Store) and each.collides]
    if both.has_checks or scatters:
        return None
    shared = shared_loops(both.statements, arrays)
    least = min(len(group.shared), len(shared_loops([statement], arrays)))
    if len(shared) < least or (not shared and any(map(parallel_loops, stores_of(both.statements)))):
        return None
    return _tiled(both, shared)


def _tiled(group: Group, shared: list[Range]) -> Group:
    """The index that the deepest store wants lanes along comes last."""
    deepest = max(reversed(stores_of(group.statements)), key=lambda store: len(store.ranges))
    lanes = store_lanes(deepest)
    return Group(group.statements, tuple(sorted(shared, key=lambda each: each.index == lanes)))


def owned_dim(group: Group) -> int | None:
    """For a scatter of rows, the dim that is divided among threads if the tiles are too few."""
    store = group.statements[0]
    if not (len(group.statements) == 1 and isinstance(store, Store) and store.collides):
        return None
    lanes = group.lanes_of(store)
    order = lanes and with_lanes_last(store.clauses, lanes, True)
    if not (lanes and order and isinstance(order[-1], Range)):
        return None
    scattered = {each.index for each in store.ranges} - store.distinct.keys()
    for dim, subscript in enumerate(store.target.subscripts):
        step = step_of(subscript, lanes)
        can_skip = (step == ONE and not group.shared) or (step == ZERO and is_fixed(order[-1]))
        if can_skip and free_indices(subscript) & scattered:
            return dim
    return None
