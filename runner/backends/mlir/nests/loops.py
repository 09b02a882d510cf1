"""Opens clauses. A loop becomes an axis where it can, a guard a mask, and the rest a `while`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opforge.core.errors import Unsupported
from opforge.core.expr import Apply, Clause, Expr, Index, Range
from opforge.core.integer_bounds import INT64
from opforge.core.nest import integer

from ..ir.value import Value
from ..ops import sums
from ..stablehlo.loops import counted_loop
from .extents import Extent, extent_of
from .fields import Axes, Axis, Field, apply, masked
from .frames import Binding, Evaluate, Frame

LONGEST_MASKED = 2**24
_USUAL_TURNS = 64  # of a loop that nothing bounds, for the estimate of a module's work


@dataclass(frozen=True)
class Domain:
    """The points of a store or a reduction, as far as its clauses have been opened."""

    frame: Frame
    rest: tuple[Clause, ...]
    body: tuple[Expr, ...]  # what is computed at each point
    axes: Axes = ()
    masks: tuple[Field, ...] = ()
    is_ragged: bool = False  # each of some runs is masked out of a whole dim, for want of loops

    def opened(self, of: Evaluate) -> Domain | None:
        """Up to the first loop that needs a `while`. None if there are no points."""
        domain: Domain | None = self
        while domain and domain.rest:
            clause, inner = domain.rest[0], replace(domain, rest=domain.rest[1:])
            if not isinstance(clause, Range):
                domain = inner._under(clause, of)
                continue
            extent = inner._extent(clause)
            if extent.longest <= 0:
                return None
            if extent.longest > 1 and inner._needs_while(clause, extent):
                break
            domain = inner._along(clause, extent, of)
        return domain

    def _extent(self, loop: Range) -> Extent:
        start, stop = map(self.frame.bounds, (loop.start, loop.stop))
        if start[0] == start[1] and stop[0] == stop[1]:
            return Extent(start[0], stop[0], stop[0] - start[0], is_padded=True)
        return extent_of(loop, self.rest, self.body, self.frame)

    def _needs_while(self, loop: Range, extent: Extent) -> bool:
        is_fixed = not any(self.frame.linear(end).terms for end in (loop.start, loop.stop))
        is_bounded = is_fixed or extent.longest <= LONGEST_MASKED
        if self.frame.builder.HAS_LOOPS:
            return not (is_bounded and extent.is_padded)
        if not is_bounded:
            cause = f"no size bounds the range of {loop.index}, which data gives"
            raise Unsupported(f"{cause}, and {self.frame.builder.TITLE} has no loops")
        return False

    def _under(self, test: Expr, of: Evaluate) -> Domain | None:
        if isinstance(test, Apply) and test.name == "and":
            first = self._under(test.args[0], of)
            return first and first._under(test.args[1], of)
        return self.where(of(test, self.frame))

    def where(self, mask: Field) -> Domain | None:
        if mask.value.is_splat:
            return self if mask.value.is_all(1) else None
        return replace(self, frame=self.frame.guarded(mask), masks=(*self.masks, mask))

    def _along(self, loop: Range, extent: Extent, of: Evaluate) -> Domain | None:
        """The axis has all values of the index, so that subscripts stay slices. If a run is much
        shorter than that, it counts from the start of each run."""
        frame, index = self.frame, Index(loop.index)
        is_absolute = extent.high - extent.low <= 2 * extent.longest
        size = extent.high - extent.low if is_absolute else extent.longest
        axes = (Axis(size, len(frame.indices)),) if size > 1 else ()
        turns = Field.of(frame.builder.positions(size), axes)
        tests = [Apply("lt", (index, loop.stop), True)]
        if is_absolute:
            tests.append(Apply("ge", (index, loop.start), True))
            values = apply("add", turns, extent.low)
            binding = Binding(values, (extent.low, extent.high - 1), *axes)
        else:
            if frame.bounds(integer("sub", loop.stop, loop.start))[0] >= size:
                tests = []
            low, high = frame.bounds(loop.start)
            bounds = (low, high + size - 1) if high + size - 1 <= INT64[1] else INT64
            binding = Binding(apply("add", of(loop.start, frame), turns), bounds)
        domain = replace(self, frame=frame.bound(loop.index, binding), axes=(*self.axes, *axes))
        domain = replace(domain, is_ragged=self.is_ragged or not extent.is_padded)
        for test in tests:
            if (narrowed := domain._under(test, of)) is None:
                return None
            domain = narrowed
        return domain

    def runs(self, of: Evaluate) -> Runs:
        """Of the next loop. Invalid data cannot take one past a dim that its index subscripts."""
        loop, frame, inner = self.rest[0], self.frame, replace(self, rest=self.rest[1:])
        assert isinstance(loop, Range)
        extent, start, stop = inner._extent(loop), of(loop.start, frame), of(loop.stop, frame)
        if extent.low > frame.bounds(loop.start)[0]:
            start = apply("max", start, extent.low)
        if extent.high < frame.bounds(loop.stop)[1]:
            stop = apply("min", stop, extent.high)
        counts = apply("sub", apply("max", stop, start), start)
        if extent.longest < min(extent.high - extent.low, INT64[1]):
            counts = apply("min", counts, extent.longest)
        return Runs(loop.index, extent, start, counts, inner)


@dataclass(frozen=True)
class Runs:
    """A loop that has its own start and length at each point round it."""

    index: str
    extent: Extent
    start: Field
    counts: Field
    inner: Domain  # with the clauses after it

    def side_by_side(self, states: Sequence[Value], turn: Turn) -> list[Value]:
        """A `while` that takes one turn of every run at a time, for as long as the longest."""
        frame, counts, extent = self.inner.frame, self.counts, self.extent
        used = masked(frame.guards, counts, 0).value
        trips = frame.builder.reshape(sums.reduce("max", used, range(used.rank)), ())

        def body(counter: Value, values: list[Value]) -> list[Value]:
            # A run that has ended goes on counting, under a mask.
            bounds = INT64 if counts.axes else (extent.low, extent.high - 1)
            binding = Binding(apply("add", self.start, Field(counter)), bounds)
            here: Domain | None = replace(self.inner, frame=frame.bound(self.index, binding))
            if here and counts.axes:
                here = here.where(apply("lt", Field(counter), counts))
            return turn(here, values) if here else values

        expected = int(trips.known) if trips.is_splat else min(extent.longest, _USUAL_TURNS)
        return counted_loop(trips, states, body, expected)


Turn = Callable[[Domain, list[Value]], list[Value]]
