"""A store's ragged runs, in forms that keep the order of its writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from opforge.core.expr import Apply, Index, Number, Range
from opforge.core.integer_bounds import INT64
from opforge.core.nest import (
    ONE,
    ZERO,
    Store,
    free_indices,
    integer,
    is_fixed,
    step_of,
    substituted,
)

from ..ir.value import Value
from ..ops.gather import take_along
from ..routines.compaction import first_above
from ..routines.cumsum import running_sums
from ..stablehlo.loops import counted_loop
from .extents import extent_of
from .fields import Axis, Field, apply, count_of, masked
from .frames import Binding, Frame
from .loops import LONGEST_MASKED, Runs, Turn

_UNBOUNDED_CHUNK = 1024


def along_target(store: Store, frame: Frame) -> Store:
    """For a dialect with no loops, where a run is masked out of a whole dim anyway. In
    `out[start[b] + k]`, k is made to count the dim itself, so no scatter has to sort the writes."""
    later = _fixed_tail(store)
    loop = store.clauses[-1 - len(later)] if store.clauses else None
    if not isinstance(loop, Range) or is_fixed(loop):
        return store
    index, target = Index(loop.index), store.target
    dims = [d for d, each in enumerate(target.subscripts) if loop.index in free_indices(each)]
    if len(dims) != 1 or step_of(place := target.subscripts[dims[0]], loop.index) != ONE:
        return store
    is_shifted_later = any(each.index in free_indices(place) for each in later)
    if is_shifted_later or extent_of(loop, later, (target, store.value), frame).is_padded:
        return store
    names = {each.index for each in store.ranges} | frame.indices.keys()
    turn = integer("sub", index, substituted(place, {loop.index: ZERO}, names))
    whole = Range(loop.index, ZERO, Number(frame.arrays.shape(target.name)[dims[0]], True))
    inside = Apply("ge", (turn, loop.start), True), Apply("lt", (turn, loop.stop), True)
    subscripts = tuple(index if d == dims[0] else s for d, s in enumerate(target.subscripts))
    return Store(
        replace(target, subscripts=subscripts),
        substituted(store.value, {loop.index: turn}, names),
        (*store.clauses[: -1 - len(later)], whole, *inside, *later),
    )


def _fixed_tail(store: Store) -> list[Range]:
    """The innermost loops that are the same for the whole call, short of the first clause."""
    tail = takewhile(is_fixed, reversed(store.clauses[1:]))
    return [clause for clause in tail if isinstance(clause, Range)][::-1]


def end_to_end(runs: Runs, room: int, states: Sequence[Value], turn: Turn) -> list[Value]:
    """Merges the runs and the axes round them into one axis, a chunk of points at a time. A chunk
    holds the longest run, and up to `room` points, so runs that do not overlap need one turn."""
    frame, builder, axes = runs.inner.frame, runs.inner.frame.builder, runs.inner.axes
    longest = runs.extent.longest if runs.extent.longest <= LONGEST_MASKED else _UNBOUNDED_CHUNK
    size = max(longest, min(room, longest * count_of(axes)))
    chunk = Axis(size, axes[0].depth)
    counts = masked(frame.guards, runs.counts, 0).grouped(axes)
    ends = running_sums(counts, 0)
    total = builder.reshape(builder.slice(ends, 0, ends.numel - 1, 1), ())

    def body(counter: Value, values: list[Value]) -> list[Value]:
        points = counter * size + builder.positions(size)
        owners = first_above(ends, points)

        def at_points(field: Field) -> Field:
            if not field.axes:
                return field
            return Field.of(take_along(field.grouped(axes), 0, owners), [chunk])

        indices = {
            name: Binding(at_points(binding.field), binding.bounds)
            for name, binding in frame.indices.items()
        }
        passed = Field.of(points - take_along(ends - counts, 0, owners), [chunk])
        indices[runs.index] = Binding(apply("add", at_points(runs.start), passed), INT64)
        is_real = Field.of(points < total, [chunk])
        inner = Frame(frame.arrays, indices, (is_real,))
        return turn(replace(runs.inner, frame=inner, axes=(chunk,), masks=(is_real,)), values)

    return counted_loop((total + (size - 1)).apply("quotient", size), states, body, 1)
