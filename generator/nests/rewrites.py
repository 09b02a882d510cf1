"""Stores rewritten so that more of their work can be done at once."""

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
    parts_of,
)
from opforge.core.nest import (
    ONE,
    ZERO,
    Array,
    Store,
    Sweep,
    evaluated_by,
    free_indices,
    free_under,
    integer,
    is_inside,
    is_integer,
    needed_clauses,
    substituted,
    unused_name,
)

Size = Number | Uniform
# Makes an array from a hint of its name, its shape and whether it holds integers; gives its name.
NewArray = Callable[[str, Sequence[Size], bool], str]
_REDUCERS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}
_NEVER = Apply("nonzero", (ZERO,), True)


def is_whole(loop: Range) -> bool:
    return loop.start == ZERO and isinstance(loop.stop, Size)


def shape_of(loops: Sequence[Range]) -> list[Size]:
    return [each.stop for each in loops if isinstance(each.stop, Size)]


def at_turn(store: Store, sweep: Sweep, turn: Expr) -> Store:
    """`turn` goes up the sweep's range, whichever way its index runs."""
    over, index = sweep.over, turn
    if sweep.backwards != _NEVER:
        mirrored = integer("sub", integer("sub", over.stop, ONE), integer("sub", turn, over.start))
        index = Apply("select", (sweep.backwards, mirrored, turn), True)
    taken = {each.index for each in store.ranges}

    def moved(node: Expr) -> Expr:
        return substituted(node, {over.index: index}, taken)

    clauses = tuple(
        Range(each.index, moved(each.start), moved(each.stop))
        if isinstance(each, Range)
        else moved(each)
        for each in store.clauses
    )
    target = replace(store.target, subscripts=tuple(map(moved, store.target.subscripts)))
    return Store(target, moved(store.value), clauses, store.combine)


def as_reduction(store: Store, arrays: Mapping[str, Array], outer: Sequence[Range] = ()) -> Store:
    """`out[i] += x[i, j]` as `out[i] += SUM(x[i, j] for j)`, which keeps a long sum's digits."""
    target, array = store.target, arrays[store.target.name]
    kept = [each for each in store.ranges if each.index in free_indices(target)]
    # A narrow integer wraps as it is stored, which changes the highest but not a sum.
    may_wrap = array.is_integer and store.combine in ("max", "min")
    if not store.combine or may_wrap or len(kept) == len(store.ranges):
        return store
    loops = (*outer, *kept)  # the target is now touched even where no term reaches it
    if not all(is_inside(array, dim, each, loops) for dim, each in enumerate(target.subscripts)):
        return store
    inner = tuple(clause for clause in store.clauses if clause not in kept)
    total = Reduce(_REDUCERS[store.combine], inner, store.value, array.is_integer)
    return Store(target, total, tuple(kept), store.combine)


def hoisted(store: Store, new_array: NewArray) -> list[Store]:
    """The store, after others for the reductions that its loops would make again and again."""
    ahead: list[Store] = []
    made: dict[tuple[Expr, tuple[Clause, ...]], Element] = {}

    def visit(node: Reduce, clauses: tuple[Clause, ...]) -> Expr:
        needed = needed_clauses(clauses, node)
        loops = [clause for clause in needed if isinstance(clause, Range)]
        is_repeated = len(loops) < sum(isinstance(clause, Range) for clause in clauses)
        if not (is_repeated and all(map(is_whole, loops))):
            return replace(node, value=_with_reductions(node.value, clauses + node.clauses, visit))
        if (node, needed) not in made:
            element = _new_element(new_array, f"{store.target.name}_{node.name}", loops, node)
            made[node, needed] = element
            ahead.extend(hoisted(Store(element, node, needed), new_array))
        return made[node, needed]

    last = replace(store, value=_with_reductions(store.value, store.clauses, visit))
    return [*ahead, last]


def _new_element(new_array: NewArray, hint: str, loops: Sequence[Range], node: Reduce) -> Element:
    name = new_array(hint, shape_of(loops), node.is_integer)
    return Element(name, tuple(Index(each.index) for each in loops), node.is_integer)


def _with_reductions(
    node: Expr, clauses: tuple[Clause, ...], visit: Callable[[Reduce, tuple[Clause, ...]], Expr]
) -> Expr:
    """Visits each outermost reduction, with the clauses under which it is made."""
    match node:
        case Reduce():
            return visit(node, clauses)
        case Element():
            subscripts = tuple(_with_reductions(each, clauses, visit) for each in node.subscripts)
            return replace(node, subscripts=subscripts)
        case Apply("select" | "and" | "or", (test, *arms)):
            test = _with_reductions(test, clauses, visit)
            pairs = zip(arms, [test, Apply("not", (test,))][node.name == "or" :], strict=False)
            arms = [_with_reductions(arm, (*clauses, guard), visit) for arm, guard in pairs]
            return replace(node, args=(test, *arms))
        case Apply():
            return replace(node, args=tuple(_with_reductions(a, clauses, visit) for a in node.args))
    return node


def claimed(
    store: Store, racing: Sequence[Range], shape: Sequence[Size], new_array: NewArray
) -> tuple[Store, Store]:
    """For loops whose turns may write to one place. Each turn first claims its places with its
    rank, and then writes to those where no later turn has."""
    rank: Expr = ZERO
    for loop in racing:
        earlier = rank if rank == ZERO else integer("mul", rank, loop.stop)
        rank = integer("add", earlier, Index(loop.index))
    rank = integer("add", rank, ONE)
    # An index that only moves along its own dim needs no claims of its own.
    subscripts, clauses = dict(enumerate(store.target.subscripts)), list(store.clauses)
    for loop in filter(is_whole, store.ranges):
        dim = store.distinct.get(loop.index)
        others = [each for other, each in subscripts.items() if other != dim]
        used = set[str]().union(*map(free_indices, (*others, *expressions_of(clauses))))
        if dim is not None and loop.index not in used:
            del subscripts[dim]
            clauses.remove(loop)
    name = new_array(f"{store.target.name}_claims", [shape[dim] for dim in subscripts], True)
    claim = Element(name, tuple(subscripts.values()), True)
    has_won = Apply("eq", (claim, rank), True)
    return Store(claim, rank, tuple(clauses)), replace(store, clauses=(*store.clauses, has_won))


def in_parts(store: Store, parts: Uniform, new_array: NewArray) -> tuple[list[Store], Store]:
    """Stores that each reduce a part of an outermost reduction, and the store that joins them."""
    splitter = _Splitter(store, parts, new_array)
    guards = tuple(clause for clause in store.clauses if not isinstance(clause, Range))
    value = _with_reductions(store.value, guards, splitter.replaced)
    return splitter.stores, replace(store, value=value)


class _Splitter:
    def __init__(self, store: Store, parts: Uniform, new_array: NewArray) -> None:
        self._store, self._parts, self._new_array = store, parts, new_array
        nodes = [part for node in evaluated_by(store) for part in parts_of(node)]
        owners: list[Store | Reduce] = [store, *(n for n in nodes if isinstance(n, Reduce))]
        used = {c.index for each in owners for c in each.clauses if isinstance(c, Range)}
        self._part = Range(unused_name("part", used | {""}), ZERO, parts)
        self._done: dict[tuple[Expr, tuple[Clause, ...]], Expr] = {}
        self.stores: list[Store] = []

    def replaced(self, node: Reduce, guards: tuple[Clause, ...]) -> Expr:
        if not any(isinstance(clause, Range) for clause in node.clauses):
            return node
        if (node, guards) not in self._done:
            split = self._search if node.name.startswith("arg") else self._total
            self._done[node, guards] = split(node, guards)
        return self._done[node, guards]

    def _total(self, node: Reduce, guards: tuple[Clause, ...]) -> Expr:
        """The parts take terms in turn, so that neighbouring invocations read neighbours."""
        at, loop = next((k, c) for k, c in enumerate(node.clauses) if isinstance(c, Range))
        first = integer("add", loop.start, Index(self._part.index))
        count = self._share(integer("sub", _end_of(loop), first))
        index = integer("add", first, integer("mul", Index(loop.index), self._parts))
        inner = substituted(replace(node, clauses=node.clauses[at + 1 :]), {loop.index: index})
        assert isinstance(inner, Reduce)
        clauses = (*node.clauses[:at], Range(loop.index, ZERO, count), *inner.clauses)
        is_along = runs_along_rows(node.value, loop.index)
        partial = self._stored(replace(inner, clauses=clauses), guards, is_along)
        return Reduce(node.name, (self._part,), partial, node.is_integer)

    def _search(self, node: Reduce, guards: tuple[Clause, ...]) -> Expr:
        """The parts are stretches, so the first of equals is in the first part that has one."""
        loop, *rest = node.clauses
        assert isinstance(loop, Range)
        if rest:  # a part with no candidate would look like one whose best is an infinity
            return node
        length = self._share(integer("sub", _end_of(loop), loop.start))
        start = integer("add", loop.start, integer("mul", Index(self._part.index), length))
        stretch = Range(loop.index, start, integer("min", integer("add", start, length), loop.stop))
        extreme = Reduce(node.name[3:], (stretch,), node.value, is_integer(node.value))
        best = Reduce(node.name, (self._part,), self._stored(extreme, guards, True), True)
        places = self._stored(replace(node, clauses=(stretch,)), guards, True)
        return replace(places, subscripts=(*places.subscripts[:-1], best))

    def _share(self, count: Expr) -> Expr:
        rounded_up = integer("add", count, integer("sub", self._parts, ONE))
        return integer("floor_div", rounded_up, self._parts)

    def _stored(self, node: Reduce, guards: tuple[Clause, ...], is_part_last: bool) -> Element:
        outer = [each for each in self._store.ranges if each.index in free_under(guards, node)]
        loops = [*outer, self._part] if is_part_last else [self._part, *outer]
        element = _new_element(self._new_array, f"{self._store.target.name}_parts", loops, node)
        self.stores.append(Store(element, node, (*loops, *guards)))
        return element


def _end_of(loop: Range) -> Expr:
    """Never before its start, so that no length wraps round."""
    return loop.stop if loop.start == ZERO else integer("max", loop.start, loop.stop)


def runs_along_rows(node: Expr, index: str) -> bool:
    """Whether the index moves along the last dim of the array with the most dims."""
    elements = [part for part in parts_of(node) if isinstance(part, Element)]
    deepest = max(elements, key=lambda each: len(each.subscripts), default=None)
    return not (deepest and deepest.subscripts) or index in free_indices(deepest.subscripts[-1])
