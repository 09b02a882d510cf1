"""Reductions and matrix products. Neither dialect fixes the order of a sum, and their reference
tools add from left to right, so long sums are cut into blocks here."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.core import dtypes

from ..ir.constants import identity
from ..ir.value import Value, around, replaced

LONGEST_SUM = 4096
# The most terms of one reduction, and of each block of a longer one. Terms are often equal, and
# then all round the same way.
_REDUCTION, _IN_TURN = (1024, 256), (32, 32)


def reduce(reducer: str, value: Value, over: Sequence[int]) -> Value:
    """The reduced dims stay, with size 1."""
    builder = value.builder
    shape = tuple(1 if d in over else n for d, n in enumerate(value.shape))
    if value.numel == 0:
        return builder.constant(identity(reducer, value.dtype), value.dtype, shape)
    dims = tuple(d for d, n in enumerate(value.shape) if d in over and n > 1)
    if not dims:
        return value
    if value.dtype == "bool":
        reducer = {"sum": "max", "prod": "min"}.get(reducer, reducer)
    narrow = value.widened_from
    if reducer != "sum" and narrow is not None and narrow.dtype == "bool":
        return builder.convert(reduce(reducer, narrow, dims), value.dtype)
    is_in_turn = builder.SUMS_IN_TURN and value.dtype in dtypes.FLOATS
    longest, block = _IN_TURN if is_in_turn else _REDUCTION
    if reducer != "sum" or math.prod(value.shape[d] for d in dims) <= longest:
        return builder.emit_reduce(reducer, value, dims)
    for dim in reversed(dims):
        value = _long_sum(value, dim, block)
    return value


def neutral(reducer: str, terms: Value) -> float:
    """What stands in for a term that is left out. For an extreme of integers it is only as far out
    as any term, so that TOSA can hold it."""
    if reducer in ("max", "min") and terms.dtype in dtypes.INTEGERS:
        return terms.builder.bounds_of(terms)[reducer == "min"]
    return identity(reducer, terms.dtype)


def first(value: Value, over: Sequence[int]) -> Value:
    """The element at position 0 of those dims. Where there is none, it is the lowest value."""
    for dim in over:
        if dim < value.rank:
            value = value.builder.slice(value, dim, 0, min(value.shape[dim], 1))
    return reduce("max", value, over)


def _long_sum(value: Value, dim: int, block: int) -> Value:
    builder, count = value.builder, value.shape[dim]
    if count <= block:
        return builder.emit_reduce("sum", value, (dim,))
    blocks, size = _blocks(count, block)
    padded = builder.pad(value, dim, 0, blocks * size - count)
    cut = builder.reshape(padded, around(value.shape, dim, blocks, size))
    total = _long_sum(builder.emit_reduce("sum", cut, (2,)), 1, block)
    return builder.reshape(total, replaced(value.shape, dim, 1))


def _blocks(count: int, longest: int) -> tuple[int, int]:
    """How many blocks, and of what size. A size that needs no padding is preferred."""
    size = next((n for n in range(longest, longest // 4, -1) if count % n == 0), longest)
    return -(-count // size), size


def matmul(left: Value, right: Value) -> Value:
    """[M, K] by [K, N], with or without a leading batch dim."""
    builder, shape = left.builder, (*left.shape[:-1], right.shape[-1])
    if left.numel == 0 or right.numel == 0:
        return builder.constant(0, left.dtype, shape)
    (*lead, rows, depth), columns = left.shape, right.shape[-1]
    if depth <= LONGEST_SUM:
        return builder.emit_matmul(left, right)
    batch = math.prod(lead)
    blocks, size = _blocks(depth, LONGEST_SUM)
    left = builder.pad(left, left.rank - 1, 0, blocks * size - depth)
    left = builder.transpose(builder.reshape(left, (batch, rows, blocks, size)), (0, 2, 1, 3))
    right = builder.pad(right, right.rank - 2, 0, blocks * size - depth)
    parts = builder.emit_matmul(
        builder.reshape(left, (batch * blocks, rows, size)),
        builder.reshape(right, (batch * blocks, size, columns)),
    )
    total = reduce("sum", builder.reshape(parts, (batch, blocks, rows * columns)), [1])
    return builder.reshape(total, shape)
