"""An element of an array at every point: by slices where its subscripts allow, or by a gather."""

from __future__ import annotations

import math
from collections.abc import Mapping

from opforge.core.expr import Apply, Element, Expr
from opforge.core.integer_bounds import within

from ..ir.value import Value, around, replaced
from ..stablehlo.loops import slice_at
from .fields import Axis, Field, apply
from .frames import Evaluate, Frame, Run


def read(element: Element, frame: Frame, of: Evaluate) -> Field:
    """In the array's dtype. Where a subscript is outside its dim, a guard discards the value."""
    arrays, builder = frame.arrays, frame.builder
    if arrays.is_empty(element.name):
        return Field(builder.constant(0, arrays.dtype(element.name)))
    source = arrays.read(element.name)
    axes: dict[int, Axis] = {}
    picks: dict[int, Expr] = {}
    for dim, subscript in enumerate(element.subscripts):
        if source.shape[dim] == 1:
            continue
        run, repeats = _repeated_run(subscript, frame)
        if run is None or run.axis in axes.values():
            picks[dim] = subscript
            continue
        source = _sliced(source, dim, run) if repeats == 1 else _repeated(source, dim, run, repeats)
        if run.axis:
            axes[dim] = run.axis
    if source.is_splat:
        return Field.of(source, ())
    single = [dim for dim, subscript in picks.items() if not frame.axes_of(subscript)]
    if single and builder.HAS_LOOPS:
        starts = {dim: of(picks.pop(dim), frame).value for dim in single}
        shape = tuple(1 if dim in single else size for dim, size in enumerate(source.shape))
        source = slice_at(source, starts, shape)
    if not picks:
        return Field.of(source, list(axes.values()))
    rows = row_numbers(picks, source.shape, frame, of)
    return _gathered(source, axes, list(picks), rows)


def _repeated_run(subscript: Expr, frame: Frame) -> tuple[Run | None, int]:
    """`i // n` stays on each element for n turns."""
    if isinstance(subscript, Apply) and subscript.name == "floor_div":
        run, (low, high) = frame.run_of(subscript.args[0]), frame.bounds(subscript.args[1])
        if run and (run.start, run.step) == (0, 1) and 0 < low == high < run.length:
            return run, low
    return frame.run_of(subscript), 1


def _sliced(source: Value, dim: int, run: Run) -> Value:
    builder, (first, count) = source.builder, run.inside(source.shape[dim])
    if count == 0:
        return builder.constant(0, source.dtype, replaced(source.shape, dim, run.length))
    part = builder.slice(source, dim, run.lowest(first, count), count, abs(run.step))
    part = builder.reverse(part, [dim]) if run.step < 0 else part
    return builder.pad(part, dim, first, run.length - first - count)


def _repeated(source: Value, dim: int, run: Run, repeats: int) -> Value:
    builder, count = source.builder, -(-run.length // repeats)
    part = builder.pad(source, dim, 0, count - source.shape[dim])
    column = builder.reshape(part, around(part.shape, dim, count, 1))
    spread = builder.broadcast(column, around(part.shape, dim, count, repeats))
    merged = builder.reshape(spread, replaced(part.shape, dim, count * repeats))
    return builder.slice(merged, dim, 0, run.length)


def row_numbers(
    subscripts: Mapping[int, Expr], shape: tuple[int, ...], frame: Frame, of: Evaluate
) -> Field:
    """The row-major position within those dims. It is in range whatever the subscripts hold."""
    builder = frame.builder
    dtype = builder.stored_dtype("int64")
    rows = Field(builder.constant(0, dtype))
    for dim, subscript in subscripts.items():
        if shape[dim] == 1:
            continue
        place, last = of(subscript, frame), shape[dim] - 1
        if not builder.has_int64:  # which also shows the dialect that it fits
            place = Field(builder.clamp_index(place.value, 0, last), place.axes)
        elif not within(frame.bounds(subscript), (0, last)):
            place = apply("min", apply("max", place, 0), last)
        rows = apply("add", apply("mul", rows, shape[dim]), place)
    return rows


def _gathered(source: Value, axes: Mapping[int, Axis], picked: list[int], rows: Field) -> Field:
    """The rows are picked anew along a batch dim, and one pick serves all of a window dim."""
    builder = source.builder
    batch = [dim for dim, axis in axes.items() if axis in rows.axes]
    window = [dim for dim in range(source.rank) if dim not in batch + picked]
    groups = batch, picked, window
    table = builder.transpose(source, batch + picked + window)
    table = builder.reshape(table, [math.prod(source.shape[d] for d in dims) for dims in groups])
    before, after = ([axes[dim] for dim in dims if dim in axes] for dims in (batch, window))
    own = [axis for axis in rows.axes if axis not in before]
    return Field.of(builder.emit_gather(table, rows.grouped(before, own)), before + own + after)
