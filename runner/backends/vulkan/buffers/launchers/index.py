"""Advanced indexing. The picked dims become one, whose step divides all of their strides, so the
indexed tensor is used where it lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core.tensor import dense_strides
from opforge.runner.backends.advanced_indexing import Indexing

from ..call import Call
from ..indexing import Dim
from ..picks import check_countable, set_positions, take, write_digit
from ..tensors import DeviceTensor


@dataclass(frozen=True)
class Located:
    """Both tensors have the dims of the result."""

    origins: DeviceTensor  # the indexed tensor at pick 0
    picks: DeviceTensor  # dense, and broadcast along the other dims
    along: Dim


def launch(call: Call) -> None:
    out, source, indices = call.arguments()
    if out.numel == 0 or source.numel == 0:
        return
    indexing = Indexing.of(source.rank, indices)
    shape = indexing.picks_in(out.shape)
    # One mask alone is as long as the picks. Among other indices it may be broadcast.
    counts = shape if len(indexing.entries) == 1 else mask_counts(call, indexing)
    found = locate(call, indexing, call.tensor(source), shape, counts)
    take(call.kernels, call.tensor(out), found.origins, found.picks, found.along)


def mask_counts(call: Call, indexing: Indexing) -> list[int]:
    """They are shapes, so the host must know them, as the rules did."""
    masks = (call.execution.read_back(mask.tensor) for mask in indexing.masks)
    return [int(mask.astype(bool).sum()) for mask in masks]


def locate(
    call: Call, indexing: Indexing, indexed: DeviceTensor, shape: list[int], counts: Sequence[int]
) -> Located:
    """`shape` is that of the picks, and `counts` says how many each mask has set."""
    kernels, sizes = call.kernels, indexed.shape
    strides = indexed.strides_in(len(sizes))
    step = math.gcd(*(strides[d] for d in indexing.picked)) or 1
    places = sum((sizes[d] - 1) * strides[d] for d in indexing.picked) // step + 1
    picks, remaining = kernels.zeros(shape), iter(counts)
    check_countable(max(places, picks.numel))
    for entry in indexing.entries:
        given = call.tensor(entry.tensor)
        if entry.is_mask:
            given = set_positions(kernels, given, next(remaining))
        for d, divisor in zip(
            entry.dims, dense_strides([sizes[d] for d in entry.dims]), strict=True
        ):
            if strides[d]:
                write_digit(kernels, picks, given, sizes[d], divisor, strides[d] // step, adds=True)

    result = indexing.result_shape(sizes, shape)
    origins = indexing.result_shape(strides, [0] * len(shape))
    spread = indexing.result_shape([0] * len(sizes), picks.strides)
    return Located(
        indexed.seen_as(result, origins),
        picks.seen_as(result, spread),
        Dim(places, (step,)),
    )
