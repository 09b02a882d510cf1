"""TOSA's pooling ops, which take two axes of a channels-last image and have no dilation."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..ir.builder import aligned
from ..ir.geometry import Sliding
from ..ir.value import Shape, Value

if TYPE_CHECKING:
    from .builder import Tosa

_MOST = 8192  # for a window, a stride or a padding at level 8K
_DTYPES = {
    "max": ("int8", "float16", "bfloat16", "float32"),
    "mean": ("float32",),
    "padded_mean": ("float32",),
}


def native_pool(
    tosa: Tosa,
    reducer: str,
    value: Value,
    slides: list[Sliding],
    shape: Shape,
    zero_points: tuple[int, int] | None = None,
) -> Value | None:
    """A mean of int8 levels needs the `zero_points` of its operand and its result."""
    if not (zero_points or value.dtype in _DTYPES.get(reducer, ())) or len(slides) > 2:
        return None
    if any(s.dilation > 1 or max(s.size, s.stride) > _MOST for s in slides):
        return None
    lead = value.shape[: -len(slides)]
    planes = (math.prod(lead[:-1]), math.prod(lead[-1:]))
    before, after = (aligned(sizes[len(lead) :], 2) for sizes in (value.shape, shape))
    rows, columns = [Sliding(1, 1, 1, 0, 0), *slides][-2:]
    image = tosa.transpose(tosa.reshape(value, planes + before), (0, 2, 3, 1))
    pad = [rows.low, rows.high, columns.low, columns.high]
    if reducer == "padded_mean":  # avg_pool2d does not count its own padding
        image, pad = tosa.pad_with_zeros(image, [0, 0, *pad, 0, 0]), [0] * 4
    attributes = (
        f"kernel = array<i64: {rows.size}, {columns.size}>, "
        f"pad = array<i64: {', '.join(map(str, pad))}>, "
        f"stride = array<i64: {rows.stride}, {columns.stride}>"
    )
    pooled = (planes[0], *after, planes[1])
    if reducer == "max":
        result = tosa.tosa("max_pool2d", [image], pooled, value.dtype, attributes)
    else:
        zeros = [tosa.constant(zero, value.dtype, (1,)) for zero in zero_points or (0, 0)]
        attributes = f"acc_type = {'i32' if zero_points else 'f32'}, {attributes}"
        result = tosa.tosa("avg_pool2d", [image, *zeros], pooled, value.dtype, attributes)
    return tosa.reshape(tosa.transpose(result, (0, 3, 1, 2)), shape)
