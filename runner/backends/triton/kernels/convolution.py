"""Convolution. Images are [batch, group, channel, z, y, x], and weights are
[group, result's channel, image's channel, z, y, x]."""

import triton
import triton.language as tl

from .maths import dot
from .reducers import fold, reduce
from .tiles import load, product_tile, read, row_block, store, unravel, within


@triton.jit
def _reached(place, tap, geometry, TRANSPOSED: tl.constexpr):
    """Along one axis: where in the image a tap reads, and whether it reads at all."""
    size, stride, padding, dilation = geometry
    if TRANSPOSED:
        spread = place + padding - tap * dilation
        at = spread // stride
        is_read = (spread >= 0) & (spread % stride == 0) & (at < size)
    else:
        at = place * stride - padding + tap * dilation
        is_read = within(at, size)
    return at, is_read


@triton.jit
def _pixels(place, tap, geometry, TRANSPOSED: tl.constexpr):
    z, has_z = _reached(place[0], tap[0], geometry[0], TRANSPOSED)
    y, has_y = _reached(place[1], tap[1], geometry[1], TRANSPOSED)
    x, has_x = _reached(place[2], tap[2], geometry[2], TRANSPOSED)
    return (z, y, x), has_z & has_y & has_x


@triton.jit
def as_product(
    out,
    image,
    weight,
    bias,
    geometry,
    terms,
    depth,
    places,
    rows,
    columns,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Implicit GEMM. Rows run over the shape `places`, and the depth over the shape `terms`."""
    group, row, channel = product_tile(rows, columns, ROWS, COLUMNS, INDEX)
    n, z, y, x = unravel(row, places)
    total = tl.zeros((ROWS, COLUMNS), REAL)
    for first in range(0, depth, DEPTH):
        k = first + tl.arange(0, DEPTH).to(INDEX)
        c, tap_z, tap_y, tap_x = unravel(k[None, :], terms)
        pixel, is_read = _pixels((z, y, x), (tap_z, tap_y, tap_x), geometry, False)
        left = read(image, (n, group, c) + pixel, is_read & (row < rows) & (k[None, :] < depth))
        has_weight = (k[:, None] < depth) & (channel < columns)
        right = read(weight, (group, channel) + unravel(k[:, None], terms), has_weight)
        total = dot(left, right, total)
    total += load(bias, (group, channel), channel < columns, REAL)
    store(out, (n, group, channel, z, y, x), total, (row < rows) & (channel < columns))


@triton.jit
def directly(
    out,
    image,
    weight,
    bias,
    geometry,
    terms,
    depth,
    shape,
    TRANSPOSED: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """For groups too narrow to fill a tile, and for transposed convolutions, where a tap that
    reaches no pixel must add nothing even if its weight is infinite."""
    index, inside = row_block(shape, ROWS, INDEX)
    n, group, channel, z, y, x = index
    lanes = tl.zeros((ROWS, LANES), REAL)
    for first in range(0, depth, LANES):
        k = first + tl.arange(0, LANES).to(INDEX)[None, :]
        c, tap_z, tap_y, tap_x = unravel(k, terms)
        pixel, is_read = _pixels((z, y, x), (tap_z, tap_y, tap_x), geometry, TRANSPOSED)
        is_term = inside & (k < depth)
        term = load(image, (n, group, c) + pixel, is_term & is_read, REAL)
        term *= load(weight, (group, channel, c, tap_z, tap_y, tap_x), is_term, REAL)
        lanes = fold("sum", lanes, term, is_term & is_read if TRANSPOSED else is_term)
    total = reduce("sum", lanes) + load(bias, (group, channel), inside, REAL)
    store(out, index, total, inside)
