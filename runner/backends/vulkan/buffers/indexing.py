"""The host's side of templates/glsl/indexing.glsl: index widths, grids and loop nests."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opforge.core.errors import BadInput
from opforge.runner.backends.dims import Dim as Dim
from opforge.runner.backends.dims import ceil_div as ceil_div
from opforge.runner.backends.dims import collapsed
from opforge.runner.backends.dims import dims_of as dims_of
from opforge.runner.backends.dims import in_memory_order as in_memory_order
from opforge.runner.backends.dims import power_of_two_from as power_of_two_from

GROUP_SIZE = 128  # OF_GROUP_SIZE
BUSY_GROUPS = 256  # workgroups that keep a large GPU busy
MAX_COUNT = 1 << 30  # elements of one dispatch, so that no 32-bit index wraps
Row = Sequence[int]  # up to four words of a shader's parameters


def preferred_index_bits() -> int:
    word = os.environ.get("OPFORGE_VULKAN_INDEX", "").strip() or "16"
    if word not in ("16", "32"):
        raise BadInput(f"OPFORGE_VULKAN_INDEX is {word!r}, but must be 16 or 32")
    return int(word)


def fits_16_bits(lowest: int, highest: int) -> bool:
    """In an of_coordinate or, when `lowest` is negative, in an of_signed_coordinate."""
    return highest < 2**16 if lowest >= 0 else lowest >= -(2**15) and highest < 2**15


def grid(groups: int, most_along_x: int) -> tuple[int, int, int]:
    """At least `groups` workgroups, as `of_group_index` counts them."""
    lines = max(ceil_div(groups, most_along_x), 1)
    return ceil_div(groups, lines), lines, 1


@dataclass(frozen=True)
class Nest:
    """Loops over several operands at once. There is always a dim; the innermost comes first."""

    dims: tuple[Dim, ...]
    starts: tuple[int, ...]

    @staticmethod
    def of(dims: Sequence[Dim], starts: Sequence[int]) -> Nest:
        return Nest(tuple(collapsed(dims, len(starts))), tuple(starts))

    @property
    def count(self) -> int:
        return math.prod(dim.extent for dim in self.dims)

    @property
    def highest_coordinate(self) -> int:
        return max(dim.extent for dim in self.dims) - 1

    @property
    def blocks(self) -> int:
        return ceil_div(len(self.dims), 3)

    def reach(self, operand: int) -> int:
        """How far the operand's highest offset is from its lowest."""
        return sum(max(dim.extent - 1, 0) * abs(dim.strides[operand]) for dim in self.dims)

    def lowest(self, operand: int) -> int:
        """Of the operand's offsets. It is the start unless a stride is negative."""
        back = sum(max(dim.extent - 1, 0) * min(dim.strides[operand], 0) for dim in self.dims)
        return self.starts[operand] + back

    def cut(self, axis: int, at: int) -> tuple[Nest, Nest]:
        dim, inner, outer = self.dims[axis], self.dims[:axis], self.dims[axis + 1 :]
        later = [start + at * step for start, step in zip(self.starts, dim.strides, strict=True)]
        return (
            Nest.of([*inner, Dim(at, dim.strides), *outer], self.starts),
            Nest.of([*inner, Dim(dim.extent - at, dim.strides), *outer], later),
        )

    def pieces(self, reaches: Sequence[int], count: int = MAX_COUNT) -> Iterator[Nest]:
        """Halves it until no piece has more than `count` elements or reaches further than given."""
        too_far = [k for k, allowed in enumerate(reaches) if self.reach(k) > allowed]
        if too_far:
            lengths = [(dim.extent - 1) * abs(dim.strides[too_far[0]]) for dim in self.dims]
            axis = lengths.index(max(lengths))
        elif self.count > count:
            axis = len(self.dims) - 1
        else:
            yield self
            return
        half = self.dims[axis].extent // 2
        for piece in self.cut(axis, half - half % 16 or half):  # keeps wide accesses aligned
            yield from piece.pieces(reaches, count)

    def rows(self, starts: Sequence[int]) -> list[Row]:
        """As `of_nest_at` reads them. `starts` count from where each operand is bound."""
        rows: list[Row] = [(self.count, self.blocks)]
        dims = [*self.dims, *[Dim(1, (0,) * len(starts))] * 2]
        for block in range(self.blocks):
            x, y, z = dims[3 * block : 3 * block + 3]
            rows.append((x.extent, y.extent, z.extent, x.extent * y.extent * z.extent))
            rows += zip(x.strides, y.strides, z.strides, starts, strict=True)
        return rows
