"""A store at all of its points: as a box of its array where the subscripts allow, or a scatter."""

from __future__ import annotations

import math
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.expr import Expr, Index, Range
from opforge.core.nest import Store
from opforge.runner.backends.advanced_indexing import LONG_SUM

from ..ir.value import Value
from ..ops.boxes import Box
from ..ops.scatter import overwritten
from ..stablehlo.loops import update_at
from .fields import Axes, Field, apply, count_of, joined, joint_axes, masked
from .frames import Evaluate, Frame, Run
from .loops import Domain
from .ragged import along_target, end_to_end
from .reads import read, row_numbers
from .reductions import COMBINERS, Reduction, reduced
from .values import dtype_of, low_bits, saturated, value_of

_REDUCERS = {combiner: reducer for reducer, combiner in COMBINERS.items()}


def run_store(store: Store, frame: Frame) -> None:
    if frame.arrays.is_empty(store.target.name):
        return
    if not (frame.builder.HAS_LOOPS or store.combine):
        store = along_target(store, frame)
    _run(store, Domain(frame, store.clauses, (store.target, store.value)))


def _run(store: Store, domain: Domain) -> None:
    opened = domain.opened(value_of)
    if opened is None:
        return
    if not opened.rest:
        _Write(store, opened).run()
        return
    arrays, names = domain.frame.arrays, [store.target.name]

    def turn(inner: Domain, values: list[Value]) -> list[Value]:
        arrays.restore(names, values)
        _run(store, inner)
        return arrays.save(names)

    runs, states = opened.runs(value_of), arrays.save(names)
    if opened.axes:
        arrays.restore(names, end_to_end(runs, _room(store, runs.inner), states, turn))
    else:
        arrays.restore(names, runs.side_by_side(states, turn))


def _room(store: Store, inner: Domain) -> int:
    """How many turns of a ragged loop could overwrite different parts of the target."""
    later = {Index(clause.index) for clause in inner.rest if isinstance(clause, Range)}
    dims = zip(store.target.subscripts, inner.frame.arrays.shape(store.target.name), strict=True)
    return 0 if store.combine else math.prod(size for each, size in dims if each not in later)


def _last_along(
    axes: Axes, field: Field, masks: tuple[Field, ...]
) -> tuple[Field, tuple[Field, ...]]:
    """Its value at the last point of those axes where the masks hold, and whether there is one."""
    builder = field.value.builder
    turns = Field.of(builder.positions(count_of(axes)), axes)
    last = reduced("max", masked(masks, turns, -1), axes)
    kept = [axis for axis in joint_axes([field, last]) if axis not in axes]
    picks = apply("max", last, 0).grouped(kept, ())
    chosen = builder.emit_gather(field.grouped(kept, axes, ()), picks)
    return Field.of(chosen, kept), (apply("ge", last, 0),)


@dataclass(frozen=True)
class _Side:
    """Of a box. Where the run's start is known only when the module runs, that is `start`."""

    run: Run
    start: Value | None = None


class _Write:
    def __init__(self, store: Store, domain: Domain) -> None:
        self._store, self._frame = store, domain.frame
        self._axes, self._masks = domain.axes, domain.masks
        self._arrays, self._builder = domain.frame.arrays, domain.frame.builder
        self._name = store.target.name
        self._shape, self._stored = self._arrays.shape(self._name), self._arrays.dtype(self._name)
        self._dtype = dtype_of(store.value, domain.frame)
        self._of: Evaluate = value_of
        is_narrow = self._stored in dtypes.INTEGERS and self._stored != "int64"
        if is_narrow and self._dtype == "int64" and store.combine not in ("max", "min"):
            self._of, self._dtype = low_bits, "int32"

    def run(self) -> None:
        sides = [side for each in self._store.target.subscripts if (side := self._side(each))]
        axes = tuple(side.run.axis for side in sides if side.run.axis)
        is_box = len(sides) == len(self._shape) and len(set(axes)) == len(axes)
        is_moved = any(side.start for side in sides)
        is_box &= not is_moved or all(abs(side.run.step) == 1 for side in sides)
        if is_box:
            self._write_box(sides, axes)
        else:
            self._scatter()

    def _side(self, subscript: Expr) -> _Side | None:
        frame = self._frame
        if run := frame.run_of(subscript):
            return _Side(run)
        if not self._builder.HAS_LOOPS:
            return None
        terms = frame.linear(subscript).terms.items()
        match [(term, factor) for term, factor in terms if frame.axes_of(term)]:
            case [] if not frame.axes_of(subscript):
                return _Side(Run(0), value_of(subscript, frame).value)
            # Under a mask it may be partly outside, and would then be moved inside as a whole.
            case [(Index(name), 1)] if not self._masks and (axis := frame.indices[name].axis):
                at_start = frame.fixed(name, frame.indices[name].bounds[0])
                if not at_start.axes_of(subscript):
                    return _Side(Run(0, 1, axis), value_of(subscript, at_start).value)
        return None

    def _new_elements(self, axes: Axes) -> Field:
        store, frame, masks = self._store, self._frame, self._masks
        others = tuple(axis for axis in self._axes if axis not in axes)
        if not store.combine:
            new = self._of(store.value, frame).converted(self._stored)
            if others:
                new, masks = _last_along(others, new, masks)
            return masked(masks, new, read(store.target, frame, saturated)) if masks else new
        old = read(store.target, frame, saturated)
        reduction = Reduction(
            _REDUCERS[store.combine], store.value, self._dtype, value_of, self._of
        )
        inner = [mask for mask in masks if not set(mask.axes).isdisjoint(others)]
        new = apply(
            store.combine, old.converted(self._dtype), reduction.along(others, inner, frame)
        )
        reached = [mask for mask in masks if set(mask.axes).isdisjoint(others)]
        if inner and store.combine in ("max", "min"):
            reached.append(reduced("max", joined("and", inner), others))
        return masked(reached, new.converted(self._stored), old)

    def _write_box(self, sides: list[_Side], axes: Axes) -> None:
        builder = self._builder
        piece = builder.reshape(
            self._new_elements(axes).spread(axes), [s.run.length for s in sides]
        )
        starts = []
        for dim, (side, size) in enumerate(zip(sides, self._shape, strict=True)):
            first, count = side.run.inside(size)
            if count == 0:
                return
            piece = builder.slice(piece, dim, first, count)
            piece = builder.reverse(piece, [dim]) if side.run.step < 0 else piece
            starts.append(side.run.lowest(first, count))
        if any(side.start for side in sides):
            pairs = zip(sides, starts, strict=True)
            places = [side.start or builder.constant(start, "int64") for side, start in pairs]
            self._arrays.write(self._name, update_at(self._arrays.read(self._name), piece, places))
        else:
            pairs_ = zip(sides, piece.shape, strict=True)
            steps = tuple(abs(side.run.step) if count > 1 else 1 for side, count in pairs_)
            self._arrays.place(self._name, Box(piece, tuple(starts), steps))

    def _scatter(self) -> None:
        """A dim that an axis runs through from end to end is a batch dim if the rows or the masks
        depend on that axis, and else a window dim. The other dims are merged into rows."""
        builder, frame, subscripts = self._builder, self._frame, self._store.target.subscripts
        whole = {}
        for dim, run in enumerate(map(frame.run_of, subscripts)):
            if run and run.axis and (run.start, run.step, run.length) == (0, 1, self._shape[dim]):
                whole[run.axis] = dim
        picked = {dim: each for dim, each in enumerate(subscripts) if dim not in whole.values()}
        rows = row_numbers(picked, self._shape, frame, saturated)
        batch = [axis for axis in whole if axis in joint_axes([rows, *self._masks])]
        window = [axis for axis in whole if axis not in batch]
        points = [axis for axis in self._axes if axis not in whole]
        order = [*map(whole.__getitem__, batch), *picked, *map(whole.__getitem__, window)]
        moved = builder.transpose(self._arrays.read(self._name), order)
        length = math.prod(self._shape[dim] for dim in picked)
        table = self._scattered(
            builder.reshape(moved, (count_of(batch), length, count_of(window))),
            rows.grouped(batch, points),
            self._of(self._store.value, frame).grouped(batch, points, window),
            joined("and", self._masks).grouped(batch, points, ()) if self._masks else None,
        )
        back = [order.index(dim) for dim in range(len(order))]
        self._arrays.write(self._name, builder.transpose(builder.reshape(table, moved.shape), back))

    def _scattered(self, table: Value, rows: Value, updates: Value, where: Value | None) -> Value:
        builder, combine = self._builder, self._store.combine
        if not combine:
            return overwritten(table, rows, builder.convert(updates, self._stored), where)
        may_drift = combine == "add" and builder.SCATTERS_IN_TURN and rows.shape[1] > LONG_SUM
        wide = "float64" if may_drift and self._dtype == "float32" else self._dtype
        table, updates = builder.convert(table, wide), builder.convert(updates, wide)
        if where is not None:
            # An extreme is left as it is by its own value.
            neutral = {"add": -0.0, "mul": 1}.get(combine)
            updates = where.choose(
                updates, builder.emit_gather(table, rows) if neutral is None else neutral
            )
        total = builder.emit_scatter(_REDUCERS[combine], table, rows, updates)
        return builder.convert(total, self._stored)
