"""How far a loop can run, when its ends depend on other indices or on data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge.core.expr import Apply, Clause, Element, Expr, Index, Range, expressions_of
from opforge.core.integer_bounds import Bounds
from opforge.core.nest import elements_in, free_indices, integer, with_elements

from .frames import Frame, Linear

_SHORT = 4096  # a bound that the entry itself gives, as in range(min(lengths[b], W)), is believed


@dataclass(frozen=True)
class Extent:
    """The turns that matter lie from `low` up to `high`, and one run has at most `longest`."""

    low: int
    high: int
    longest: int
    # Whether the ends cut a part out of something that is padded, so that a mask wastes little.
    is_padded: bool


def extent_of(loop: Range, later: Sequence[Clause], body: Sequence[Expr], frame: Frame) -> Extent:
    """In a valid call no subscript leaves its dim, and that bounds the indices in it."""
    low, high = frame.bounds(loop.start)[0], frame.bounds(loop.stop)[1]
    longest = min(high - low, _lengths(loop, frame)[1])
    outer = free_indices(loop.start) | free_indices(loop.stop)
    is_padded = longest <= _SHORT or not (outer and elements_in(loop.start, loop.stop))
    inner = {loop.index, *(clause.index for clause in later if isinstance(clause, Range))}
    outside = Frame(frame.arrays, {k: v for k, v in frame.indices.items() if k not in inner})
    for element, is_read_each_turn in _certain_reads(later, body, outside):
        sizes = frame.arrays.shape(element.name)
        for subscript, size in zip(element.subscripts, sizes, strict=True):
            form = outside.linear(subscript)
            step = form.terms.get(Index(loop.index), 0)
            rest = form.plus(Linear(0, {Index(loop.index): step}), -1)
            if not step or any(loop.index in free_indices(term) for term in rest.terms):
                continue
            if is_read_each_turn:
                longest = min(longest, -(-size // abs(step)))
            if (others := outside.exact_bounds(rest)) is not None:
                ends = sorted(end // step for end in (-others[1], size - 1 - others[0]))
                low, high = max(low, ends[0]), min(high, ends[1] + 1)
            plain = (free_indices(each) for each in element.subscripts if not elements_in(each))
            is_padded |= outer <= frozenset[str]().union(*plain)
    return Extent(low, high, min(longest, high - low), is_padded)


def _lengths(loop: Range, frame: Frame) -> Bounds:
    """The ends of a window, as in range(max(i - 2, 0), min(i + 3, N)), move together."""
    pairs = itertools.product(_operands(loop.stop, "min"), _operands(loop.start, "max"))
    gaps = (frame.bounds(integer("sub", stop, start)) for stop, start in pairs)
    shortest, longest = map(min, zip(*gaps, strict=True))
    return shortest, longest


def _operands(node: Expr, name: str) -> Iterator[Expr]:
    if isinstance(node, Apply) and node.name == name:
        for arg in node.args:
            yield from _operands(arg, name)
    else:
        yield node


def _certain_reads(
    clauses: Sequence[Clause], body: Sequence[Expr], frame: Frame
) -> list[tuple[Element, bool]]:
    """The elements that every turn which reaches the body has read, and whether all turns do."""
    found: list[tuple[Element, bool]] = []
    is_reached = True

    def note(element: Element, under: tuple[Clause, ...]) -> Expr:
        if all(is_passed(clause, frame) for clause in under):
            found.append((element, is_reached))
        return element

    for clause in clauses:
        for node in expressions_of([clause]):
            with_elements(node, (), note)
        is_reached &= is_passed(clause, frame)
    for node in body:
        with_elements(node, (), note)
    return found


def is_passed(clause: Clause, frame: Frame) -> bool:
    """Whether what follows the clause is sure to run."""
    if isinstance(clause, Range):
        return _lengths(clause, frame)[0] > 0
    return frame.decided(clause) is True
