"""The same bytes as another dtype."""

from __future__ import annotations

from opforge.core.dtypes import INTEGERS, ITEM_SIZE
from opforge.core.tensor import Tensor

from ..steps import StepLowering


def bitcast(step: StepLowering, out: Tensor, self: Tensor) -> None:
    if not out.numel:
        return
    builder, value = step.builder, step.read(self)
    before, after = ITEM_SIZE[self.dtype], ITEM_SIZE[out.dtype]
    if self.dtype == out.dtype or (before == after and {self.dtype, out.dtype} <= {*INTEGERS}):
        made = builder.convert(value, out.dtype)
    else:
        parts = max(before, after) // min(before, after)
        wide = (min(self.numel, out.numel),)
        narrow = (*wide, parts) if parts > 1 else wide
        source, target = (wide, narrow) if before > after else (narrow, wide)
        made = builder.bitcast(builder.reshape(value, source), out.dtype, target)
    step.write(out, builder.reshape(made, out.shape))
