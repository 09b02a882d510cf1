"""Where a program's elements are. A tensor is a pointer and a tuple of strides, and an index is a
tuple with a block of subscripts for each dim."""

import triton
import triton.language as tl

from .maths import cast

_GROUP = tl.constexpr(8)  # tiles of rows that a product's neighbouring programs share in L2


@triton.jit
def unravel(flat, shape):
    """The first subscript is past its dim where `flat` is past the last element."""
    index = ()
    for dim in tl.static_range(len(shape) - 1, 0, -1):
        index = (flat % shape[dim],) + index
        flat = flat // shape[dim]
    return (flat,) + index


@triton.jit
def offset(index, strides):
    total = 0
    for dim in tl.static_range(len(index)):
        total += index[dim] * strides[dim]
    return total


@triton.jit
def address(tensor, index):
    return tensor[0] + offset(index, tensor[1])


@triton.jit
def read(tensor, index, mask):
    """In the tensor's own dtype, with 0 outside the mask."""
    return tl.load(address(tensor, index), mask, 0)


@triton.jit
def load(tensor, index, mask, dtype: tl.constexpr):
    return cast(read(tensor, index, mask), dtype)


@triton.jit
def _writes(tensor, index, value, mask):
    pointers, mask = tl.broadcast(address(tensor, index), mask)
    pointers, value = tl.broadcast(pointers, cast(value, tensor[0].dtype.element_ty))
    return pointers, value, mask


@triton.jit
def store(tensor, index, value, mask):
    pointers, value, mask = _writes(tensor, index, value, mask)
    tl.store(pointers, value, mask)


@triton.jit
def accumulate(tensor, index, term, mask):
    pointers, term, mask = _writes(tensor, index, term, mask)
    tl.atomic_add(pointers, term, mask, sem="relaxed")


@triton.jit
def claim(tensor, index, turn, mask):
    """Of the turns that meet at an element, the highest stays."""
    pointers, turn, mask = _writes(tensor, index, turn, mask)
    tl.atomic_max(pointers, turn, mask, sem="relaxed")


@triton.jit
def within(subscript, size):
    return (subscript >= 0) & (subscript < size)


@triton.jit
def _block(number, SIZE: tl.constexpr):
    return number * SIZE + tl.arange(0, SIZE)


@triton.jit
def _rows_and_columns(columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    program = tl.program_id(0).to(INDEX)
    across = (tl.cast(columns, INDEX) + (COLUMNS - 1)) // COLUMNS
    return _block(program // across, ROWS), _block(program % across, COLUMNS)


@triton.jit
def tile(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """This program's index into the shape `(*rows, columns)`, and its mask. Only rows need a
    division, and so Triton can see when the columns are contiguous."""
    row, column = _rows_and_columns(columns, ROWS, COLUMNS, INDEX)
    index = unravel(row[:, None], rows)
    return index + (column[None, :],), (index[0] < rows[0]) & (column[None, :] < columns)


@triton.jit
def row_block(rows, ROWS: tl.constexpr, INDEX: tl.constexpr):
    """The rows that this program reduces, and their mask."""
    index = unravel(_block(tl.program_id(0).to(INDEX), ROWS)[:, None], rows)
    return index, index[0] < rows[0]


@triton.jit
def product_tile(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INDEX: tl.constexpr):
    """This program's matrix in the batch, and its rows and columns there."""
    down = (tl.cast(rows, INDEX) + (ROWS - 1)) // ROWS
    across = (tl.cast(columns, INDEX) + (COLUMNS - 1)) // COLUMNS
    program = tl.program_id(0).to(INDEX)
    batch, place = program // (down * across), program % (down * across)
    top, place = place // (_GROUP * across) * _GROUP, place % (_GROUP * across)
    height = tl.minimum(down - top, _GROUP)
    row, column = _block(top + place % height, ROWS), _block(place // height, COLUMNS)
    return batch, row[:, None], column[None, :]


# A loop nest's blocks have three axes: rows and columns of the grid, and lanes of an inner loop.


@triton.jit
def grid_tile(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = _rows_and_columns(columns, ROWS, COLUMNS, tl.int64)
    return unravel(row[:, None, None], rows) + (column[None, :, None],)


@triton.jit
def grid_rows(rows, ROWS: tl.constexpr):
    return unravel(_block(tl.program_id(0).to(tl.int64), ROWS)[:, None, None], rows)


@triton.jit
def columns_from(first, COLUMNS: tl.constexpr):
    return first + tl.arange(0, COLUMNS).to(tl.int64)[None, :, None]


@triton.jit
def lanes_from(first, LANES: tl.constexpr):
    return first + tl.arange(0, LANES).to(tl.int64)[None, None, :]


@triton.jit
def longest(start, stop, mask):
    """The length of the longest of the ranges that the mask keeps."""
    lengths = tl.where(mask & (start < stop), stop - start, 0)
    return tl.max(lengths) if len(lengths.shape) > 0 else lengths
