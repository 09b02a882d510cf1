"""Lays out what a group uses within one tile.

The recurrences of a scan are independent, so lanes are best run across them. Its arrays are then
seen with that dim last, and one that is not dense that way is copied to a buffer, tile by tile."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from opforge.core.expr import Element, Expr, Index
from opforge.core.nest import (
    Array,
    Statement,
    Store,
    Sweep,
    arrays_read,
    clauses_with_elements,
    free_indices,
    is_inside,
    stores_of,
    with_elements,
)

from .groups import Group

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Buffered:
    """An array that may go through a buffer."""

    name: str
    dims: Mapping[str, int]  # of the tensor, for each shared index that it has
    is_filled: bool  # from the tensor, before the tile
    is_written: bool


@dataclass(frozen=True)
class Layout:
    group: Group
    arrays: Mapping[str, Array]
    private: tuple[str, ...]  # temporaries of which each worker has one tile
    buffered: tuple[Buffered, ...] = ()


def shared_dims(group: Group, name: str) -> dict[str, int]:
    """For each shared index that has one, the dim that it subscripts throughout the group."""
    elements = [element for element in group.elements if element.name == name]
    return {
        each.index: dim
        for each in group.shared
        for dim in range(len(elements[0].subscripts))
        if all(element.subscripts[dim] == Index(each.index) for element in elements)
    }


def laid_out(group: Group, arrays: Mapping[str, Array], private: Collection[str] = ()) -> Layout:
    across = _across_recurrences(group, arrays, private)
    if across is None:
        return Layout(group, arrays, tuple(private))
    group = replace(group, shared=tuple(sorted(group.shared, key=lambda r: r.index == across)))
    names = dict.fromkeys(element.name for element in group.elements)
    dims = {name: shared_dims(group, name) for name in names}
    homes = {arrays[name].home for name in names if name not in private}
    buffered = tuple(
        _buffered(group, arrays[name], dims[name])
        for name in names
        if across in dims[name] and name not in private and name not in homes
        if _can_buffer(group, arrays[name], dims[name])
    )
    moved = {name: dims[name][across] for name in (*private, *(each.name for each in buffered))}
    shapes = {name: _last(arrays[name].shape, dim) for name, dim in moved.items()}
    return Layout(
        replace(group, statements=tuple(_moved(each, moved) for each in group.statements)),
        {**arrays, **{name: replace(arrays[name], shape=shape) for name, shape in shapes.items()}},
        tuple(private),
        buffered,
    )


def _across_recurrences(
    group: Group, arrays: Mapping[str, Array], private: Collection[str]
) -> str | None:
    """The shared index that the results of a step run along, such as the channel."""
    shared = {each.index for each in group.shared}
    for sweep in (each for each in group.statements if isinstance(each, Sweep)):
        for store in reversed(stores_of([sweep])):
            others = [s for s in store.target.subscripts if s != Index(sweep.over.index)]
            is_result = store.target.name not in private or arrays[store.target.name].home
            if is_result and others and isinstance(others[-1], Index) and others[-1].name in shared:
                return others[-1].name
    return None


def _can_buffer(group: Group, array: Array, dims: Mapping[str, int]) -> bool:
    if array.is_integer or array.is_optional or array.home or "positions()" in array.root:
        return False
    shared = {each.index for each in group.shared}
    return all(
        is_inside(array, dim, subscript, group.shared)
        if dim in dims.values()
        else shared.isdisjoint(free_indices(subscript))
        for element in group.elements
        if element.name == array.name
        for dim, subscript in enumerate(element.subscripts)
    )


def _buffered(group: Group, array: Array, dims: Mapping[str, int]) -> Buffered:
    is_read = any(array.name in arrays_read(each) for each in group.statements)
    writes = [
        (store, (*store.clauses, *([each.over] if isinstance(each, Sweep) else [])))
        for each in group.statements
        for store in stores_of([each])
        if store.target.name == array.name
    ]
    is_covered = any(
        len(clauses) == len(array.shape) == len(set(store.target.subscripts))
        and all(
            isinstance(subscript, Index) and is_inside(array, dim, subscript, clauses)
            for dim, subscript in enumerate(store.target.subscripts)
        )
        for store, clauses in writes
    )
    return Buffered(array.name, dims, is_read or not is_covered, bool(writes))


def _last(items: tuple[_Item, ...], position: int) -> tuple[_Item, ...]:
    return *items[:position], *items[position + 1 :], items[position]


def _moved(statement: Statement, dims: Mapping[str, int]) -> Statement:
    """With that dim of each array last."""

    def visit(element: Element, _: object = None) -> Expr:
        if element.name not in dims:
            return element
        return replace(element, subscripts=_last(element.subscripts, dims[element.name]))

    if isinstance(statement, Sweep):
        steps = stores_of(_moved(each, dims) for each in statement.statements)
        return replace(statement, statements=tuple(steps))
    assert isinstance(statement, Store)
    target, value = (with_elements(each, (), visit) for each in (statement.target, statement.value))
    assert isinstance(target, Element)
    clauses = clauses_with_elements(statement.clauses, (), visit)
    return Store(target, value, clauses, statement.combine)
