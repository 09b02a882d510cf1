"""Brings any scatter into one form, whose result does not depend on the order of the updates."""

from __future__ import annotations

import functools
import math

from opforge.core import dtypes

from ..ir.builder import aligned
from ..ir.value import Value
from .boxes import placed


def scatter(
    onto: Value,
    dim: int,
    index: Value,
    updates: Value,
    *,
    combine: str = "set",
    may_drift: bool = False,
) -> Value:
    """`onto`, where the element at p, with p[dim] replaced by index[p], is set to updates[p] or
    combined with it. `updates` has the rank and dtype of `onto`, and is no larger in the other
    dims. `index` broadcasts to it and is in range. Of updates that set one element, the last wins.
    `may_drift` says that many may be added to one."""
    builder, shape = onto.builder, updates.shape
    if updates.numel == 0 or onto.numel == 0:
        return onto
    in_float32 = dtypes.compute_dtype(onto.dtype) == "float32"
    if combine == "add" and may_drift and in_float32 and builder.SCATTERS_IN_TURN:
        sums, terms = builder.convert(onto, "float64"), builder.convert(updates, "float64")
        return builder.convert(scatter(sums, dim, index, terms, combine="add"), onto.dtype)
    index = builder.reshape(index, aligned(index.shape, onto.rank))
    others = [d for d in range(onto.rank) if d != dim]
    corner = onto
    for d in others:
        corner = builder.slice(corner, d, 0, shape[d])

    # The index picks anew along a batch dim, and one index serves all of a window dim.
    batch = [d for d in others if index.shape[d] > 1]
    window = [d for d in others if index.shape[d] == 1]
    order = [*batch, dim, *window]
    batches, width = (math.prod(shape[d] for d in dims) for dims in (batch, window))

    index = builder.broadcast(index, [1 if d in window else n for d, n in enumerate(shape)])
    update = overwritten if combine == "set" else functools.partial(_combined, combine)
    table = update(
        builder.reshape(builder.transpose(corner, order), (batches, onto.shape[dim], width)),
        builder.reshape(builder.transpose(index, order), (batches, shape[dim])),
        builder.reshape(builder.transpose(updates, order), (batches, shape[dim], width)),
    )
    table = builder.reshape(table, [corner.shape[d] for d in order])
    corner = builder.transpose(table, [order.index(d) for d in range(onto.rank)])
    return placed(onto, corner, (0,) * onto.rank)


def _combined(combine: str, table: Value, index: Value, updates: Value) -> Value:
    builder = table.builder
    dtype = dtypes.compute_dtype(table.dtype)
    reducer = {"add": "sum", "mul": "prod"}.get(combine, combine)
    total = builder.emit_scatter(
        reducer, builder.convert(table, dtype), index, builder.convert(updates, dtype)
    )
    return builder.convert(total, table.dtype)


def overwritten(table: Value, index: Value, updates: Value, where: Value | None = None) -> Value:
    """In the form of `emit_scatter`, with only the updates `where` [N, W, 1] holds. Neither dialect
    says which of two updates wins, so each row first finds its last one."""
    builder, (batches, rows, _), count = table.builder, table.shape, index.shape[1]
    if count == 1:
        if where is not None:
            updates = where.choose(updates, builder.emit_gather(table, index))
        return builder.emit_scatter("set", table, index, updates)
    dtype = "int32" if count < 2**31 else "int64"
    nobody = builder.constant(-1, dtype, (batches, rows, 1))
    turns = builder.iota((batches, count, 1), 1, dtype)
    turns = turns if where is None else where.choose(turns, -1)
    last = builder.emit_scatter("max", nobody, index, turns)
    if not updates.is_splat:
        updates = builder.emit_gather(
            updates, builder.reshape(last.apply("max", 0), (batches, rows))
        )
    else:
        updates = builder.known(updates.known, ())
    return (last >= 0).choose(updates, table)
