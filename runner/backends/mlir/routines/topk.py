"""The k best along a dim. Each dialect ranks rows in its own way."""

from __future__ import annotations

from opforge.core.tensor import Tensor

from ..ir.value import around
from ..ops.gather import take_along
from ..steps import StepLowering


def topk(
    step: StepLowering, values: Tensor, indices: Tensor, self: Tensor, dim: int, largest: bool
) -> None:
    builder, source, k = step.builder, step.read(self), values.shape[dim]
    if values.numel == 0:
        return
    outer, length, inner = around(source.shape, dim, source.shape[dim])
    if length == 1:
        step.write(values, source)
        step.write(indices, builder.constant(0, "int64", source.shape))
        return
    rows = builder.transpose(builder.reshape(source, (outer, length, inner)), (0, 2, 1))
    rows = builder.reshape(rows, (outer * inner, length))
    order = builder.emit_ranking(rows, k, largest)
    for target, value in (values, take_along(rows, 1, order)), (indices, order):
        value = builder.transpose(builder.reshape(value, (outer, inner, k)), (0, 2, 1))
        step.write(target, builder.reshape(value, target.shape))
