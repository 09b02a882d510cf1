"""The order in memory that PyTorch's CPU kernels give the dims of their results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments, tensors_of
from opforge.core.op import OpDef

Order = list[int]  # outermost first

# Maps whose results are row-major, whatever they are given.
_ROW_MAJOR = ("masked_fill", "tril", "pow.Scalar")
# Results follow the first tensor alone.
_LIKE_THE_FIRST = (
    *("clone", "_to_copy", "copy", "fill", "full_like", "flip", "sort", "index_put"),
    *("select_scatter", "slice_scatter"),
)
_ON_IMAGES = (
    *("avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d", "max_pool2d_with_indices"),
    *("max_pool3d_with_indices", "upsample_nearest2d", "upsample_bilinear2d"),
    *("_upsample_bilinear2d_aa", "pixel_shuffle", "pixel_unshuffle", "native_group_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "constant_pad_nd"),
    *("reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
)
# Results are channels-last if any of these tensors is.
_CHANNELS_LAST = {
    **dict.fromkeys(_ON_IMAGES, slice(1)),
    "convolution": slice(2),
    "convolution_backward": slice(1, 3),
    "max_pool2d_with_indices_backward": slice(1, 2),
}


def orders_of(op: OpDef, arguments: Arguments, results: Sequence[Array]) -> list[Order | None]:
    """For each result. None stands for the order that it has."""
    tensors = [x for _, _, x in tensors_of(op.schema, arguments) if isinstance(x, np.ndarray)]
    is_open = arguments.get("memory_format") in (None, "preserve_format")
    orders = [
        _order(op, arguments, tensors, x.shape) if is_open and tensors else None for x in results
    ]
    return [None if order is None or order == sorted(order) else order for order in orders]


def _order(
    op: OpDef, arguments: Arguments, tensors: list[Array], shape: tuple[int, ...]
) -> Order | None:
    name, rank, first = op.schema.short_name, len(shape), tensors[0]
    stem, channels_last = name.partition(".")[0], [0, *range(2, rank), 1]
    if rank < 2 or name in _ROW_MAJOR or stem in _ROW_MAJOR:
        return None
    if stem in _CHANNELS_LAST:
        deciding = (x for x in tensors[_CHANNELS_LAST[stem]] if x.ndim == rank)
        return channels_last if any(map(_is_channels_last, deciding)) else None
    if stem == "cat" and all(map(_is_channels_last, tensors)):
        return channels_last
    if stem == "stack" and all(map(_is_channels_last, tensors)):
        dim = arguments["dim"] % rank  # it is `cat` along that dim, which is then split
        joined = (0, *range(2, rank - 1), 1) if dim < rank - 1 else ()
        return [e for d in joined for e in ([d, d + 1] if d == dim else [d + (d > dim)])] or None
    is_fused = rank == 4 and first.shape == shape and first.strides[-1] == first.itemsize
    if stem in _LIKE_THE_FIRST or (stem == "scaled_dot_product_attention" and is_fused):
        return _by_strides([first], shape)
    return _by_strides(tensors, shape) if op.schema.family == "map" else None


def _by_strides(tensors: list[Array], shape: tuple[int, ...]) -> Order:
    """Of two dims, the inner one is that with the smaller stride in the first tensor that tells
    them apart. A broadcast tells nothing."""
    rank = len(shape)
    known = [[0] * (rank - x.ndim) + [abs(step) for step in x.strides] for x in tensors]
    for x, strides in zip(tensors, known, strict=True):
        for dim, size in enumerate(x.shape, rank - x.ndim):
            strides[dim] *= size != 1 or shape[dim] == 1

    def is_outside(a: int, b: int) -> bool | None:
        for strides in (each for each in known if each[a] and each[b]):
            if strides[a] != strides[b] or shape[a] > shape[b]:
                return strides[a] >= strides[b]
        return None

    inward = list(reversed(range(rank)))
    for last in range(1, rank):
        moving = last
        for place in reversed(range(last)):
            if (verdict := is_outside(inward[place], inward[moving])) is False:
                break
            if verdict:
                inward[place], inward[moving], moving = inward[moving], inward[place], place
    return inward[::-1]


def _is_channels_last(x: Array) -> bool:
    """Its strides rise in that order. Where they would fit row-major too, it is not."""
    if x.ndim not in (4, 5) or not x.size or not x.strides[1]:
        return False
    least = x.strides[1]
    for dim in (1, *range(x.ndim - 1, 1, -1), 0):
        if x.strides[dim] < least or (dim == 0 and least == x.strides[1]):
            return False
        least = x.strides[dim] * x.shape[dim]
    return True
