"""Finds the loops whose turns pass no value to each other, and so may run at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opforge.core.expr import Element, Index, Number, Range, Uniform
from opforge.core.nest import ZERO, Array, Statement, Store, elements_in, evaluated_by, stores_of


def elements_of(statements: Sequence[Statement]) -> list[Element]:
    """Those that they read, and those that they write."""
    read = elements_in(*(node for each in statements for node in evaluated_by(each)))
    return [*read, *(store.target for store in stores_of(statements))]


def parallel_loops(store: Store) -> list[Range]:
    return [
        each
        for each in store.ranges
        if each.index in store.distinct
        and each.start == ZERO
        and isinstance(each.stop, Number | Uniform)
    ]


def shared_loops(statements: Sequence[Statement], arrays: Mapping[str, Array]) -> list[Range]:
    """The loops that every store has, and across whose turns no value is passed."""
    stores = stores_of(statements)
    loops = [parallel_loops(store) for store in stores]
    common = [each for each in max(loops, key=len) if all(each in own for own in loops)]
    if len(stores) == 1 and stores[0] in statements:
        return common
    written = {store.target.name for store in stores}
    views = [arrays[name].root for name in written if arrays[name].root]
    if len(set(views)) < len(views):
        return []
    elements = [element for element in elements_of(statements) if element.name in written]
    return [each for each in common if _keeps_to_itself(each.index, elements, arrays)]


def _keeps_to_itself(index: str, elements: Sequence[Element], arrays: Mapping[str, Array]) -> bool:
    dims: dict[str, set[int]] = {}
    for element in elements:
        name = arrays[element.name].home or element.name  # the two may share their memory
        own = {dim for dim, each in enumerate(element.subscripts) if each == Index(index)}
        dims[name] = dims.get(name, own) & own
    return all(dims.values())
