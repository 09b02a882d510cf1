"""A pass is one shader of a nest: an invocation for each point of a grid runs the loops left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from opforge.core.expr import Element, Expr, Flag, Index, Range, Reduce, Uniform, parts_of
from opforge.core.nest import Array, Store, arrays_read, evaluated_by

_WORDS = 4  # in a row of parameters


@dataclass(frozen=True, eq=False)
class Pass:
    """Its parameters are a row of its own, a row for each index of the grid, for each uniform and
    for each flag, and then each array's first offset and strides."""

    number: int
    grid: tuple[Range, ...]  # fixed for the call; the last varies fastest
    stores: tuple[Store, ...]  # without the grid's loops
    known: Mapping[str, Array]
    over: Range | None = None  # a sweep's loop, which is around the stores
    is_atomic: bool = False  # invocations meet in its target, where the highest value stays

    @cached_property
    def nodes(self) -> list[Expr]:
        ends = [self.over.start, self.over.stop] if self.over else []
        tops = [node for store in self.stores for node in evaluated_by(store)]
        inner = [part for node in (*ends, *tops) for part in parts_of(node)]
        return [*(store.target for store in self.stores), *inner]

    @cached_property
    def written(self) -> set[str]:
        return {store.target.name for store in self.stores}

    @cached_property
    def reread(self) -> set[str]:
        return self.written & set[str]().union(*map(arrays_read, self.stores))

    @cached_property
    def arrays(self) -> list[Array]:
        """In the order of their bindings."""
        names = dict.fromkeys(node.name for node in self.nodes if isinstance(node, Element))
        return [self.known[name] for name in names]

    @cached_property
    def numbers(self) -> list[Uniform | Flag]:
        return list(dict.fromkeys(node for node in self.nodes if isinstance(node, Uniform | Flag)))

    @cached_property
    def first_rows(self) -> dict[str, int]:
        """Where each array's parameters begin."""
        rows, row = {}, 1 + len(self.grid) + len(self.numbers)
        for array in self.arrays:
            rows[array.name] = row
            row += len(array.shape) // _WORDS + 1
        return rows

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]

    @cached_property
    def loops(self) -> int:
        owners: list[Store | Reduce] = [*self.stores, *self.reductions]
        ranges = [clause for each in owners for clause in each.clauses if isinstance(clause, Range)]
        return len(ranges) + (self.over is not None)

    @property
    def state_size(self) -> int:
        """The most numbers that an invocation keeps while it is paused."""
        return 1 + 2 * self.loops + 3 * len(self.reductions)

    @cached_property
    def axes(self) -> dict[str, list[int | None]]:
        """For each dim of each array: the axis of the grid that is its only subscript, if any."""
        places: dict[Expr, int] = {Index(each.index): axis for axis, each in enumerate(self.grid)}
        found: dict[str, list[int | None]] = {}
        for element in (node for node in self.nodes if isinstance(node, Element)):
            own = [places.get(subscript) for subscript in element.subscripts]
            pairs = zip(own, found.get(element.name, own), strict=True)
            found[element.name] = [axis if axis == other else None for axis, other in pairs]
        return found
