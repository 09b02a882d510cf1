"""What a loop nest uses each argument's values for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opforge.core.expr import Clause, Element, Number, Range, Reduce, children_of, parts_of
from opforge.core.nest import (
    ONE,
    Nest,
    arrays_read,
    elements_in,
    evaluated_by,
    leaves_of,
    stores_of,
)
from opforge.core.op import OpDef

Part = tuple[int | slice, ...]  # of an array
WHOLE: Part = ()


@dataclass(frozen=True)
class Role:
    counts: bool = False  # it sets the length of a loop
    is_offsets: bool = False  # neighbouring elements are read together, or one starts a loop
    # Columns such as `boxes[k, 0]`, which may each have a range of their own.
    parts: tuple[Part, ...] = (WHOLE,)


@functools.lru_cache(maxsize=16)
def roles_of(op: OpDef) -> dict[str, Role]:
    """For the arguments on whose values a subscript's check or a loop's length depends."""
    nest = op.body.nest
    if nest is None:
        return {}
    ranges = [clause for clause in _clauses(nest) if isinstance(clause, Range)]
    starting = _sources(nest, elements_in(*(each.start for each in ranges)))
    counting = starting | _sources(nest, elements_in(*(each.stop for each in ranges)))
    checked = {name for statement in nest.validation for name in arrays_read(statement)}
    reads: dict[str, set[Element]] = defaultdict(set)
    for statement in (*nest.validation, *nest.statements):
        for element in elements_in(*evaluated_by(statement)):
            reads[element.name].add(element)
    roles = {}
    for array in (nest.by_name[name] for name in sorted(checked | counting)):
        if op.schema.param(array.root):
            is_direct = all(each.spelling[:1] == (array.root,) for each in reads[array.name])
            parts = _parts(reads[array.name]) if is_direct else (WHOLE,)
            is_offsets = array.name in starting or any(map(_is_shifted, reads[array.name]))
            roles[array.root] = Role(array.name in counting, is_offsets, parts)
    return roles


def _clauses(nest: Nest) -> Iterator[Clause]:
    for statement in leaves_of((*nest.validation, *nest.statements)):
        yield from statement.clauses
        for node in evaluated_by(statement):
            yield from (c for p in parts_of(node) if isinstance(p, Reduce) for c in p.clauses)


def _sources(nest: Nest, elements: Iterable[Element]) -> set[str]:
    """Their arrays, and all that those are made from."""
    names = {element.name for element in elements}
    stores = stores_of((*nest.validation, *nest.statements))
    for store in stores * len(stores):
        if store.target.name in names:
            names |= arrays_read(store)
    return names


def _is_shifted(element: Element) -> bool:
    """As `offsets[b + 1]` is."""
    last = element.subscripts[-1] if element.subscripts else ONE
    return getattr(last, "name", "") in ("add", "sub") and ONE in children_of(last)


def _parts(elements: Iterable[Element]) -> tuple[Part, ...]:
    found = {
        tuple(int(each.value) if isinstance(each, Number) else None for each in element.subscripts)
        for element in elements
    }
    if len({tuple(n is None for n in place) for place in found}) != 1:
        return (WHOLE,)
    places = sorted(found, key=lambda place: [n or 0 for n in place])
    if all(n is None for n in places[0]):
        return (WHOLE,)
    return tuple(tuple(slice(None) if n is None else n for n in place) for place in places)
