"""What the generated launcher of an `indexed` or `scan` op calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opforge.core.layout import Layout
from opforge.core.tensor import Tensor
from opforge.runner.backends.dims import ceil_div

from ..arguments import number_argument, triton_dtype
from ..call import Call
from .products import product_programs, product_tiles
from .tiling import TILE, block

_SERIAL_TILE = 256  # where a program takes turn after turn, more programs hide more latency
_COALESCED = 128  # columns of a tile that also has lanes
_RAGGED = 64  # a guess at the length of a range that data decides
_FEWEST_RACING = 64  # turns that are worth two more launches
_CLAIMS_A_WRITE = 256  # clearing more than this takes longer than the loop


class Nest:
    def __init__(self, call: Call) -> None:
        self._call, self._device = call, call.device
        self.compute = call.compute

    def integer(self, name: str) -> int:
        return int(self._call.operands[name])

    def real(self, name: str) -> float:
        return number_argument(self._call.operands[name], self.compute)

    def flag(self, name: str) -> bool:
        return bool(self._call.operands[name])

    def tensor(self, name: str, rank: int, of_integers: bool = False) -> Layout:
        """One that is absent or empty gets an element, which only a dead branch can read."""
        tensor: Tensor | None = self._call.operands[name]
        if tensor is None or not tensor.numel or tensor.rank != rank:
            return self.temporary([1] * rank, of_integers)
        return self._call.view(tensor, "int64" if of_integers else self.compute)

    def temporary(
        self, shape: Sequence[int], of_integers: bool = False, home: Layout | None = None
    ) -> Layout:
        """It is its home, if that needs no rounding."""
        dtype = "int64" if of_integers else self.compute
        if home and (home.dtype, home.shape) == (dtype, tuple(shape)) and not home.is_broadcast:
            return home
        return self._device.empty([max(size, 0) for size in shape], dtype)

    def zeros(self, shape: Sequence[int]) -> Layout:
        return self._call.zeros([max(size, 0) for size in shape], "int64")

    def pays_to_claim(self, racing: Sequence[int], claims: Sequence[int], points: int) -> bool:
        """Whether writes that may meet should be made at once, and not one after another."""
        turns = math.prod(racing)
        return turns >= _FEWEST_RACING and math.prod(claims) <= _CLAIMS_A_WRITE * points * turns

    def run(
        self,
        kernel: Any,
        grid: Sequence[int],
        arguments: Sequence[Any],
        *,
        loops_columns: Sequence[int | None] = (),
        lanes: Sequence[int | None] = (),
        lanes_are_neighbours: bool = False,
        is_serial: bool = False,
    ) -> None:
        """The grid's last dim has the columns, unless the kernel `loops_columns`. That and `lanes`
        list the lengths of such loops, with None where data decides."""
        if min(grid, default=1) <= 0:
            return
        columns, terms = _longest(loops_columns or grid[-1:]), _longest(lanes)
        rows = math.prod(grid if loops_columns else grid[:-1])
        tile = _SERIAL_TILE if is_serial else TILE
        if lanes_are_neighbours:
            depth = block(terms, tile)
            width = block(columns, tile // depth)
        else:
            width = block(columns, _COALESCED if lanes else tile)
            depth = block(terms, tile // width)
        height = block(rows, tile // (width * depth))
        programs = ceil_div(rows, height) * (1 if loops_columns else ceil_div(columns, width))
        sizes = {"ROWS": height, "COLUMNS": width, "LANES": depth}
        self._device.launch(kernel, [programs], arguments, REAL=triton_dtype(self.compute), **sizes)

    def multiply(
        self,
        kernel: Any,
        shape: Sequence[int],
        arguments: Sequence[Any],
        left: Layout | None = None,
        right: Layout | None = None,
    ) -> None:
        """`shape` counts the matrices, rows and columns. A factor is given if it is a tensor."""
        if min(shape) > 0:
            batch, rows, columns = shape
            factors = (each.dtype if each else self.compute for each in (left, right))
            tiles = product_tiles(self.compute, next(factors), next(factors), rows, columns)
            programs = product_programs(batch, rows, columns, tiles)
            real = triton_dtype(self.compute)
            self._device.launch(kernel, [programs], arguments, REAL=real, **tiles)


def _longest(lengths: Sequence[int | None]) -> int:
    return max((_RAGGED if each is None else max(each, 1) for each in lengths), default=1)
