"""Fuses statements into groups that go through their shared indices together, a tile at a time.
A temporary that only one group uses then needs room for only a tile, and stays in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opforge.core.expr import Element, Index, Number, Range, Uniform
from opforge.core.nest import (
    ZERO,
    Array,
    Check,
    Statement,
    Store,
    elements_in,
    evaluated_by,
    leaves_of,
    stores_of,
)

from .contractions import Contracted, contracted
from .lanes import store_lanes


@dataclass(frozen=True)
class Group:
    statements: tuple[Statement, ...]
    shared: tuple[Range, ...] = ()  # threads share these out; a tile has a block of the last

    @property
    def has_checks(self) -> bool:
        return any(isinstance(each, Check) for each in leaves_of(self.statements))

    @property
    def elements(self) -> list[Element]:
        """Those that it reads, and those that it writes."""
        read = elements_in(*(node for each in self.statements for node in evaluated_by(each)))
        return [*read, *(store.target for store in stores_of(self.statements))]

    def lanes_of(self, store: Store) -> str | None:
        return store_lanes(store, [each.index for each in self.shared[:-1]])


def grouped(
    statements: Sequence[Statement], arrays: Mapping[str, Array]
) -> list[Group | Contracted]:
    groups: list[Group | Contracted] = []
    for statement in statements:
        last = groups[-1] if groups else None
        if isinstance(statement, Store) and (found := contracted(statement, arrays)):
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
    shared = _shared(group, arrays)
    if isinstance(statement, Store) and statement.collides:  # whole rows are moved at a time
        shared = [each for each in shared if each.index != store_lanes(statement)]
    return _tiled(group, shared)


def _fused(group: Group, statement: Statement, arrays: Mapping[str, Array]) -> Group | None:
    """Only if that leaves as much to share among threads as the smaller of the two had."""
    both = Group((*group.statements, statement))
    scatters = [each for each in both.statements if isinstance(each, Store) and each.collides]
    if both.has_checks or scatters:
        return None
    shared = _shared(both, arrays)
    least = min(len(group.shared), len(_shared(Group((statement,)), arrays)))
    if len(shared) < least or (not shared and any(map(_parallel, stores_of(both.statements)))):
        return None
    return _tiled(both, shared)


def _parallel(store: Store) -> list[Range]:
    return [
        each
        for each in store.ranges
        if each.index in store.distinct
        and each.start == ZERO
        and isinstance(each.stop, Number | Uniform)
    ]


def _shared(group: Group, arrays: Mapping[str, Array]) -> list[Range]:
    """The loops that every store has, and across whose turns no value is passed."""
    stores = stores_of(group.statements)
    deepest = max(stores, key=lambda store: len(_parallel(store)))
    common = [each for each in _parallel(deepest) if all(each in _parallel(s) for s in stores)]
    if len(stores) == 1 and stores[0] in group.statements:
        return common
    written = {store.target.name for store in stores}
    views = [arrays[name].root for name in written if arrays[name].root]
    if len(set(views)) < len(views):
        return []
    elements = [element for element in group.elements if element.name in written]
    return [each for each in common if _keeps_to_itself(each.index, elements, arrays)]


def _keeps_to_itself(index: str, elements: Sequence[Element], arrays: Mapping[str, Array]) -> bool:
    dims: dict[str, set[int]] = {}
    for element in elements:
        name = arrays[element.name].home or element.name  # the two may share their memory
        own = {dim for dim, each in enumerate(element.subscripts) if each == Index(index)}
        dims[name] = dims.get(name, own) & own
    return all(dims.values())


def _tiled(group: Group, shared: list[Range]) -> Group:
    """The index that the deepest store wants lanes along comes last."""
    deepest = max(reversed(stores_of(group.statements)), key=lambda store: len(store.ranges))
    lanes = store_lanes(deepest)
    return Group(group.statements, tuple(sorted(shared, key=lambda each: each.index == lanes)))


def private_dims(group: Group, array: Array) -> dict[str, int]:
    """For each shared index, the dim of a temporary that it subscripts throughout the group."""
    elements = [element for element in group.elements if element.name == array.name]
    return {
        each.index: next(
            dim
            for dim in range(len(array.shape))
            if all(element.subscripts[dim] == Index(each.index) for element in elements)
        )
        for each in group.shared
    }
