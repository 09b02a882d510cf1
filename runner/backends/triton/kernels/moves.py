"""The kernels of the copy, gather and scatter families, and of the tensors that rules make up."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .maths import cast
from .reducers import fold
from .tiles import address, load, offset, read, store, tile, within


@triton.jit
def _from_float8(bits, FORMAT: tl.constexpr):
    """By hand, as many GPUs lack these dtypes."""
    bits = bits.to(tl.uint16)
    if FORMAT == "float8_e5m2":
        x = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        x = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
        x = tl.where((bits & 0x7F) == 0x7F, float("nan"), x)
    return x


@triton.jit
def _to_float8(x, FORMAT: tl.constexpr):
    """Rounds to even. Whatever is too large becomes infinity in e5m2, and 448 in e4m3fn."""
    DIGITS: tl.constexpr = 2 if FORMAT == "float8_e5m2" else 3
    BIAS: tl.constexpr = 15 if FORMAT == "float8_e5m2" else 7
    HIGHEST: tl.constexpr = 0x7C if FORMAT == "float8_e5m2" else 0x7E
    size = tl.where(x != x, 0, tl.abs(x))
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << 22 - DIGITS) - 1) + ((bits >> 23 - DIGITS) & 1)) >> 23 - DIGITS
    normal = tl.minimum(rounded - ((127 - BIAS) << DIGITS), HIGHEST)
    is_subnormal = size * (1 << BIAS - 1) < 1
    steps = libdevice.rint(tl.where(is_subnormal, size, 0) * (1 << BIAS - 1 + DIGITS))
    code = tl.where(x != x, 0x7F, tl.where(is_subnormal, steps.to(tl.int32), normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def copy(
    target,
    source,
    rows,
    columns,
    FROM_FLOAT8: tl.constexpr,
    TO_FLOAT8: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    index, inside = tile(rows, columns, ROWS, COLUMNS, INDEX)
    x = read(source, index, inside)
    if FROM_FLOAT8 != "":
        x = _from_float8(x, FROM_FLOAT8)
    if TO_FLOAT8 != "":
        x = _to_float8(cast(x, tl.float32), TO_FLOAT8)
    store(target, index, x, inside)


@triton.jit
def gather(
    target,
    source,
    picks,
    size,
    stride,
    rows,
    columns,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`size` and `stride` are those of the dim that is picked from."""
    index, inside = tile(rows, columns, ROWS, COLUMNS, INDEX)
    pick = load(picks, index, inside, tl.int64)
    x = tl.load(address(source, index) + pick * stride, inside & within(pick, size), 0)
    store(target, index, x, inside)


@triton.jit
def append_digit(
    picks,
    digits,
    size,
    rows,
    columns,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`picks * size + digits`, where a negative digit counts from the end."""
    index, inside = tile(rows, columns, ROWS, COLUMNS, INDEX)
    digit = load(digits, index, inside, tl.int64)
    digit = tl.where(digit < 0, digit + size, digit)
    store(picks, index, read(picks, index, inside) * size + digit, inside)


@triton.jit
def scatter(
    target,
    source,
    picks,
    claims,
    turns,
    size,
    stride,
    claim_stride,
    rows,
    columns,
    ACTION: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """So that the last write wins, one launch has each element "claim" its place with its turn,
    and a second has the winners "write". Any other action is a kind of reducer."""
    index, inside = tile(rows, columns, ROWS, COLUMNS, INDEX)
    pick = load(picks, index, inside, tl.int64)
    inside &= within(pick, size)
    place = address(target, index) + pick * stride
    x = load(source, index, inside, target[0].dtype.element_ty)
    claim = address(claims, index) + pick * claim_stride
    turn = offset(index, turns[1]).to(claims[0].dtype.element_ty)
    if ACTION == "claim":
        tl.atomic_max(claim, turn, inside, sem="relaxed")
    elif ACTION == "write":
        tl.store(place, x, inside & (tl.load(claim, inside, 0) == turn))
    elif ACTION == "sum":
        tl.atomic_add(place, x, inside, sem="relaxed")
    else:
        _update(ACTION, tl.where(inside, place, target[0]), x, inside)


@triton.jit
def _update(kind: tl.constexpr, place, x, pending):
    """Atomically, on 64-bit elements. Triton has no product, and its extremes lose NaN. A lane that
    is done swaps a value for itself, since a swap has no mask."""
    words = place.to(tl.pointer_type(tl.int64))
    old = tl.load(words)
    while tl.max(pending.to(tl.int32)) > 0:
        new = fold(kind, old.to(x.dtype, bitcast=True), x, pending).to(tl.int64, bitcast=True)
        seen = tl.atomic_cas(words, old, new, sem="relaxed")
        pending, old = pending & (seen != old), seen


@triton.jit
def _threefry(seed, counter):
    """Threefry-2x32 with 20 rounds."""
    keys = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    keys += (keys[0] ^ keys[1] ^ 0x1BD11BDA,)
    TURNS: tl.constexpr = (13, 15, 26, 6, 17, 29, 16, 24)
    x, y = counter.to(tl.uint32) + keys[0], (counter >> 32).to(tl.uint32) + keys[1]
    for group in tl.static_range(5):
        for step in tl.static_range(4):
            x += y
            y = (y << TURNS[group % 2 * 4 + step] | y >> 32 - TURNS[group % 2 * 4 + step]) ^ x
        x += keys[(group + 1) % 3]
        y += keys[(group + 2) % 3] + (group + 1)
    return x, y


@triton.jit(do_not_specialize=["number"])
def make_up(
    target,
    positions,
    number,
    rows,
    columns,
    FROM: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Only the strides of `positions` are used. `number` is a threshold or a seed."""
    index, inside = tile(rows, columns, ROWS, COLUMNS, tl.int64)
    x = offset(index, positions[1])
    if FROM == "threshold":
        x = x <= number
    elif FROM != "positions":
        first, second = _threefry(tl.cast(number, tl.int64), x)
        x = ((first if FROM == "first word" else second) >> 8).to(tl.float32) * 2.0**-24
    store(target, index, x, inside)
