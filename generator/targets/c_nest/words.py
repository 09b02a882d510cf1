"""Finds bytes that are put together, lowest first, as in `x[k] | x[k + 1] << 8`, so that they can
be loaded as one word, and loops that take a word apart so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opforge.core.expr import Apply, Element, Expr, Index, Number, Range, Reduce
from opforge.core.nest import (
    ZERO,
    Array,
    Nest,
    Statement,
    Store,
    arrays_read,
    free_indices,
    free_under,
    integer,
    stores_of,
)


@dataclass(frozen=True)
class Word(Element):
    """The unsigned integer in `width` bytes, which follow this one along the last dim."""

    width: int = 2

    def from_bytes(self) -> Expr:
        *outer, last = self.subscripts
        value: Expr = Element(self.name, self.subscripts, True)
        for k in range(1, self.width):
            byte = Element(self.name, (*outer, integer("add", last, Number(k, True))), True)
            value = integer("bit_or", value, integer("shift_left", byte, Number(8 * k, True)))
        return value


def with_words(nest: Nest) -> tuple[Statement, ...]:
    """Its statements, in whose values the bytes of tensors that it only reads are joined."""
    written = {nest.by_name[store.target.name].root for store in stores_of(nest.statements)}
    arrays = {a.name: a for a in nest.arrays if a.dtypes == ("uint8",) and a.root not in written}
    return tuple(
        _as_one_store(replace(each, value=_joined(each.value, arrays)), nest.by_name)
        if isinstance(each, Store)
        else each
        for each in nest.statements
    )


def _as_one_store(store: Store, arrays: Mapping[str, Array]) -> Store:
    """`x[at + k] = word >> 8 * k`, for k below 2 or 4."""
    match store.target, store.value:
        case Element(name, (*outer, Apply("add", (first, Index(k))))), Apply(
            "shift_right", (word, shift)
        ):
            pass
        case _:
            return store
    if store.combine or arrays[name].dtypes != ("uint8",) or name in arrays_read(store):
        return store
    # If `first` moved, a word could reach into what another tile writes.
    if shift != integer("mul", Number(8, True), Index(k)) or store.collides or free_indices(first):
        return store
    for width in (2, 4):
        loop = Range(k, ZERO, Number(width, True))
        others = tuple(clause for clause in store.clauses if clause != loop)
        if loop in store.clauses and k not in free_under(others, *outer, word):
            return Store(Word(name, (*outer, first), True, (), width), word, others)
    return store


def _joined(node: Expr, arrays: Mapping[str, Array]) -> Expr:
    match node:
        case Apply("bit_or") if word := _as_word(node, arrays):
            return word
        case Apply():
            return replace(node, args=tuple(_joined(arg, arrays) for arg in node.args))
        case Reduce():
            return replace(node, value=_joined(node.value, arrays))
    return node


def _as_word(node: Expr, arrays: Mapping[str, Array]) -> Word | None:
    pieces = sorted(_pieces(node, 0), key=lambda piece: piece[0])
    first = pieces[0][1]
    if not (len(pieces) in (2, 4) and isinstance(first, Element) and first.name in arrays):
        return None
    # Such a first byte may seem to be in range whatever the guards say, where the last is not.
    if not first.subscripts or isinstance(first.subscripts[-1], Index | Number):
        return None
    *outer, last = first.subscripts
    base, offset = _split(last)
    for k, (shift, byte) in enumerate(pieces):
        if not (isinstance(byte, Element) and byte.name == first.name and shift == 8 * k):
            return None
        if [*byte.subscripts[:-1]] != outer or _split(byte.subscripts[-1]) != (base, offset + k):
            return None
    return Word(first.name, first.subscripts, True, first.spelling, len(pieces))


def _pieces(node: Expr, shift: int) -> Iterator[tuple[int, Expr]]:
    """What is joined by |, each with how far it is shifted."""
    match node:
        case Apply("bit_or", args):
            for arg in args:
                yield from _pieces(arg, shift)
        case Apply("shift_left", (inner, Number(int(count)))) if count >= 0:
            yield from _pieces(inner, shift + count)
        case _:
            yield shift, node


def _split(subscript: Expr) -> tuple[Expr, int]:
    """Into a part that varies, and the constants that are added to it."""
    match subscript:
        case Apply("add", (inner, Number(int(more)))):
            base, offset = _split(inner)
            return base, offset + more
    return subscript, 0
