"""What the planners of products and pools share: inputs and weights, in the forms they need."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.expr import Expr
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout
from opforge.core.schedule import Copy, Fused, Scaling, Schedule
from opforge.core.sizes import is_at_least
from opforge.core.tensor import Tensor
from opforge.runner.passes.formulas import FLOATS, LEVELS, NARROW, Builder

from .quantized import Dequantized, Levels, are_levels

MIN_COLUMNS = 16  # an epilogue needs a whole vector, and none is wider
ZERO = Layout.of(np.zeros((), np.float32))
Summed = Callable[[Builder], Expr]  # a step's sums, as the floats that they stand for


class Operands:
    """For one schedule. `schedule` and `step` are those being planned."""

    schedule: Schedule
    step: Step

    def __init__(
        self, program: Graph, least: int, has_bfloat16: Callable[[], bool], is_scalar: bool
    ) -> None:
        self.least_columns = 1 if is_scalar else MIN_COLUMNS
        self.dequantized = Dequantized(program)
        self.least, self._has_bfloat16 = least, has_bfloat16
        self.read = {*program.outputs, *(x for step in program.steps for x in step.reads())}
        self._rows: dict[tuple[Layout, str], Layout] = {}
        self._floats: dict[Layout, Layout] = {}

    def weights(self, layout: Layout, rows: Layout) -> tuple[Array, Scaling | None] | None:
        """[*depth, columns] weights, if they are constant and packing them pays."""
        is_large = any(is_at_least(each.numel, self.least) for each in (rows, layout))
        if not is_large or layout.shape[-1] < self.least_columns:
            return None
        if not layout.is_constant:
            return self.dequantized.weights(self.schedule, layout)
        if layout.dtype in LEVELS:
            zeros, ones = (np.broadcast_to(np.int8(n), (1, layout.shape[-1])) for n in (0, 1))
            return layout.array(), Scaling(zeros, ones)
        return (layout.array(), None) if layout.dtype in FLOATS else None

    def levels(self, layout: Layout, varying: range = range(0)) -> Levels | None:
        """Those behind an input, if the scale and the zero point vary along no other dims."""
        found = self.dequantized.behind(self.schedule, layout)
        if found is None or found.rounded_to != "float32":
            return None
        steady = [d for d in range(len(layout.shape)) if d not in varying]
        if any(x.strides[d] for x in (found.zero, found.scale) for d in steady):
            return None
        if found.zero.is_constant:
            return found if are_levels(found.zero.distinct.array(), found.levels.dtype) else None
        return None if dtypes.is_float(found.zero.dtype) else found

    def input_dtype(self, floats: Layout, weights: Array) -> str:
        is_bfloat16 = floats.dtype == weights.dtype.name == "bfloat16"
        return "bfloat16" if is_bfloat16 and self._has_bfloat16() else "float32"

    def as_words(self, rows: Layout, dtype: str) -> Layout:
        """Dense rows in that dtype, completed to whole words."""
        depth = rows.shape[-1]
        spare = -depth % (4 // dtypes.ITEM_SIZE[dtype])
        if rows.strides[-1] in (0, 1) and not (rows.is_broadcast or spare) and rows.dtype == dtype:
            return rows
        if (rows, dtype) not in self._rows:
            whole = self._rows[rows, dtype] = Layout.new([*rows.shape[:-1], depth + spare], dtype)
            box = {len(rows.shape) - 1: range(depth)}
            self.schedule.fill_around(self.step, ZERO, whole, box)
            self.schedule.nodes.append(Copy([self.step], rows, whole.boxed(box)))
        return self._rows[rows, dtype]

    def as_float32(self, layout: Layout) -> Layout:
        """Scales or zero points, as an epilogue can read them."""
        distinct = layout.distinct
        if layout.is_constant:
            return Layout.of(distinct.array().astype(np.float32)).expanded(layout.shape)
        if layout.dtype in ("float32", *NARROW):
            return layout
        if distinct not in self._floats:
            self._floats[distinct] = Layout.new(distinct.shape, "float32")
            self.schedule.nodes.append(Copy([self.step], distinct, self._floats[distinct]))
        return self._floats[distinct].expanded(layout.shape)

    def as_image(self, out: Tensor, sums: Layout, summed: Summed, bias: Layout | None) -> Layout:
        """A channels-last result."""
        builder = Builder("float32")
        value = summed(builder)
        if bias is not None:
            value = builder.apply("add", value, builder.load(along(bias, 1, sums)))
        if value == builder.load(sums) and out.dtype == sums.dtype:
            return sums
        result = channels_last(out, out.dtype)
        formula = builder.finish({result: value})
        self.schedule.nodes.append(Fused([self.step], sums.shape, (), "float32", formula))
        return result


def along(values: Layout, dim: int, like: Layout) -> Layout:
    """A vector, broadcast along every other dim."""
    strides = [0] * len(like.shape)
    strides[dim] = values.strides[0]
    return values.seen_as(like.shape, strides)


def one_of(layout: Layout) -> Layout:
    return layout.seen_as((), ())


def channels_last(like: Tensor, dtype: str) -> Layout:
    return Layout.new(like.shape, dtype, [0, *range(2, like.rank), 1])


def as_rows(whole: Layout, columns: int) -> Layout:
    return whole.seen_as([whole.numel // columns, columns], [columns, 1])
