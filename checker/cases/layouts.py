"""How generated tensors lie in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core.arrays import Array

from .rng import Rng

_FAR_STRIDE, _MOST_FAR_ROWS = 2**15 + 3, 16


def in_order(array: Array, order: list[int]) -> Array:
    return array.transpose(order).copy().transpose(np.argsort(order))


def _filler(array: Array, shape: Sequence[int]) -> Array:
    return np.full(shape, 101 if array.dtype.kind in "biu" else math.nan, array.dtype)


def transposed(rng: Rng, array: Array) -> Array:
    """With one long dim there is nothing to exchange, so it becomes a column of a matrix."""
    if array.size > 1 and array.size in array.shape:
        matrix: Array = np.stack([array, *[_filler(array, array.shape)] * rng.pick(1, 2)], -1)
        return matrix[..., 0]
    dims = list(range(array.ndim))
    channels_last = dims[:1] + dims[2:] + dims[1:2]
    order = rng.pick(rng.shuffled(dims), channels_last)
    return in_order(array, dims[::-1] if order == dims else order)


def sliced(rng: Rng, array: Array) -> Array:
    """A part of a larger array, whose other elements would spoil a result if they were read."""
    steps = [1] * array.ndim
    if steps:
        steps[rng.pick(-1, rng.between(0, array.ndim - 1))] = rng.pick(1, 2, 2, 3)
    spans = [n * step for n, step in zip(array.shape, steps, strict=True)]
    margins = [rng.between(0, 1) for _ in spans]
    whole = _filler(array, [span + margin for span, margin in zip(spans, margins, strict=True)])
    part: Array = whole[(*map(slice, margins, whole.shape, steps), ...)]
    part[...] = array
    return part


def far_apart(rng: Rng, array: Array) -> Array:
    """A few rows of a very wide matrix, whose stride no 16-bit integer holds."""
    short = [dim for dim, n in enumerate(array.shape) if 1 < n <= _MOST_FAR_ROWS]
    if not short or array.size == 0:
        return sliced(rng, array)
    dim = rng.pick(*short)
    rows = np.moveaxis(array, dim, 0)
    width = array.size // len(rows)
    matrix = _filler(array, [len(rows), max(_FAR_STRIDE, width + 1)])
    part = matrix[:, :width].reshape(rows.shape)
    part[...] = rows
    return np.moveaxis(part, 0, dim)


def stepped(rng: Rng, array: Array) -> Array:
    """No stride is 1."""
    part: Array = _filler(array, [*array.shape, rng.pick(2, 3)])[..., 0]
    part[...] = array
    return part


def reversed_(rng: Rng, array: Array) -> Array:
    flips = (*(slice(None, None, rng.pick(-1, -1, 1)) for _ in array.shape), ...)
    return array[flips].copy()[flips]


def unaligned(rng: Rng, array: Array) -> Array:
    moved: Array = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def repeated(rng: Rng, array: Array) -> Array:
    """Stride 0 in some dims. Unlike the other layouts, this one changes the values."""
    surely = rng.between(0, max(array.ndim - 1, 0))
    kept = [slice(1 if d == surely or rng.happens(0.25) else None) for d in range(array.ndim)]
    return np.broadcast_to(array[(*kept, ...)].copy(), array.shape)


Layout = Callable[[Rng, Array], Array]
WRITABLE_LAYOUTS: dict[str, Layout] = {
    "contiguous": lambda rng, array: array,
    "transposed": transposed,
    "sliced": sliced,
    "reversed": reversed_,
    "unaligned": unaligned,
}
LAYOUTS = {**WRITABLE_LAYOUTS, "repeated": repeated}
# These have calls of their own, in which every tensor takes them.
THROUGHOUT: dict[str, Layout] = {"far apart": far_apart, "stepped": stepped}
