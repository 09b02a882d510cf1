"""Distances between rows. Each band of rows is compared with all later ones."""

from __future__ import annotations

import math

from .sums import reduce
from .value import Value

_BAND_ELEMENTS = 2**24  # of the differences


def pdist(table: Value, p: float) -> Value:
    builder, (count, features) = table.builder, table.shape
    if count < 2 or features == 0:
        return builder.constant(0, table.dtype, (count * (count - 1) // 2,))
    height, pieces = max(_BAND_ELEMENTS // table.numel, 1), []
    for top in range(0, count - 1, height):
        later = count - 1 - top
        band = min(height, later)
        ones = builder.reshape(builder.slice(table, 0, top, band), (band, 1, features))
        norms = _norm(ones - builder.slice(table, 0, top + 1, later), p)
        line = builder.reshape(norms, (band * later,))
        pieces += [builder.slice(line, 0, i * later + i, later - i) for i in range(band)]
    return builder.concat(pieces, 0)


def _norm(gaps: Value, p: float) -> Value:
    if p == 0:
        return reduce("sum", abs(gaps).apply("ceil").apply("min", 1), [2])
    if p in (1, math.inf):
        return reduce("sum" if p == 1 else "max", abs(gaps), [2])
    if p == 2:
        return reduce("sum", gaps * gaps, [2]).apply("sqrt")
    return reduce("sum", abs(gaps).apply("pow", p), [2]).apply("pow", 1 / p)
