"""Distances between rows. Each band of rows is compared with all later ones."""

from __future__ import annotations

import math

from opforge.core.tensor import Tensor

from ..ir.value import Value
from ..ops.sums import reduce
from ..steps import StepLowering

_BAND_ELEMENTS = 2**24  # of the differences


def pdist(step: StepLowering, out: Tensor, self: Tensor, p: float) -> None:
    builder, table, (count, features) = step.builder, step.computable(self), self.shape
    if count < 2 or features == 0:
        step.write(out, table.like(0))
        return
    height, pieces = max(_BAND_ELEMENTS // table.numel, 1), []
    for top in range(0, count - 1, height):
        later = count - 1 - top
        band = min(height, later)
        ones = builder.reshape(builder.slice(table, 0, top, band), (band, 1, features))
        norms = _norm(ones - builder.slice(table, 0, top + 1, later), p)
        line = builder.reshape(norms, (band * later,))
        pieces += [builder.slice(line, 0, i * later + i, later - i) for i in range(band)]
    step.write(out, builder.concat(pieces, 0))


def _norm(gaps: Value, p: float) -> Value:
    if p == 0:
        return reduce("sum", abs(gaps).apply("ceil").apply("min", 1), [2])
    if p in (1, math.inf):
        return reduce("sum" if p == 1 else "max", abs(gaps), [2])
    if p == 2:
        return reduce("sum", gaps * gaps, [2]).apply("sqrt")
    return reduce("sum", abs(gaps).apply("pow", p), [2]).apply("pow", 1 / p)
