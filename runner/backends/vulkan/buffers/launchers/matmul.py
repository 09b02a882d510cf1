"""The matmul family: chooses a path of templates/glsl/matmul.glsl, and cuts the work to fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from opforge.core import dtypes

from ..boxes import (
    Box,
    Extents,
    binding_budget,
    boxes,
    fitting_extents,
    most_terms,
    workgroup_budget,
)
from ..call import Call
from ..indexing import BUSY_GROUPS, GROUP_SIZE, Row, ceil_div
from ..kernels import Bound, Kernels, Shader
from ..tensors import DeviceTensor

READS_LEVELS = True
_TILE_WIDTH, _TILE_STEP, _DOWN = 64, 16, 8  # OF_TILE_WIDTH, OF_STEP and OF_DOWN
_THIN = 4  # with no more rows or columns than this, most of a tile would be idle
_SMALL = 128  # likewise with so few elements in a matrix
_SHORTEST_PART = 256  # terms of an invocation that are worth a workgroup of their own
_COALESCED = 32  # invocations whose reads should be neighbours
_STEPS_A_TERM = 64


class Path(IntEnum):
    TILES = 0
    DOTS = 1
    TOTALS = 2


@dataclass(frozen=True)
class Tiling:
    path: Path
    rows: int = 4  # of an invocation's tile
    lanes: int = 1  # invocations that share a dot
    left_along_k: bool = False
    right_along_k: bool = False

    def groups(self, extents: Extents) -> int:
        columns, rows, matrices = extents[:3]
        if self.path is Path.TILES:
            return ceil_div(columns, _TILE_WIDTH) * ceil_div(rows, _DOWN * self.rows) * matrices
        return ceil_div(columns * rows * matrices, GROUP_SIZE // self.lanes)


def launch(call: Call) -> None:
    names, operands = call.interface, call.plan.operands
    result = operands[names.outputs[0]]
    if result.numel:
        others = [call.operand(name) for name in names.operands if operands[name] is not result]
        tensors = [Bound(call.tensor(result)), *others]
        left, right = call.tensor(":left"), call.tensor(":right")
        multiply(call.kernels, call.shader(), left, right, tensors, names.loop_steps)


def multiply(
    kernels: Kernels,
    shader: Shader,
    left: DeviceTensor,
    right: DeviceTensor,
    tensors: Sequence[Bound],
    loop_steps: int = 0,
) -> None:
    """`tensors` are the result and the formula's operands, and `loop_steps` are the formula's."""
    _Product(kernels, shader, left, right, tensors, loop_steps).run()


class _Product:
    """Work is over (column, row, matrix, k). The formula's tensors are over the first three, the
    left factor over (k, row, matrix), and the right over (k, column, matrix)."""

    def __init__(
        self,
        kernels: Kernels,
        shader: Shader,
        left: DeviceTensor,
        right: DeviceTensor,
        tensors: Sequence[Bound],
        loop_steps: int,
    ) -> None:
        assert shader.compute is not None
        self.kernels, self.shader, self.compute = kernels, shader, shader.compute
        size = [*reversed(tensors[0].tensor.shape), 1][:3]
        self.tensors = [
            replace(bound, tensor=_innermost_first(bound.tensor, size)) for bound in tensors
        ]
        columns, rows, matrices = size
        depth = left.shape[-1]
        self.left = _innermost_first(left, [depth, rows, matrices])
        self.right = _turned(_innermost_first(right, [columns, depth, matrices]))

        is_thin = min(rows, columns) <= _THIN or rows * columns <= _SMALL
        if is_thin and rows > columns:  # dots follow the layout of the right factor
            self.left, self.right, rows, columns = self.right, self.left, columns, rows
            self.tensors = [replace(bound, tensor=_turned(bound.tensor)) for bound in self.tensors]
        self.whole = [columns, rows, matrices, depth]
        self.tiling = self._dots() if is_thin else self._tiles()
        results_each = 1 if is_thin else self.tiling.rows * _TILE_WIDTH * _DOWN // GROUP_SIZE
        self.terms = most_terms(self.kernels, _STEPS_A_TERM, results_each * (loop_steps + 16))

    def _tiles(self) -> Tiling:
        tall = Tiling(Path.TILES, 8, 1, _is_along_k(self.left), _is_along_k(self.right))
        # Tall tiles of 64-bit elements pass the shared memory that every device has.
        pays = self.whole[1] >= 64 and tall.groups(self.whole) >= BUSY_GROUPS // 4
        return tall if pays and dtypes.ITEM_SIZE[self.compute] < 8 else replace(tall, rows=4)

    def _dots(self) -> Tiling:
        *size, depth = self.whole
        along_k = _is_along_k(self.right)
        wanted = _COALESCED if along_k else GROUP_SIZE // _COALESCED
        lanes = _lanes(max(wanted, GROUP_SIZE // math.prod(size)), depth)
        return Tiling(Path.DOTS, lanes=lanes, right_along_k=along_k)

    def run(self) -> None:
        kernels, tiling = self.kernels, self.tiling
        sums = DeviceTensor(None, self.compute, [1], [1])
        budgets = [binding_budget(kernels, each.tensor, lambda e: e[:3]) for each in self.tensors]
        budgets += [
            binding_budget(kernels, sums, lambda e: [math.prod(e[:3])]),
            binding_budget(kernels, self.left, lambda e: (e[3], e[1], e[2])),
            binding_budget(kernels, self.right, lambda e: (e[3], e[0], e[2])),
            workgroup_budget(kernels, tiling.groups, 1),
            workgroup_budget(kernels, Tiling(Path.TOTALS).groups, GROUP_SIZE),
        ]
        *size, depth = fitting_extents(self.whole, budgets)

        # Too few workgroups for the device: each takes only a part of the sum.
        groups = tiling.groups(size)
        parts = min(
            min(BUSY_GROUPS, budgets[-2].most) // groups if groups < BUSY_GROUPS // 4 else 1,
            depth // (_SHORTEST_PART * tiling.lanes),
            kernels.reach(sums) // math.prod(size),
            self.terms,
        )
        parts = max(parts, 1)
        depth = min(depth, parts * self.terms * tiling.lanes)
        is_split = parts > 1 or depth < self.whole[3]
        partials = kernels.empty([parts * math.prod(size) * is_split], self.compute)
        for box in boxes(self.whole[:3], size):
            for (terms,) in boxes(self.whole[3:], [depth]):
                self._dispatch(tiling, box, terms, partials, parts, is_split)
            if is_split:
                self._dispatch(Tiling(Path.TOTALS), box, range(parts), partials, 1, False)

    def _dispatch(
        self,
        tiling: Tiling,
        box: Box,
        terms: range,
        partials: DeviceTensor,
        parts: int,
        to_partials: bool,
    ) -> None:
        kernels, size = self.kernels, [len(part) for part in box]
        columns, rows, matrices = box
        read = range(0) if tiling.path is Path.TOTALS else terms
        tensors = [
            Bound(self.left.narrowed((read, rows, matrices))),
            Bound(self.right.narrowed((read, columns, matrices))),
            *(replace(bound, tensor=bound.tensor.narrowed(box)) for bound in self.tensors),
        ]
        part_depth = ceil_div(len(terms), parts * _TILE_STEP) * _TILE_STEP
        parameters: list[Row] = [
            (*size, len(terms)),
            (parts, part_depth, terms.start > 0, tiling.lanes.bit_length() - 1),
            *((*bound.tensor.strides_in(3), kernels.start(bound.tensor)) for bound in tensors),
        ]
        kernels.dispatch(
            self.shader.defining(OF_TILED=1) if tiling.path is Path.TILES else self.shader,
            [*tensors[:2], Bound(partials), *tensors[2:]],
            parameters,
            tiling.groups(size) * parts,
            [tiling.path, to_partials, tiling.rows, tiling.left_along_k, tiling.right_along_k],
            kernels.index_bits(max(size) - 1),
        )


def _innermost_first(tensor: DeviceTensor, shape: Sequence[int]) -> DeviceTensor:
    return tensor.seen_as(shape, tensor.strides_in(3)[::-1])


def _turned(tensor: DeviceTensor) -> DeviceTensor:
    return tensor.permuted((1, 0, 2))


def _is_along_k(factor: DeviceTensor) -> bool:
    return factor.shape[1] == 1 or 0 < factor.strides[0] < factor.strides[1]


def _lanes(wanted: int, depth: int) -> int:
    """A power of two that leaves each lane a few terms."""
    return 1 << max(min(wanted, depth // 4), 1).bit_length() - 1
