"""Where each key goes in its sorted row, by a step for each bit of the row's length."""

from __future__ import annotations

from opforge.core.checks import ABSENT
from opforge.core.tensor import Tensor

from ..ops.gather import take_along
from ..steps import StepLowering
from .compaction import checked_between, counting_dtype


def bisect(
    step: StepLowering,
    out: Tensor,
    rows: Tensor,
    order: Tensor,
    keys: Tensor,
    common: str,
    passes_equals: bool,
) -> None:
    if out.numel == 0:
        return
    builder, length, dtype = step.builder, rows.shape[1], counting_dtype(rows.shape[1])
    table, wanted = (
        builder.convert(step.read_as(each, common), str(step.plan.compute)) for each in (rows, keys)
    )
    if order is not ABSENT and length:
        table = take_along(table, 1, checked_between(step.read(order), 0, length - 1, dtype))
    low, high = (builder.constant(end, dtype, wanted.shape) for end in (0, length))
    for _ in range(length.bit_length()):
        middle = (low + high).apply("shift_right", 1)
        held = take_along(table, 1, middle.apply("min", length - 1))
        is_past = held > wanted if passes_equals else held >= wanted
        low, high = is_past.choose(low, high.apply("min", middle + 1)), is_past.choose(middle, high)
    step.write(out, low)
