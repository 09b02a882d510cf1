"""FBGEMM's remapping of embedding indices, and a source of jagged calls to it."""

from __future__ import annotations

from typing import Any

import numpy as np

from .numbers import Array
from .table import reference

_JUNK = (-1, -7, 1_000_000, 2**31 - 1)


def _sample(rng: np.random.Generator) -> dict[str, Any]:
    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def indices(table: int, count: int) -> Array:
        """Evenly spread, or mostly repeats of a few rows."""
        rows = int(table_rows[table])
        picked = rng.integers(rows, size=count) if pick(0, 1) else rng.zipf(1.3, count) % rows
        return np.asarray(picked, dtype)

    dtype = pick(np.int32, np.int64)
    table_rows = rng.choice([1, 2, 5, 17, 64, 700], pick(1, 2, 3, 5))
    features = pick(*[1, 2, 3, 4, 9] * 5, 1100)  # the rules sort 1,024 at a time
    tables = rng.integers(len(table_rows), size=features).astype(np.int32)
    lengths = rng.choice([0, 1, 2, 3, 8, 33, 130], features).astype(np.int64)
    lengths *= pick(*[1] * 12, 300 if features < 10 else 1)  # now and then, enough for threads
    if rng.random() < 0.1:  # a table that is read ahead or hashed, and counts past 16 bits
        table_rows, features = np.array([pick(9000, 40_000), 30]), 3
        tables, lengths = np.array([0, 0, 1], np.int32), np.array([4500, 500, pick(9, 66_000)])
    edges = np.cumsum([pick(0, 0, 3), *table_rows], dtype=np.int64)
    total_rows = int(edges[-1]) + pick(0, 0, 2)
    offsets = np.zeros(features, np.int64)
    full = [indices(table, pick(0, 1, 6, 50)) for table in tables]

    # Nothing may read the gaps between features, or the entries of an empty feature.
    pieces: list[Array] = []
    for feature in pick(range(features), rng.permutation(features)):
        pieces.append(np.full(pick(0, 0, 0, 2), pick(*_JUNK), dtype))
        offsets[feature] = sum(map(len, pieces))
        pieces.append(indices(tables[feature], lengths[feature]))
        if lengths[feature] == 0 and pick(0, 1):
            tables[feature], offsets[feature] = pick(*_JUNK), pick(*_JUNK)
            full[feature] = np.array(_JUNK, dtype)
    values = np.concatenate([*pieces, np.full(pick(0, 0, 1), pick(*_JUNK), dtype)])

    shortcut = rng.integers(30)
    highest = pick(total_rows, np.iinfo(dtype).max)
    return {
        "iter": pick(0, 9, 10, 18, 38, 94, 113, 116, int(rng.integers(-3, 400))),
        "buffer_idx": tables,
        "feature_lengths": lengths,
        "feature_offsets": offsets,
        "values": values[:0] if shortcut == 0 else values,
        "address_lookup": rng.integers(pick(0, 0, -highest), highest, total_rows, np.int64),
        # At 2**24, adding a count at once differs from adding ones.
        "row_util": (rng.random(total_rows) * pick(0, 10, 10, 2**25)).astype(np.float32),
        "buffer_offsets": edges[: pick(0, 1)] if shortcut == 1 else edges,
        "full_values_list": pick(None, None, full),
        "update_util": pick(None, None, True, True, False),
    }


@reference("fbgemm::remap_indices_update_utils", sample=_sample, exact=True)
def remap_indices_update_utils(
    iter: int,
    buffer_idx: Array,
    feature_lengths: Array,
    feature_offsets: Array,
    values: Array,
    address_lookup: Array,
    row_util: Array,
    buffer_offsets: Array,
    full_values_list: list[Array] | None,
    update_util: bool | None,
) -> Array:
    if buffer_offsets.size <= 1 or values.size == 0:
        return values
    if update_util is None:
        update_util = iter < 10 or (iter < 100 and (iter + 1) % 19 == 0) or (iter + 1) % 39 == 0
    for feature in np.flatnonzero(feature_lengths):
        own = values[feature_offsets[feature] :][: feature_lengths[feature]]
        base = buffer_offsets[buffer_idx[feature]]
        if update_util:
            used = own if full_values_list is None else full_values_list[feature]
            rows, counts = np.unique(used, return_counts=True)
            row_util[base:][rows] += counts.astype(np.float32)
        own[:] = address_lookup[base:][own]
    return values
