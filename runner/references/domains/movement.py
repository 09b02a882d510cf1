"""The domains of ops that copy, cut, join and pad."""

from __future__ import annotations

import math
from typing import Any

from ..numbers import BOOL, FLOAT8S, Array, Scalar, is_float
from .terms import (
    at_least,
    dim_of,
    dims_of,
    domain,
    format_for,
    holds,
    images,
    need,
    not_bool,
    on_the_cpu,
    position,
    sizes_of,
    spreads_over,
)


def _length(self: Array, dim: int) -> int:
    return int(self.shape[position(dim, self.ndim)])


def _with_length(self: Array, dim: int, *length: int) -> tuple[int, ...]:
    """With no length, the dim is left out."""
    at = position(dim, self.ndim)
    return (*self.shape[:at], *length, *self.shape[at + 1 :])


@domain("clone")
def clone(self: Array, memory_format: str | None) -> None:
    format_for(self.ndim, memory_format)


@domain("_to_copy")
def converted(self: Array, dtype: object, layout: Any, device: Any, *options: Any) -> None:
    on_the_cpu(layout, device)
    format_for(self.ndim, options[-1])


@domain("copy copy_")
def copy(self: Array, src: Array, *_: object) -> None:
    spreads_over(src.shape, self.shape)


@domain("broadcast_to expand_copy")
def expand(self: Array, size: list[int], *_: object) -> None:
    need(len(size) >= self.ndim)
    kept = [-1] * (len(size) - self.ndim) + list(self.shape)
    shape = [old if new == -1 else new for old, new in zip(kept, size, strict=True)]
    at_least(0, *shape)
    spreads_over(self.shape, shape)


@domain("view_copy")
def view(self: Array, size: list[int]) -> None:
    if -1 in size:
        size = size.copy()
        size.remove(-1)
        at_least(1, *size)
        need(self.size % math.prod(size) == 0)
    else:
        at_least(0, *size)
        need(self.size == math.prod(size))


@domain("view_copy.dtype")
def view_as(self: Array, dtype: Any) -> None:
    need("b" not in (self.dtype.kind, dtype.kind))
    if self.itemsize != dtype.itemsize:
        need(self.ndim and self.shape[-1] * self.itemsize % dtype.itemsize == 0)


@domain("view_as_real_copy")
def view_as_real(self: Array) -> None:
    need(self.dtype.kind == "c")


@domain("unsqueeze_copy")
def unsqueeze(self: Array, dim: int) -> None:
    position(dim, self.ndim + 1)


@domain("squeeze_copy.dim transpose_copy.int")
def along(self: Array, *dims: int) -> None:
    for dim in dims:
        dim_of(self, dim)


@domain("squeeze_copy.dims flip")
def along_several(self: Array, dims: list[int]) -> None:
    dims_of(self, dims)


@domain("t_copy")
def transpose(self: Array) -> None:
    need(self.ndim <= 2)


@domain("permute_copy")
def permute(self: Array, dims: list[int]) -> None:
    need(dims_of(self, dims) == set(range(self.ndim)))


@domain("slice_copy.Tensor")
def sliced(self: Array, dim: int, start: int | None, end: int | None, step: int) -> int:
    at_least(1, step)
    return len(range(_length(self, dim))[start:end:step])


@domain("slice_scatter")
def slice_scatter(self: Array, src: Array, dim: int, *bounds: Any) -> None:
    need(src.shape == _with_length(self, dim, sliced(self, dim, *bounds)))


@domain("narrow_copy")
def narrow(self: Array, dim: int, start: int, length: int) -> None:
    need(abs(start) <= _length(self, dim))
    need(0 <= length <= len(range(_length(self, dim))[start:]))


@domain("select_copy.int")
def select(self: Array, dim: int, index: int) -> None:
    position(index, _length(self, dim))


@domain("select_scatter")
def select_scatter(self: Array, src: Array, dim: int, index: int) -> None:
    select(self, dim, index)
    need(src.shape == _with_length(self, dim))


@domain("split_with_sizes_copy")
def split_by_sizes(self: Array, sizes: list[int], dim: int) -> None:
    at_least(0, *sizes)
    need(sum(sizes) == _length(self, dim))


@domain("split_with_sizes_copy.out")
def split_into(self: Array, sizes: list[int], dim: int, out: list[Array]) -> None:
    split_by_sizes(self, sizes, dim)
    need(len(out) == len(sizes))
    for size, buffer in zip(sizes, out, strict=True):
        spreads_over(_with_length(self, dim, size), buffer.shape)
        need(is_float(buffer.dtype) or not is_float(self.dtype))
        need(buffer.dtype != BOOL or self.dtype == BOOL)


@domain("split_copy.Tensor")
def split(self: Array, split_size: int, dim: int) -> None:
    at_least(min(_length(self, dim), 1), split_size)


@domain("unbind_copy.int")
def unbind(self: Array, dim: int) -> None:
    position(dim, self.ndim)


def _promotable(tensors: list[Array]) -> None:
    dtypes = {tensor.dtype for tensor in tensors}
    need(len(dtypes) == 1 or not any(dtype in FLOAT8S for dtype in dtypes))


@domain("stack")
def stack(tensors: list[Array], dim: int) -> None:
    need(len({tensor.shape for tensor in tensors}) == 1)
    unsqueeze(tensors[0], dim)
    _promotable(tensors)


@domain("cat")
def cat(tensors: list[Array], dim: int) -> None:
    """Tensors of shape [0] are skipped, whatever the dim."""
    need(tensors)
    _promotable(tensors)
    need(len({_with_length(t, dim, 0) for t in tensors if t.shape != (0,)}) <= 1)


@domain("roll")
def roll(self: Array, shifts: list[int], dims: list[int]) -> None:
    need(len(shifts) == (len(dims) or 1))
    for dim in dims:
        position(dim, self.ndim)


@domain("repeat")
def repeat(self: Array, repeats: list[int]) -> None:
    need(len(repeats) >= self.ndim)
    at_least(0, *repeats)


@domain("as_strided_copy")
def as_strided(self: Array, size: list[int], stride: list[int], offset: int | None) -> None:
    need(len(size) == len(stride))
    at_least(0, *size, *stride, offset or 0)
    reach = sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    need(0 in size or (offset or 0) + reach < self.size)


@domain("diagonal_copy")
def diagonal(self: Array, offset: int, *dims: int) -> None:
    dims_of(self, dims)


@domain("as_strided_scatter")
def as_strided_scatter(self: Array, src: Array, size: list[int], *rest: Any) -> None:
    as_strided(self, size, *rest)
    need(list(src.shape) == size)


@domain("diagonal_scatter")
def diagonal_scatter(self: Array, src: Array, offset: int, *dims: int) -> None:
    taken = dims_of(self, dims)
    rows, columns = (self.shape[dim] for dim in dims)
    count = len(range(max(-offset, 0), min(rows, columns - offset)))
    need(src.shape == (*(n for d, n in enumerate(self.shape) if d not in taken), count))


@domain("unfold_copy")
def unfold(self: Array, dim: int, size: int, step: int) -> None:
    need(0 <= size <= sizes_of(self)[dim_of(self, dim)])
    at_least(1, step)


@domain("pixel_shuffle")
def pixel_shuffle(self: Array, factor: int) -> None:
    need(self.ndim >= 3 and factor > 0 and self.shape[-3] % factor**2 == 0)


@domain("pixel_unshuffle")
def pixel_unshuffle(self: Array, factor: int) -> None:
    need(self.ndim >= 3 and factor > 0 and not any(n % factor for n in self.shape[-2:]))


@domain("tril")
def triangle(self: Array, diagonal: int) -> None:
    need(self.ndim >= 2)


def _sides(self: Array, padding: list[int]) -> list[tuple[int, int, int]]:
    """Each padded length, from the last, with what is added before and after it."""
    need(len(padding) % 2 == 0 and len(padding) // 2 <= self.ndim)
    return list(zip(self.shape[::-1], padding[::2], padding[1::2], strict=False))


@domain("constant_pad_nd")
def pad_with_constant(self: Array, pad: list[int], value: Scalar) -> None:
    for length, before, after in _sides(self, pad):
        at_least(0, length + before, length + after, length + before + after)
    if max(pad, default=0) > 0:
        holds(self.dtype, value)


def _pad_from_itself(axes: int, reflects: bool) -> None:
    @domain(f"{'reflection' if reflects else 'replication'}_pad{axes}d")
    def pad(self: Array, padding: list[int]) -> None:
        not_bool(self)
        images(self, axes)
        need(len(padding) == 2 * axes)
        sides = _sides(self, padding)
        at_least(0, *map(sum, sides))
        need(any(map(sum, sides)))
        need(not reflects or all(max(amounts) < length for length, *amounts in sides))


for _axes in (1, 2, 3):
    _pad_from_itself(_axes, reflects=True)
    _pad_from_itself(_axes, reflects=False)
