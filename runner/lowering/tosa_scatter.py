"""Scatters in TOSA, whose own may not be given an index twice and cannot add."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import constants, tosa_dtypes
from .sums import reduce
from .value import Value

if TYPE_CHECKING:
    from .tosa import Tosa


def combined(tosa: Tosa, reducer: str, table: Value, index: Value, updates: Value) -> Value:
    """Compares every index with every row."""
    (batches, rows, width), count = table.shape, index.shape[1]
    index = tosa.reshape(tosa_dtypes.as_int32(tosa, index), (batches, 1, count, 1))
    hits = index.equals(tosa.iota((1, rows, 1, 1), 1, "int32"))
    updates = tosa.reshape(updates, (batches, 1, count, width))
    terms = hits.choose(updates, constants.identity(reducer, table.dtype))
    total = tosa.reshape(reduce(reducer, terms, [2]), table.shape)
    is_hit = tosa.reshape(reduce("max", hits, [2]), (batches, rows, 1))
    return is_hit.choose(table.apply("add" if reducer == "sum" else reducer, total), table)
