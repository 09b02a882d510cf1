"""Operands whose elements follow from their offsets: positions, thresholds and noise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.core.tensor import Noise, Tensor, Threshold, is_row_major, reach

from ..ir.builder import Builder
from ..ir.value import Shape, Value, replaced

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS = 20
_LONGEST_LISTED = 1024  # of the counters in one constant, where there is no iota


def made_up(builder: Builder, tensor: Tensor) -> Value:
    """It broadcasts to the tensor's shape."""
    if tensor.numel == 0:
        return builder.constant(0, tensor.dtype, tuple(tensor.shape))
    strides, recipe = tensor.strides, tensor.made_from
    shape = tuple(n if stride else 1 for n, stride in zip(tensor.shape, strides, strict=True))
    if isinstance(recipe, Threshold):
        return _at_most(builder, shape, strides, recipe.limit)
    if isinstance(recipe, Noise):
        return _noise(builder, shape, strides, recipe)
    return offsets(builder, shape, strides)


def offsets(builder: Builder, shape: Shape, strides: Sequence[int]) -> Value:
    if is_row_major(shape, strides):
        return builder.reshape(builder.positions(math.prod(shape)), shape)
    total = builder.constant(0, "int64", (1,) * len(shape))
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size > 1 and stride:
            total += builder.iota(replaced((1,) * len(shape), dim, size), dim) * stride
    return total


def _at_most(builder: Builder, shape: Shape, strides: Sequence[int], limit: int) -> Value:
    """What rises is compared with what falls, so that only the answer has the full shape."""
    up, down = [max(stride, 0) for stride in strides], [max(-stride, 0) for stride in strides]
    if not -reach(shape, down) <= limit < reach(shape, up):
        return builder.constant(limit >= 0, "bool")
    return offsets(builder, shape, up) <= offsets(builder, shape, down) + limit


def _noise(builder: Builder, shape: Shape, strides: Sequence[int], noise: Noise) -> Value:
    count = math.prod(shape)
    if builder.HAS_IOTA or count <= _LONGEST_LISTED or not is_row_major(shape, strides):
        counter = offsets(builder, shape, strides)
    else:  # or all of the noise would fold into a constant
        rows = -(-count // _LONGEST_LISTED)
        grid = builder.iota((rows, 1), 0) * _LONGEST_LISTED + builder.iota((1, _LONGEST_LISTED), 1)
        counter = builder.slice(builder.reshape(grid, [grid.numel]), 0, 0, count)
        counter = builder.reshape(counter, shape)
    high = counter.like(0)
    if min(strides, default=0) < 0 or reach(shape, strides) >= 2**32:
        high = counter.apply("bare_shift_right", 32)
    words = _threefry(builder.convert(counter, "int32"), builder.convert(high, "int32"), noise.seed)
    top = words[noise.word].apply("bare_shift_right_logical", 8)
    return builder.convert(top, "float32") * 2.0**-24


def _threefry(x: Value, y: Value, seed: int) -> tuple[Value, Value]:
    """Threefry-2x32, on int32 values that stand for their bits."""
    key = [seed, seed >> 32, _KEY_PARITY ^ seed ^ (seed >> 32)]
    x, y = x + _signed(key[0]), y + _signed(key[1])
    for done in range(1, _ROUNDS + 1):
        turn = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        x = x + y
        wrapped = y.apply("bare_shift_right_logical", 32 - turn)
        y = y.apply("bare_shift_left", turn).apply("bit_or", wrapped).apply("bit_xor", x)
        if done % 4 == 0:
            n = done // 4
            x, y = x + _signed(key[n % 3]), y + _signed(key[(n + 1) % 3] + n)
    return x, y


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31
