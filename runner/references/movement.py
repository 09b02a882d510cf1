"""Ops that move elements without computing. A view will do: the backend copies each result."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from .numbers import Array, DType, convert, in_common_dtype, promote
from .table import reference


@reference("clone", "alias_copy", "detach_copy", "lift_fresh_copy")
def clone(self: Array, **_: object) -> Array:
    return self


@reference("_to_copy")
def to_copy(self: Array, *, dtype: DType | None, **_: object) -> Array:
    return convert(self, self.dtype if dtype is None else dtype)


@reference("copy")
def copy(self: Array, src: Array, non_blocking: bool) -> Array:
    return np.broadcast_to(convert(src, self.dtype), self.shape)


@reference("copy_")
def copy_into(self: Array, src: Array, non_blocking: bool) -> Array:
    self[...] = copy(self, src, non_blocking)
    return self


@reference("broadcast_to", "expand_copy")
def expand(self: Array, size: list[int], **_: object) -> Array:
    from_the_right = enumerate(size, -len(size))
    return np.broadcast_to(self, [self.shape[d] if n == -1 else n for d, n in from_the_right])


@reference("view_copy")
def view(self: Array, size: list[int]) -> Array:
    return self.reshape(size)


@reference("unsqueeze_copy")
def unsqueeze(self: Array, dim: int) -> Array:
    return np.expand_dims(self, dim)


@reference("squeeze_copy.dims")
def squeeze(self: Array, dim: list[int]) -> Array:
    return self.squeeze(tuple(d for d in dim if self.shape[d] == 1)) if self.ndim else self


@reference("squeeze_copy.dim")
def squeeze_one(self: Array, dim: int) -> Array:
    return squeeze(self, [dim])


@reference("t_copy")
def reverse_dims(self: Array) -> Array:
    return self.T


@reference("transpose_copy.int")
def transpose(self: Array, dim0: int, dim1: int) -> Array:
    return self.swapaxes(dim0, dim1) if self.ndim else self


@reference("permute_copy")
def permute(self: Array, dims: list[int]) -> Array:
    return self.transpose(dims)


@reference("slice_copy.Tensor")
def slice_along(self: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return self.swapaxes(0, dim)[start:end:step].swapaxes(0, dim)


@reference("narrow_copy")
def narrow(self: Array, dim: int, start: int, length: int) -> Array:
    return slice_along(slice_along(self, dim, start, None, 1), dim, 0, length, 1)


@reference("select_copy.int")
def select(self: Array, dim: int, index: int) -> Array:
    return np.moveaxis(self, dim, 0)[index, ...]


@reference("unbind_copy.int")
def unbind(self: Array, dim: int) -> list[Array]:
    return [select(self, dim, index) for index in range(self.shape[dim])]


@reference("split_copy.Tensor")
def split_evenly(self: Array, split_size: int, dim: int) -> list[Array]:
    """An empty dim still gives one chunk."""
    starts = range(0, self.shape[dim], split_size) if self.shape[dim] else [0]
    return [narrow(self, dim, start, split_size) for start in starts]


@reference("split_with_sizes_copy")
def split(self: Array, split_sizes: list[int], dim: int) -> list[Array]:
    ends = zip(split_sizes, accumulate(split_sizes), strict=True)
    return [slice_along(self, dim, end - size, end, 1) for size, end in ends]


@reference("split_with_sizes_copy.out")
def split_into(self: Array, split_sizes: list[int], dim: int, *, out: list[Array]) -> list[Array]:
    # Split a copy, since a buffer may overlap a chunk that is yet to be read.
    for buffer, chunk in zip(out, split(self.copy(), split_sizes, dim), strict=True):
        buffer[...] = convert(chunk, buffer.dtype)
    return out


@reference("cat")
def cat(tensors: list[Array], dim: int) -> Array:
    dtype = promote(*tensors)
    parts = [convert(tensor, dtype) for tensor in tensors if tensor.shape != (0,)]
    return np.concatenate(parts, dim) if parts else np.zeros(0, dtype)


@reference("stack")
def stack(tensors: list[Array], dim: int) -> Array:
    return np.stack(in_common_dtype(*tensors), dim)


@reference("index_select")
def index_select(self: Array, dim: int, index: Array) -> Array:
    picked: Array = np.take(np.atleast_1d(self), index.reshape(-1), dim)
    return picked if self.ndim else picked.reshape(())


@reference("embedding")
def embedding(weight: Array, indices: Array, *_: object) -> Array:
    return np.take(weight, indices, axis=0)


@reference("gather")
def gather(self: Array, dim: int, index: Array, **_: object) -> Array:
    if index.size == 0:
        return np.zeros(index.shape, self.dtype)
    picks = np.atleast_1d(index)
    position: list[Array] = list(np.indices(picks.shape, sparse=True))
    position[dim] = picks
    return np.atleast_1d(self)[tuple(position)].reshape(index.shape)
