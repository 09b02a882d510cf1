"""Advanced indexing, as a gather or a scatter along the picked dims, merged into one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opforge.core.arrays import empty_array
from opforge.core.layout import Layout
from opforge.core.tensor import Tensor
from opforge.runner.backends.advanced_indexing import Indexing

from ..call import Call
from ..kernels import moves as kernels
from . import copies, moves
from .tiling import for_each_element


def index(call: Call) -> None:
    out, source, indices = call.operands.values()
    if not (out.numel and source.numel):
        return
    indexing = Indexing.of(source.rank, indices)
    picks, dim = _picks(call, indexing, source.shape), len(indexing.before)
    merged = _merged(call, indexing, _picked_together(indexing, call.view(source)))
    target = call.view(out).as_row_major(indexing.result_shape(source.shape, [picks.numel]))
    moves.take(call, target, merged, dim, _along(picks, dim, target.shape))


def index_put(call: Call) -> None:
    out, onto, indices, given, accumulate = call.operands.values()
    if not out.numel:
        return
    result = call.view(out)
    if out is not onto:
        copies.copy(call.device, call.view(onto), result)
    indexing = Indexing.of(out.rank, indices)
    picks, dim = _picks(call, indexing, out.shape), len(indexing.before)
    if not picks.numel:
        return
    shape, whole = (indexing.result_shape(out.shape, each) for each in ([picks.numel], picks.shape))
    values = moves.in_dtype(call, given, out.dtype)
    values = values.seen_as(whole, values.strides_in(len(whole))[-len(whole) :] if whole else [])
    result = _picked_together(indexing, result)
    merged, combine = _merged(call, indexing, result), "add" if accumulate else "set"
    moves.put(call, merged, call.reshaped(values, shape), dim, _along(picks, dim, shape), combine)
    call.deliver(merged, result)


def _picked_together(indexing: Indexing, layout: Layout) -> Layout:
    return layout.permuted([*indexing.before, *indexing.picked, *indexing.after])


def _merged(call: Call, indexing: Indexing, layout: Layout) -> Layout:
    first, stop = len(indexing.before), len(layout.shape) - len(indexing.after)
    shape = layout.shape
    return call.reshaped(layout, [*shape[:first], math.prod(shape[first:stop]), *shape[stop:]])


def _along(picks: Layout, dim: int, shape: Sequence[int]) -> Layout:
    return picks.seen_as(shape, [int(d == dim) for d in range(len(shape))])


def _picks(call: Call, indexing: Indexing, sizes: Sequence[int]) -> Layout:
    """Each pick's place in the merged dim. They are dense."""
    digits = [
        _set_positions(call, each.tensor) if each.is_mask else call.view(each.tensor)
        for each in indexing.entries
    ]
    picks = call.zeros(np.broadcast_shapes(*(digit.shape for digit in digits)), "int64")
    for entry, digit in zip(indexing.entries, digits, strict=True):
        size = math.prod(sizes[d] for d in entry.dims)
        for_each_element(call.device, kernels.append_digit, picks.shape, [picks, digit], [size])
    return picks


def _set_positions(call: Call, mask: Tensor) -> Layout:
    """Their number is a shape, so the host must read the mask anyway."""
    array = empty_array(Tensor.dense(mask.shape, mask.dtype))
    call.device.download(call.view(mask), array)
    return call.device.upload(np.flatnonzero(array))
