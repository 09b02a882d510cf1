"""Reductions of the elements that an index, or a segment, sends to one place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .error_scales import of_product, size_of, unless_overflowing
from .indexing import Writes, added, of_added, scattered
from .numbers import Array, Scalar, convert, is_float, operand, rounded, widen
from .table import reference

# What is written, how it is reduced, and what each result is then divided by.
Reduction = tuple[Writes, str, Array | int]
_UFUNCS = {"prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _counts(self: Array, positions: Array) -> Array:
    return np.bincount(positions.reshape(-1), minlength=self.size).reshape(self.shape)


def _folded(ufunc: Any, start: Array, positions: Array, values: Array) -> Array:
    out = widen(start).flatten()
    ufunc.at(out, positions.reshape(-1), widen(values).reshape(-1))
    return out.reshape(start.shape)


def _result(writes: Writes, how: str, divisors: Array | int) -> Array:
    """A total is stored before it is divided, so an integer one wraps."""
    dtype = writes[2].dtype
    if how in _UFUNCS:
        return rounded(_folded(_UFUNCS[how], *writes), dtype)
    total = widen(added(*writes))
    return rounded(total / divisors if is_float(dtype) else total // divisors, dtype)


def _error_scale(writes: Writes, how: str, divisors: Array | int) -> Array | None:
    start, positions, values = writes
    if how in ("max", "min") or not is_float(values.dtype):
        return None
    if how != "prod":
        of_total = unless_overflowing(of_added(lambda: writes)()[0], values.dtype)
        return np.asarray(of_total / np.maximum(divisors, 1))

    def product_of(part: Callable[[Array], Array]) -> Array:
        return _folded(np.multiply, part(size_of(start)), positions, part(size_of(values)))

    large = product_of(lambda size: np.maximum(size, 1))
    small = product_of(lambda size: np.where(size > 0, np.minimum(size, 1), 1))
    is_infinite = _folded(np.maximum, np.isinf(widen(start)), positions, np.isinf(widen(values)))
    count = 1 + int(_counts(start, positions).max(initial=0))
    return of_product(product_of(np.asarray), large, small, is_infinite, count, values.dtype)


def _reduces(name: str) -> Callable[[Callable[..., Reduction]], Callable[..., Reduction]]:
    def register(parts: Callable[..., Reduction]) -> Callable[..., Reduction]:
        def error_scale(*arguments: Any, **options: Any) -> list[Array | None]:
            return [_error_scale(*parts(*arguments, **options))]

        @reference(name, error_scale=error_scale)
        def reduced(*arguments: Any, **options: Any) -> Array:
            return _result(*parts(*arguments, **options))

        return parts

    return register


def _identity(how: str, dtype: np.dtype[Any]) -> Scalar:
    if how not in ("max", "min") or dtype.kind == "b":
        return how in ("prod", "min")
    if is_float(dtype):
        return -math.inf if how == "max" else math.inf
    return np.iinfo(dtype).min if how == "max" else np.iinfo(dtype).max


@_reduces("scatter_reduce.two")
@_reduces("_scatter_combine")
def _scatter_reduce(
    self: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True
) -> Reduction:
    how, (_, positions, values) = reduce.removeprefix("a"), scattered(self, dim, index, src)
    counts, identity = _counts(self, positions), convert(_identity(how, self.dtype), self.dtype)
    start = self if include_self else np.where(counts > 0, identity, self)
    divisors = np.maximum(counts + include_self, 1) if how == "mean" else 1
    return (start, positions, values), how, divisors


@_reduces("index_reduce")
def _index_reduce(
    self: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Reduction:
    slices = np.atleast_1d(source)
    picks = index.reshape([index.size] + [1] * (slices.ndim - 1 - dim % slices.ndim))
    spread = np.broadcast_to(picks, slices.shape)
    return _scatter_reduce(self, dim, spread, slices, reduce, include_self=include_self)


@_reduces("_reduce_segments")
def _segments(data: Array, offsets: Array, reduce: str, initial: Scalar | None) -> Reduction:
    """The segments lie along the dim that is the last of `offsets`."""
    axis, lengths = offsets.ndim - 1, np.diff(offsets.astype(np.int64))
    shape = (*lengths.shape, *data.shape[axis + 1 :])
    first = _identity(reduce, data.dtype) if initial is None else operand(initial, data.dtype)
    sizes, width = lengths.reshape(-1), math.prod(data.shape[axis + 1 :])
    segment = np.repeat(np.arange(sizes.size), sizes)  # of each row that is in one
    within = np.arange(segment.size) - (np.cumsum(sizes) - sizes)[segment]
    starts = offsets[..., :-1].reshape(-1).astype(np.int64)
    matrices = data.reshape(math.prod(data.shape[:axis]), data.shape[axis], width)
    rows = matrices[segment // max(lengths.shape[-1], 1), starts[segment] + within]
    positions = segment[:, None] * width + np.arange(width)
    divisors = lengths if initial is None else np.maximum(lengths, 1)
    divisors = divisors.reshape(shape[: axis + 1] + (1,) * (data.ndim - 1 - axis))
    writes = np.full(shape, first, np.float64), positions, rows
    return writes, reduce, divisors if reduce == "mean" else 1


@_reduces("segment_reduce")
def _segment_reduce(
    data: Array, reduce: str, *, lengths: Any, offsets: Any, initial: Scalar | None, **_: object
) -> Reduction:
    if offsets is None:
        offsets = np.insert(np.cumsum(lengths, -1), 0, 0, -1)
    return _segments(data, offsets, reduce, initial)


@_reduces("embedding_dense_backward")
def _embedding_backward(
    grad_output: Array, indices: Array, num_weights: int, padding_idx: int, by_frequency: bool
) -> Reduction:
    ids, width = indices.reshape(-1).astype(np.int64), grad_output.shape[-1]
    is_used, rows = ids != padding_idx, grad_output.reshape(ids.size, width)
    positions = ids[is_used, None] * width + np.arange(width)
    uses = np.maximum(np.bincount(ids, minlength=num_weights), 1)[:, None]
    writes = np.zeros((num_weights, width)), positions, rows[is_used]
    return writes, "sum", uses if by_frequency else 1


@_reduces("col2im")
def _col2im(self: Array, *geometry: list[int]) -> Reduction:
    places = []  # for each axis, those of each tap in each window
    size, *rest = ((values * 2)[:2] for values in geometry)
    for length, taps, gap, pad, step in zip(size, *rest, strict=True):
        starts = np.array(range(-pad, length + pad - (taps - 1) * gap, step))
        places.append(np.array(range(0, taps * gap, gap))[:, None] + starts)
    rows, columns = places[0][:, None, :, None], places[1][:, None, :]
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    out = np.zeros((*self.shape[:-2], self.shape[-2] // math.prod(rest[0]), *size))
    planes = np.arange(math.prod(out.shape[:-2]))
    positions = planes[:, None] * math.prod(size) + (rows * size[1] + columns)[inside]
    return (out, positions, self.reshape(len(planes), *inside.shape)[:, inside]), "sum", 1
