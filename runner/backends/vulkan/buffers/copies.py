"""Copies one view to another with templates/glsl/copy.glsl, in the way that suits their layouts."""

from __future__ import annotations

from dataclasses import replace

from ..host import GLSL
from .elements import WIDE_FROM, for_each_element, is_aligned, nest_over, without_ragged_end
from .indexing import Dim, Nest, ceil_div
from .kernels import Bound, Kernels, Shader
from .tensors import DeviceTensor

_SHADER = Shader(GLSL / "copy.comp")
_TILED = replace(_SHADER, defines={"OF_TILED": 1})
_TILE = 32
_SHORTEST_TILE_SIDE = 8  # below this, most of a tile's invocations would be idle
_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def as_bits(*tensors: DeviceTensor) -> list[DeviceTensor]:
    """When nothing is converted only the size matters, so dtypes can share a pipeline."""
    if len({tensor.dtype for tensor in tensors}) > 1 or any(tensor.levels for tensor in tensors):
        return list(tensors)
    return [replace(tensor, dtype=_OF_SIZE[tensor.item_size]) for tensor in tensors]


def copy(kernels: Kernels, source: DeviceTensor, target: DeviceTensor) -> None:
    if target.numel == 0:
        return
    tensors = as_bits(target, source)
    for large in nest_over(tensors).pieces([kernels.reach(tensor) for tensor in tensors]):
        for nest in without_ragged_end(large, max(16 // target.item_size, 4)):
            if (axis := _transposed_axis(nest)) is not None:
                _transpose(kernels, tensors, nest, axis)
            else:
                moved, nest = _in_words(tensors, nest)
                for_each_element(kernels, _SHADER, [Bound(tensor) for tensor in moved], nest)


def _in_words(tensors: list[DeviceTensor], nest: Nest) -> tuple[list[DeviceTensor], Nest]:
    """Long runs of narrow elements move as 32-bit words, and so 16 bytes at a time."""
    target, source = tensors
    per_word = 4 // target.item_size
    pays = per_word > 1 and nest.count >= WIDE_FROM and source.dtype == target.dtype
    pays = pays and source.buffer is not None and not source.levels
    if not (pays and is_aligned(nest, 0, per_word) and is_aligned(nest, 1, per_word)):
        return tensors, nest
    inner, *outer = nest.dims
    dims = [Dim(inner.extent // per_word, inner.strides)]
    dims += [Dim(dim.extent, tuple(step // per_word for step in dim.strides)) for dim in outer]
    words = [replace(tensor, dtype="int32") for tensor in tensors]
    return words, Nest.of(dims, [start // per_word for start in nest.starts])


def _transposed_axis(nest: Nest) -> int | None:
    """The axis along which the source is dense, when the target is dense along another."""
    inner = nest.dims[0]
    if nest.count < WIDE_FROM or inner.strides[0] != 1 or inner.strides[1] <= 1:
        return None
    for axis, dim in enumerate(nest.dims):
        if dim.strides[1] == 1 and min(dim.extent, inner.extent) >= _SHORTEST_TILE_SIDE:
            return axis
    return None


def _transpose(kernels: Kernels, tensors: list[DeviceTensor], nest: Nest, axis: int) -> None:
    x, y = nest.dims[0], nest.dims[axis]
    planes = Nest.of([*nest.dims[1:axis], *nest.dims[axis + 1 :]], nest.starts)
    tiles = ceil_div(x.extent, _TILE), ceil_div(y.extent, _TILE), planes.count
    bound, starts = kernels.bound_along(nest, [Bound(tensor) for tensor in tensors])
    kernels.dispatch(
        _TILED,
        bound,
        [(x.extent, y.extent, x.strides[1], y.strides[0]), *planes.rows(starts)],
        tiles[0] * tiles[1] * tiles[2],
        options=[1, True],
        index_bits=kernels.index_bits(max(tiles) - 1),
    )
