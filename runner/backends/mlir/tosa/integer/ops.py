"""RESCALE, TABLE and int32 arithmetic. Each works beneath its operand's transposes and reshapes,
so that those of neighbouring layers meet and cancel."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opforge.core.arrays import Array

from ...ir.builder import aligned
from ...ir.value import Made, Value
from ..builder import MAX_RANK, Tosa

LEVELS = np.arange(-128, 128).astype(np.int8)  # in the order of a table's entries
_LONGEST_SHIFT = 62


def tosa_of(value: Value) -> Tosa:
    assert isinstance(value.builder, Tosa)
    return value.builder


def _beneath(values: list[Value], channel: int | None, op: Callable[..., Value]) -> Value:
    """An elementwise `op`, in the layout in which the first value was computed. The others have its
    rank, and broadcast to it. `op` gets the dim `channel` as the last."""
    lead, tosa = values[0], tosa_of(values[0])
    if lead.transposed_from:
        dims = lead.transposed_from[1]
        inner = [tosa.untransposed(value, dims) for value in values]
        return tosa.transpose(_beneath(inner, None if channel is None else dims[channel], op), dims)
    source = lead.reshaped_from
    if source and 0 < source.rank <= MAX_RANK and all(v.shape == lead.shape for v in values):
        same = None if channel is None else _same_dim(lead, channel, source)
        if channel is None or same is not None:
            inner = [tosa.reshape(value, source.shape) for value in values]
            return tosa.reshape(_beneath(inner, same, op), lead.shape)
    if channel is None:
        return op(*values)
    dims = (*(d for d in range(lead.rank) if d != channel), channel)
    return tosa.untransposed(op(*(tosa.transpose(value, dims) for value in values)), dims)


def _same_dim(value: Value, dim: int, source: Value) -> int | None:
    wanted = value.shape[dim], math.prod(value.shape[:dim])
    sizes = source.shape
    return next((d for d, n in enumerate(sizes) if (n, math.prod(sizes[:d])) == wanted), None)


def fixed_point(ratios: Array) -> tuple[Array, Array]:
    """Multipliers and shifts, with `ratio = multiplier / 2**shift` to 31 bits."""
    shifts = np.minimum(31 - np.frexp(ratios)[1], _LONGEST_SHIFT)
    multipliers = np.minimum(np.rint(np.ldexp(ratios, shifts)), 2**31 - 1)
    return multipliers.astype(np.int32), shifts.astype(np.int8)


def rescaled(value: Value, zero: int, ratio: Array | float, dtype: str, new_zero: int = 0) -> Value:
    """`round((value - zero) * ratio) + new_zero`, saturated, where a tie goes up. `ratio` is above
    0, and broadcasts along all dims but one. TOSA needs each product to be under 2^29."""
    tosa, ratios = tosa_of(value), np.asarray(ratio, np.float64)
    sizes = aligned(ratios.shape, value.rank)
    channel = None if (ratios == ratios.flat[0]).all() else sizes.index(ratios.size)
    numbers = fixed_point(ratios.ravel()[: 1 if channel is None else None])
    zeros = tosa.constant(zero, value.dtype, (1,)), tosa.constant(new_zero, dtype, (1,))
    attributes = (
        "input_unsigned = false, output_unsigned = false, "
        f"per_channel = {str(channel is not None).lower()}, "
        "rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>, scale32 = true"
    )

    def rescale(inner: Value) -> Value:
        operands = [inner, *map(tosa.inline, numbers), *zeros]
        return tosa.tosa("rescale", operands, inner.shape, dtype, attributes)

    return _beneath([value], channel, rescale)


def combined(name: str, first: Value, second: Value) -> Value:
    """The "add", "sub" or "mul" of two int32 values. The caller has ruled out overflow."""
    tosa = tosa_of(first)
    shape = np.broadcast_shapes(first.shape, second.shape)
    values = [tosa.reshape(value, aligned(value.shape, len(shape))) for value in (first, second)]
    if shape not in (value.shape for value in values):
        return tosa.elementwise(name, values, shape, "int32")
    a, b = ((v.shape == shape, v.known is None, bool(v.transposed_from)) for v in values)
    order = 1 if a >= b else -1  # the layout is that of the one which has most to gain by it

    def op(*inner: Value) -> Value:
        return tosa.elementwise(name, list(inner[::order]), inner[0].shape, "int32")

    return _beneath(values[::order], None, op)


def looked_up(levels: Value, entries: Array) -> Value:
    """A function of int8, given by its value at each of LEVELS. A function of another becomes one
    table, and one that only limits its operand becomes a clamp."""
    tosa = tosa_of(levels)
    if levels.known is not None:
        return tosa.known(np.asarray(entries[levels.known.astype(int) + 128]), levels.shape)
    if np.array_equal(entries, LEVELS):
        return levels

    def look_up(inner: Value) -> Value:
        if inner.looked_up_from:
            source, first = inner.looked_up_from
            return looked_up(source, entries[first.astype(int) + 128])
        low, high = entries[0], entries[-1]
        if low <= high and np.array_equal(entries, LEVELS.clip(low, high)):
            limits = f"max_val = {high} : i8, min_val = {low} : i8"
            result = tosa.tosa("clamp", [inner], inner.shape, "int8", limits)
        else:
            result = tosa.tosa("table", [inner, tosa.inline(entries)], inner.shape, "int8")
        result.looked_up_from = inner, entries
        return result

    return _beneath([levels], None, look_up)


# A uint8 level is worked on as the int8 that is 128 less. Between two layers, these cancel.


def as_signed(value: Value) -> Value:
    if value.dtype == "int8":
        return value
    if value.made is Made.ALIAS:
        return looked_up(value.operands[0], LEVELS ^ np.int8(-128))
    bits = value.builder.add(Made.ALIAS, value.shape, "int8", operands=(value,))
    return looked_up(bits, LEVELS ^ np.int8(-128))


def as_stored(levels: Value, dtype: str) -> Value:
    if dtype == "int8":
        return levels
    if levels.known is not None:
        return levels.builder.known(np.asarray(levels.known).view(np.uint8) ^ 128, levels.shape)
    bits = looked_up(levels, LEVELS ^ np.int8(-128))
    return levels.builder.add(Made.ALIAS, levels.shape, dtype, operands=(bits,))


def offset_of(dtype: str) -> int:
    """How far a level of that dtype lies above the int8 that stands for it."""
    return 128 if dtype == "uint8" else 0
