"""Where the largest or the smallest element is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.core import dtypes

from ..ir.value import Value, replaced
from .sums import reduce


def position_of(reducer: str, value: Value, over: Sequence[int]) -> Value:
    """The row-major position within the dims `over` of the first "max" or "min"; the first NaN
    wins. Those dims stay, with size 1."""
    builder = value.builder
    shape = tuple(1 if d in over else n for d, n in enumerate(value.shape))
    dims = [d for d, n in enumerate(value.shape) if d in over and n > 1]
    if value.numel == 0 or not dims:
        return builder.constant(0, "int64", shape)
    dim, count = dims[0], math.prod(value.shape[d] for d in dims)
    if len(dims) > 1:
        later = [d for d in range(dim, value.rank) if d not in dims]
        merged = (*shape[:dim], count, *(shape[d] for d in later))
        value = builder.reshape(builder.transpose(value, [*range(dim), *dims, *later]), merged)
    found = builder.emit_position_of(reducer, value, dim)
    if found is None:
        places = builder.iota(replaced((1,) * value.rank, dim, count), dim)
        is_best = is_extreme(value, reduce(reducer, value, [dim]))
        found = reduce("min", is_best.choose(places, count - 1), [dim])
    return builder.reshape(found, shape)


def is_extreme(value: Value, best: Value) -> Value:
    """`best` is NaN if any element is."""
    is_equal = value.equals(best)
    return is_equal | value.apply("isnan") if value.dtype in dtypes.FLOATS else is_equal
