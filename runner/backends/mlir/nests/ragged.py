"""A store's ragged runs, laid end to end. Its writes then keep their order, and a long run costs
no more than as many short ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opforge.core.integer_bounds import INT64

from ..ir.value import Value
from ..ops.gather import take_along
from ..routines.compaction import first_above
from ..routines.cumsum import running_sums
from ..stablehlo.loops import counted_loop
from .fields import Axis, Field, apply, count_of, masked
from .frames import Binding, Frame
from .loops import LONGEST_MASKED, Runs, Turn

_UNBOUNDED_CHUNK = 1024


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
