"""Attention that the pass found: chooses the tiles and paths of templates/glsl/attention.glsl, and
cuts the work to fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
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
from ..indexing import BUSY_GROUPS, GROUP_SIZE, Nest, Row, ceil_div, dims_of, power_of_two_from
from ..kernels import Bound
from ..tensors import DeviceTensor, as_words, bits_of

_SPAN, _STEP, _DOWN, _MOST_SUMS = 64, 16, 8, 8  # OF_SPAN, OF_STEP, OF_DOWN and OF_MOST_SUMS
_MOST_SPANS = 4  # a wider result is made in pieces, each of which finds the weights again
_SHORTEST_PART = 2 * _SPAN
_LEAST_ROWS_TO_SKIP = 64  # for fewer, finding the blocks' sizes costs what skipping could save
_STEPS_A_TERM, _STEPS_A_SCORE, _OTHER_STEPS = 10, 4, 2048  # of loops, if a driver unrolls none
_QUERY, _KEY, _DEPTH, _COLUMN = -4, -3, -2, -1


class Path(IntEnum):
    TILES = 0
    SIZES = 1
    MERGE = 2


def launch(call: Call) -> None:
    _Attention(call).run()


class _Attention:
    """Work is over (*heads, query, key, depth, column), and every tensor is seen with those dims.
    The depth is never cut."""

    def __init__(self, call: Call) -> None:
        assert call.plan.compute is not None
        self.kernels, self.options, self.compute = (
            call.kernels,
            call.plan.operands,
            call.plan.compute,
        )
        self.shader = call.shader(OF_NEEDS_DOUBLES=1) if self.is_wide else call.shader()
        out, queries, keys, values = (
            Bound(call.view(name)) for name in (":out", ":queries", ":keys", ":values")
        )
        others = [call.operand(name, may_reverse=True) for name in call.interface.operands[1:]]
        self.whole = [*out.tensor.shape[:-1], *keys.tensor.shape[-2:], out.tensor.shape[-1]]
        self.tensors = [
            self._spread(out, _QUERY, _COLUMN),
            self._spread(queries, _QUERY, _DEPTH),
            self._spread(keys, _KEY, _DEPTH),
            self._spread(values, _KEY, _COLUMN),
            *(self._spread(bound, _QUERY, _KEY) for bound in others),
        ]
        keyed = self.tensors[2].tensor, self.tensors[3].tensor
        heads = range(len(self.whole) - 4)[::-1]
        self.matrix_dims = [d for d in heads if any(tensor.strides[d] for tensor in keyed)]
        # Grouped heads are innermost, so that a tile has few positions and can skip more.
        self.row_dims = [*(d for d in heads if d not in self.matrix_dims), _QUERY]
        self.along_k = _is_along(keyed[0], _DEPTH, _KEY), _is_along(keyed[1], _KEY, _COLUMN)

        rows = self._counts(self.whole)[1]
        self.spans = min(ceil_div(self.whole[_COLUMN], _SPAN), _MOST_SPANS)
        # Taller tiles of 64-bit elements pass the shared memory that every device has.
        tallest = 1 if self.is_wide else min(_MOST_SUMS // self.spans, 4)
        self.rows = min(power_of_two_from(ceil_div(rows, _DOWN)), tallest)
        is_masked = bool(others) and self.options[":is_bounded"]
        self.skips = is_masked and rows >= _LEAST_ROWS_TO_SKIP and self.whole[_KEY] > _SPAN
        self.part_keys = self._most_keys(call.interface.loop_steps)

    @property
    def is_wide(self) -> bool:
        return dtypes.ITEM_SIZE[self.compute] == 8

    def _spread(self, bound: Bound, rows: int, columns: int) -> Bound:
        strides = [*bound.tensor.strides[:-2], 0, 0, 0, 0]
        strides[rows], strides[columns] = bound.tensor.strides[-2:]
        return replace(bound, tensor=bound.tensor.seen_as(self.whole, strides))

    def _most_keys(self, loop_steps: int) -> int:
        """That a workgroup may take in one dispatch. lavapipe enters each loop once more."""
        terms = self.whole[_DEPTH] + _STEP + self.spans * (_SPAN + _STEP)
        block = terms * _STEPS_A_TERM + (_STEP + 1) * (_STEPS_A_SCORE + 2 * loop_steps)
        keys = most_terms(self.kernels, ceil_div(block, _SPAN), 2 * block + _OTHER_STEPS)
        return max(keys // _SPAN, 1) * _SPAN

    def _counts(self, extents: Extents) -> tuple[int, int]:
        """Of matrices, and of the rows of each."""
        matrices = math.prod(extents[d] for d in self.matrix_dims)
        return matrices, math.prod(extents[d] for d in self.row_dims)

    def _groups(self, path: Path, extents: Extents) -> int:
        matrices, rows = self._counts(extents)
        if path is Path.MERGE:
            return ceil_div(matrices * rows * extents[_COLUMN], GROUP_SIZE)
        if path is Path.SIZES:
            return matrices * ceil_div(extents[_KEY], _SPAN)
        return matrices * ceil_div(rows, _DOWN * self.rows)

    def _sizes(self, extents: Extents) -> int:
        return 2 * self._groups(Path.SIZES, extents) * self.skips

    def _records(self, extents: Extents) -> int:
        """The elements of one part's."""
        return math.prod(self._counts(extents)) * (2 + extents[_COLUMN])

    def run(self) -> None:
        kernels, depth = self.kernels, self.whole[_DEPTH]
        sums = DeviceTensor(None, self.compute, [1], [1])
        budgets = [
            *(
                binding_budget(kernels, each.tensor, lambda e: [*e[:_DEPTH], depth, e[_COLUMN]])
                for each in self.tensors
            ),
            binding_budget(kernels, sums, lambda e: [self._sizes(e) + self._records(e)]),
            workgroup_budget(kernels, lambda e: max(self._groups(p, e) for p in Path), GROUP_SIZE),
        ]
        widest = min(self.whole[_COLUMN], self.spans * _SPAN)
        size = fitting_extents([*self.whole[:_DEPTH], 1, widest], budgets)
        size[_DEPTH] = depth

        # Too few workgroups for the device, as in decoding: each takes only a part of the keys.
        groups = self._groups(Path.TILES, size)
        parts = min(
            min(BUSY_GROUPS, budgets[-1].most) // groups if groups < BUSY_GROUPS // 4 else 1,
            size[_KEY] // _SHORTEST_PART,
            (kernels.reach(sums) - self._sizes(size)) // self._records(size),
        )
        self.parts = max(parts, 1)
        size[_KEY] = min(size[_KEY], self.parts * self.part_keys)
        self.is_split = self.parts > 1 or size[_KEY] < self.whole[_KEY]
        self.records_at = self._sizes(size)
        records = self.parts * self._records(size) * self.is_split
        self.partials = kernels.empty([self.records_at + records], self.compute)

        unkeyed = [*self.whole[:_KEY], 0, *self.whole[_DEPTH:]]
        for box in boxes(unkeyed, size):
            for (keys,) in boxes([self.whole[_KEY]], [size[_KEY]]):
                within = (*box[:_KEY], keys, *box[_DEPTH:])
                if self.skips:
                    self._dispatch(Path.SIZES, within)
                self._dispatch(Path.TILES, within)
            if self.is_split:
                self._dispatch(Path.MERGE, box)

    def _touches(self, path: Path, position: int) -> bool:
        """The other tensors take no binding on a device that has few."""
        if path is Path.TILES:
            return position > 0 or not self.is_split
        return position in ((2, 3) if path is Path.SIZES else (0,))

    def _dispatch(self, path: Path, box: Box) -> None:
        kernels, size = self.kernels, [len(part) for part in box]
        tensors = [replace(bound, tensor=bound.tensor.narrowed(box)) for bound in self.tensors]
        strides = [bound.tensor.strides for bound in tensors]
        dims = dims_of([max(n, 1) for n in size], strides)
        whole = Nest.of(dims, [bound.tensor.offset for bound in tensors])
        tensors, starts = kernels.bound_along(whole, tensors)
        tensors = [
            bound if self._touches(path, k) else replace(bound, window=(0, 0))
            for k, bound in enumerate(tensors)
        ]

        def nest_rows(axes: Sequence[int], starts: Sequence[int]) -> list[Row]:
            return Nest.of([dims[d] for d in axes], starts).rows(starts)

        matrices = nest_rows(self.matrix_dims, starts)
        part_keys = ceil_div(size[_KEY], self.parts * _SPAN) * _SPAN
        parameters: list[Row] = [
            (*size[_KEY:], self.whole[_KEY].bit_length()),
            (self.parts, part_keys, box[_KEY].start > 0, self.options[":is_guarded"]),
            *(as_words(bits_of(factor, self.compute)) for factor in self.options[":factors"]),
            (5 + len(tensors) + len(matrices), self.records_at),
            *((each[_KEY], each[_DEPTH] or each[_COLUMN]) for each in strides),
            *matrices,
            *nest_rows(self.row_dims, [0] * len(tensors)),
        ]
        tiling = [self.is_split, self.rows, self.spans, self.skips] if path is Path.TILES else None
        kernels.dispatch(
            self.shader,
            [Bound(self.partials), *tensors],
            parameters,
            self._groups(path, size) * (self.parts if path is Path.TILES else 1),
            [path, *(tiling or [False, 1, 1, False]), *self.along_k],
        )


def _is_along(tensor: DeviceTensor, dim: int, other: int) -> bool:
    return 0 < abs(tensor.strides[dim]) < (abs(tensor.strides[other]) or math.inf)
