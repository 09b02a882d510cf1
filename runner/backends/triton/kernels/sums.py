"""The kernels of the window family, and of the running sum."""

import triton
import triton.language as tl

from .maths import cast, divide
from .reducers import identity
from .tiles import load, read, row_block, store, tile


@triton.jit
def _span(spans, window, mask):
    """A window's first tap, their count and their step."""
    first = read(spans, (window, 0), mask)
    return first, read(spans, (window, 1), mask), read(spans, (window, 2), mask)


@triton.jit
def window(
    target,
    positions,
    source,
    spans,
    numbers,
    most,
    sizes,
    rows,
    columns,
    KIND: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LOCATES: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Tensors are [planes, z, y, x]. For each of the last three, `spans` and `numbers` hold the
    tables of `Taps`, `most` the longest window's taps, and `sizes` the source's size."""
    index, inside = tile(rows, columns, ROWS, COLUMNS, INDEX)
    plane, z, y, x = index
    has_x = x < columns
    z_first, z_count, z_step = _span(spans[0], z, True)
    y_first, y_count, y_step = _span(spans[1], y, True)
    x_first, x_count, x_step = _span(spans[2], x, has_x)
    has_taps = inside & (z_count > 0) & (y_count > 0) & (x_count > 0)
    if KIND == "pick":
        result = read(source, (plane, z_first, y_first, x_first), has_taps)
    else:
        result = identity(KIND, (ROWS, COLUMNS), REAL)
        place = tl.full((ROWS, COLUMNS), -1, tl.int64)
        for k in range(most[0]):
            for j in range(most[1]):
                line = tl.zeros((ROWS, COLUMNS), REAL)  # summed by itself, so that it rounds less
                for i in range(most[2]):
                    tap = plane, z_first + k * z_step, y_first + j * y_step, x_first + i * x_step
                    is_tap = inside & (k < z_count) & (j < y_count) & (i < x_count)
                    value = load(source, tap, is_tap, REAL)
                    if KIND != "sum":
                        is_beyond = value > result if KIND == "max" else value < result
                        wins = is_tap & (is_beyond | (value != value) | (place < 0))
                        result = tl.where(wins, value, result)
                        position = (tap[1] * sizes[1] + tap[2]) * sizes[2] + tap[3]
                        place = tl.where(wins, position, place)
                    elif WEIGHTED:
                        deep = load(numbers[0], (z, 1 + k), True, REAL)
                        down = load(numbers[1], (y, 1 + j), True, REAL)
                        across = load(numbers[2], (x, 1 + i), has_x, REAL)
                        counts = is_tap & (deep != 0) & (down != 0) & (across != 0)
                        line += tl.where(counts, deep * down * across * value, 0)
                    else:
                        line += value
                if KIND == "sum":
                    result += line
        if KIND == "sum":
            by_z, by_y = read(numbers[0], (z, 0), True), read(numbers[1], (y, 0), True)
            by_x = read(numbers[2], (x, 0), has_x)
            if REAL.is_floating():
                mean = divide(result, by_z * by_y * by_x)
            else:  # the divisors' product could overflow
                mean = divide(divide(divide(result.to(tl.int64), by_z), by_y), by_x).to(REAL)
            result = tl.where(has_taps, mean, result)
        if LOCATES:
            store(positions, index, tl.maximum(place, 0), inside)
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
