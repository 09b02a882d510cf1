"""Brings any gather into the one form that both dialects have."""

from __future__ import annotations

import math

import numpy as np

from opforge.core.arrays import Array

from ..ir.builder import aligned
from ..ir.value import Shape, Value, around, replaced


def gather(source: Value, dim: int, index: Value, shape: Shape) -> Value:
    """`index` broadcasts to `shape`, whose last dims run along those of `source`."""
    builder = source.builder
    if 0 in shape or source.numel == 0:
        return builder.constant(0, source.dtype, shape)
    lead = len(shape) - source.rank
    index = builder.reshape(index, aligned(index.shape, len(shape)))
    others = [d for d in range(lead, len(shape)) if d != lead + dim]
    for d in others:
        source = builder.slice(source, d - lead, 0, shape[d])

    # The index picks anew along a batch dim, and one index serves all of a window dim.
    batch = [d for d in others if index.shape[d] > 1]
    window = [d for d in others if index.shape[d] == 1]
    picks = [*range(lead), lead + dim]
    order = batch + picks + window
    batches, count, width = (math.prod(shape[d] for d in dims) for dims in (batch, picks, window))

    table = builder.transpose(source, [d - lead for d in (*batch, lead + dim, *window)])
    index = builder.broadcast(index, [1 if d in window else n for d, n in enumerate(shape)])
    picked = builder.emit_gather(
        builder.reshape(table, (batches, source.shape[dim], width)),
        builder.reshape(builder.transpose(index, order), (batches, count)),
    )
    picked = builder.reshape(picked, [shape[d] for d in order])
    return builder.transpose(picked, [order.index(d) for d in range(len(shape))])


def take_along(source: Value, dim: int, index: Value) -> Value:
    """`index` has the rank of `source` and is in range. In the other dims it has the size of
    `source`, or 1 to serve the whole dim."""
    return gather(source, dim, index, replaced(source.shape, dim, index.shape[dim]))


def take(source: Value, dim: int, places: Array) -> Value:
    """By a list that is known, and so may turn out to be a slice, or one with its elements
    repeated."""
    builder = source.builder
    repeats = int((places != places[0]).argmax()) or len(places)
    heads = places[::repeats]
    step = int(heads[1] - heads[0]) if len(heads) > 1 else 1
    evenly = (places[0] + step * np.arange(len(heads))).repeat(repeats)
    if step < 1 or not np.array_equal(places, evenly):
        index = builder.known(places, replaced((1,) * source.rank, dim, len(places)))
        return take_along(source, dim, index)
    part = builder.slice(source, dim, int(places[0]), len(heads), step)
    column = builder.reshape(part, around(source.shape, dim, len(heads), 1))
    spread = builder.broadcast(column, around(source.shape, dim, len(heads), repeats))
    return builder.reshape(spread, replaced(source.shape, dim, len(places)))
