"""Chooses the index that vector lanes run along, from a rough count of the instructions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opforge.core.expr import (
    FLOAT_FUNCTIONS,
    Apply,
    Clause,
    Element,
    Expr,
    Index,
    Number,
    Range,
    Reduce,
    children_of,
    expressions_of,
    parts_of,
)
from opforge.core.nest import ONE, Store, elements_in, free_indices, is_fixed, step_of

from ...nests.contractions import Contraction
from .words import Word

COSTLY = (*FLOAT_FUNCTIONS, "pow", "fmod", "mod", "floor_div")
_LANES = 16
_UNKNOWN_LENGTH = 64
_COSTS = {"row": 1, "spread": 2, "wrapped": 2, "interleaved": 3, "strided": 14, "gather": 30}
_ACROSS_LANES = 10


@dataclass(frozen=True)
class Access:
    """How an element moves from lane to lane."""

    kind: str  # a key of _COSTS
    dim: int = -1  # of a subscript that is `rest + first // divisor`, or with %
    rest: Expr | None = None
    first: Expr = ONE
    divisor: Expr = ONE


def access_of(element: Element, index: str) -> Access:
    moving = [dim for dim, each in enumerate(element.subscripts) if index in free_indices(each)]
    steps = [step_of(element.subscripts[dim], index) for dim in moving]
    if None not in steps:
        step = steps[0] if moving == [len(element.subscripts) - 1] else None
        if step == Number(element.width if isinstance(element, Word) else 1, True):
            return Access("row")
        is_near = step in (Number(2, True), Number(4, True)) and not element.is_integer
        return Access("interleaved" if is_near else "strided")
    subscript, rest = element.subscripts[moving[0]], None
    if isinstance(subscript, Apply) and subscript.name == "add":
        rest, subscript = sorted(subscript.args, key=lambda term: index in free_indices(term))
    match subscript:
        case Apply("floor_div" | "mod" as name, (first, divisor)) if len(moving) == 1:
            others = free_indices(divisor) | free_indices(rest or ONE)
            if step_of(first, index) == ONE and index not in others:
                kind = "spread" if name == "floor_div" else "wrapped"
                return Access(kind, moving[0], rest, first, divisor)
    return Access("gather")


def with_lanes_last(clauses: Sequence[Clause], index: str, may_move: bool) -> list[Clause] | None:
    """The clauses with that index's loop innermost, if no guard would then be passed too early."""
    position = next(k for k, c in enumerate(clauses) if isinstance(c, Range) and c.index == index)
    loop, later = clauses[position], clauses[position + 1 :]
    moving = [index in free_indices(Apply("all", tuple(expressions_of([c])))) for c in later]
    ranges = [k for k, clause in enumerate(later) if isinstance(clause, Range)]
    if not ranges:
        return list(clauses)
    if not (may_move and is_fixed(loop)) or any(moving[: ranges[-1] + 1]):
        return None
    return [*clauses[:position], *later[: ranges[-1] + 1], loop, *later[ranges[-1] + 1 :]]


def store_lanes(store: Store, excluded: Sequence[str] = ()) -> str | None:
    """None if the store is best made one element at a time."""
    if isinstance(store.target, Word):
        return None
    nodes = [*expressions_of(store.clauses), store.target, store.value]
    costs: dict[str | None, float] = {}
    for each in reversed(store.ranges):
        index = each.index
        steps = [step_of(subscript, index) for subscript in store.target.subscripts]
        order = with_lanes_last(store.clauses, index, index in store.distinct)
        is_apart = None not in steps and any(isinstance(s, Number) and s.value for s in steps)
        if order and is_apart and index not in excluded:
            costs[index] = _cost(nodes, _lengths(order), index)
    costs[None] = _cost(nodes, _lengths(store.clauses), None)
    return min(costs, key=costs.__getitem__)


def reduce_lanes(node: Reduce) -> str | None:
    costs = _ways_to_reduce(node, {})
    return min(costs, key=costs.__getitem__)


def _lengths(clauses: Sequence[Clause]) -> dict[str, float]:
    return {clause.index: length_of(clause) for clause in clauses if isinstance(clause, Range)}


def length_of(loop: Range) -> float:
    if isinstance(loop.start, Number) and isinstance(loop.stop, Number):
        return max(loop.stop.value - loop.start.value, 1)
    return _UNKNOWN_LENGTH


def _times(
    node: Expr, lengths: Mapping[str, float], lane: str | None, also: Sequence[str] = ()
) -> float:
    """How often it is evaluated, once it is hoisted. `lengths` has the loops in their order."""
    loops = _around(Apply("all", (node, *map(Index, also))), lengths)
    return math.prod(math.ceil(n / _LANES) if index == lane else n for index, n in loops.items())


def _ways_to_reduce(node: Reduce, outer: Mapping[str, float]) -> dict[str | None, float]:
    own = _lengths(node.clauses)
    nodes = [*expressions_of(node.clauses), node.value]
    costs: dict[str | None, float] = {}
    for index in (*reversed(own), None):
        if order := with_lanes_last(node.clauses, index, True) if index else node.clauses:
            lengths = {**outer, **_lengths(order)}
            terms = _times(node, lengths, index, list(own))
            across = _ACROSS_LANES * _times(node, outer, None) * (index is not None)
            costs[index] = _cost(nodes, lengths, index) + terms + across
    return costs


def _cost(nodes: Sequence[Expr], lengths: Mapping[str, float], lane: str | None) -> float:
    total, pending, seen = 0.0, list(nodes), set[Expr]()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        varies = lane in free_indices(node)
        if isinstance(node, Reduce):
            total += (
                _lanes_outside(node, lengths, lane)
                if varies
                else min(_ways_to_reduce(node, _around(node, lengths)).values())
            )
            continue
        if isinstance(node, Element) and lane and varies:
            access = access_of(node, lane)
            is_last = access.dim in (-1, len(node.subscripts) - 1)
            total += (_COSTS[access.kind] + 2 * (not is_last)) * _times(node, lengths, lane)
            if access.kind != "gather":
                continue
        elif isinstance(node, Element | Apply):
            total += _own_cost(node, varies) * _times(node, lengths, lane)
        pending += children_of(node)
    return total


def _around(node: Expr, lengths: Mapping[str, float]) -> dict[str, float]:
    """The loops that it stays inside, once it is hoisted."""
    free, loops = free_indices(node), list(lengths)
    depth = max((k + 1 for k, index in enumerate(loops) if index in free), default=0)
    return {index: lengths[index] for index in loops[:depth]}


def _own_cost(node: Element | Apply, varies: bool) -> int:
    if not (isinstance(node, Apply) and node.name in COSTLY):
        return 1
    is_shift = node.is_integer and isinstance(node.args[-1], Number)
    return 1 if is_shift else 60 if node.is_integer and varies else 12


def _lanes_outside(node: Reduce, lengths: Mapping[str, float], lane: str | None) -> float:
    """Every lane takes the same turns of the reduction's loops."""
    loops = [clause for clause in node.clauses if isinstance(clause, Range)]
    if any(lane in free_indices(end) for end in expressions_of(loops)):
        return math.inf
    own = _lengths(loops)
    inner = {**lengths, **own}
    terms = _times(node, inner, lane, list(own))
    return _cost([*expressions_of(node.clauses), node.value], inner, lane) + terms


def vectors_at_once(nodes: Sequence[Expr], lane: str) -> int:
    """Enough to hide the wait for each result, but few enough to stay in registers."""
    parts = [part for node in nodes for part in parts_of(node) if lane in free_indices(part)]
    if len(parts) > 150 or any(isinstance(p, Reduce) and p.name.startswith("arg") for p in parts):
        return 1
    if any(
        isinstance(p, Element) and access_of(p, lane).kind in ("gather", "strided") for p in parts
    ):
        return 1
    if any(isinstance(p, Element) and access_of(p, lane).kind == "interleaved" for p in parts):
        return 2
    if len(parts) > 50 or any(isinstance(p, Apply) and p.name in FLOAT_FUNCTIONS for p in parts):
        return 2
    return 8 if sum(isinstance(part, Reduce) for part in parts) == 1 else 4


def lines_are_columns(product: Contraction) -> bool:
    """Whether the right factor is cheaper to make along the depth than across it."""
    along, across = product.depth[-1].index, product.columns[-1].index
    return _awkward(product.right, along) < _awkward(product.right, across)


def _awkward(node: Expr, index: str) -> int:
    moving = [element for element in elements_in(node) if index in free_indices(element)]
    return sum(access_of(element, index).kind in ("strided", "gather") for element in moving)
