"""The kernels of the window family, and of the running sum."""

import triton
import triton.language as tl

from .maths import cast, divide
from .reducers import fold, found, identity, nowhere, reduce, seek
from .tiles import load, read, row_block, store, unravel


@triton.jit
def _span(spans, window):
    """A window's first tap, their count and their step."""
    first = read(spans, (window, 0), True)
    return first, read(spans, (window, 1), True), read(spans, (window, 2), True)


@triton.jit
def window(
    target,
    positions,
    source,
    spans,
    numbers,
    most,
    sizes,
    shape,
    KIND: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LOCATES: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    WINDOWS: tl.constexpr,
    TAPS: tl.constexpr,
):
    """Tensors are [planes, z, y, x]. For each of the last three, `spans` and `numbers` hold the
    tables of `Taps`, `most` the longest window's taps, and `sizes` the source's size."""
    index, inside = row_block(shape, WINDOWS, INDEX)
    plane, z, y, x = index
    z_first, z_count, z_step = _span(spans[0], z)
    y_first, y_count, y_step = _span(spans[1], y)
    x_first, x_count, x_step = _span(spans[2], x)
    has_taps = inside & (z_count > 0) & (y_count > 0) & (x_count > 0)
    if KIND == "pick":
        result = read(source, (plane, z_first, y_first, x_first), has_taps)
    else:
        lanes = identity(KIND, (WINDOWS, TAPS), REAL)
        place = nowhere((WINDOWS, TAPS), INDEX)
        last_nan = tl.full((WINDOWS, TAPS), -1, INDEX)
        for first in range(0, tl.cast(most[0], INDEX) * most[1] * most[2], TAPS):
            k, j, i = unravel(first + tl.arange(0, TAPS).to(INDEX)[None, :], most)
            tap = plane, z_first + k * z_step, y_first + j * y_step, x_first + i * x_step
            is_tap = inside & (k < z_count) & (j < y_count) & (i < x_count)
            value = load(source, tap, is_tap, REAL)
            if WEIGHTED:
                deep = load(numbers[0], (z, 1 + k), is_tap, REAL)
                down = load(numbers[1], (y, 1 + j), is_tap, REAL)
                across = load(numbers[2], (x, 1 + i), is_tap, REAL)
                value = deep * down * across * value
                is_tap &= (deep != 0) & (down != 0) & (across != 0)
            if LOCATES:
                position = ((tap[1] * sizes[1] + tap[2]) * sizes[2] + tap[3]).to(INDEX)
                lanes, place = seek(KIND, lanes, place, value, position, is_tap)
                last_nan = tl.where(is_tap & (value != value), position, last_nan)
            else:
                lanes = fold(KIND, lanes, value, is_tap)
        result = reduce(KIND, lanes)
        if KIND == "sum":
            by_z, by_y = read(numbers[0], (z, 0), True), read(numbers[1], (y, 0), True)
            by_x = read(numbers[2], (x, 0), True)
            if REAL.is_floating():
                mean = divide(result, by_z * by_y * by_x)
            else:  # the divisors' product could overflow
                mean = divide(divide(divide(result.to(tl.int64), by_z), by_y), by_x).to(REAL)
            result = tl.where(has_taps, mean, result)
        if LOCATES:
            place = tl.where(
                result != result, reduce("max", last_nan), found(KIND, lanes, place, 0)
            )
            store(positions, index, place, inside)
    store(target, index, result, inside)


@triton.jit
def running_sum(
    target,
    source,
    rows,
    length,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each term is first rounded to the result's dtype, as in `torch.cumsum`."""
    STORED: tl.constexpr = target[0].dtype.element_ty
    TOTAL: tl.constexpr = tl.float64 if STORED.is_floating() else tl.int64
    row, has_row = row_block(rows, ROWS, INDEX)
    before = tl.zeros((ROWS, 1), TOTAL)
    for first in range(0, length, COLUMNS):
        column = first + tl.arange(0, COLUMNS).to(INDEX)[None, :]
        inside = has_row & (column < length)
        terms = cast(load(source, row + (column,), inside, STORED), TOTAL)
        store(target, row + (column,), before + tl.cumsum(terms, 1), inside)
        before += tl.sum(terms, 1, keep_dims=True)
