"""Writes or adds through advanced indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opforge.runner.backends.advanced_indexing import Indexing

from ..call import Call
from ..indexing import Nest, dims_of
from ..kernels import Bound, Kernels, Shader
from ..picks import keep_last, place, vector
from ..tensors import DeviceTensor
from .index import Located, locate, mask_counts
from .scatter import SOURCE, scatter, summing_dtype


def launch(call: Call) -> None:
    out, onto, indices, given, accumulate = call.arguments()
    if out.numel == 0:
        return
    kernels, result = call.kernels, call.tensor(out)
    if out is not onto:
        kernels.copy(call.tensor(onto), result)
    indexing = Indexing.of(out.rank, indices)
    counts = mask_counts(call, indexing)
    shape = indexing.pick_shape(counts)
    if (count := math.prod(shape)) == 0:
        return
    values = call.tensor(given, out.dtype)
    if not accumulate:
        found = locate(call, indexing, result, shape, counts)
        if count > 1 and count not in counts:  # or else a mask keeps the picks apart
            keep_last(kernels, vector(found.picks, count), found.along.extent)
        place(kernels, found.origins, values, found.picks, found.along)
        return
    compute = summing_dtype(call, indexing.has_long_sums)
    sums = result if compute == out.dtype else kernels.dense(result, compute)  # to round once
    found = locate(call, indexing, sums, shape, counts)
    _add(kernels, found, values, range(len(indexing.before), len(indexing.before) + len(shape)))
    if sums is not result:
        kernels.copy(sums, result)


def _add(kernels: Kernels, found: Located, values: DeviceTensor, pick_dims: range) -> None:
    """As a scatter, with the picks' dims merged into one."""
    shape, first, stop = found.picks.shape, pick_dims.start, pick_dims.stop

    def merged(tensor: DeviceTensor, size: int, step: int) -> DeviceTensor:
        def with_one(items: Sequence[int], item: int) -> list[int]:
            return [*items[:first], item, *items[stop:]]

        return tensor.seen_as(with_one(shape, size), with_one(tensor.strides, step))

    def runs_of(tensor: DeviceTensor) -> Nest:
        return Nest.of(dims_of(shape, [tensor.strides])[first:stop][::-1], [0])

    values = values.expanded(shape)
    if len(runs_of(values).dims) > 1:
        values = kernels.dense(values)
    (run,) = runs_of(values).dims
    tensors = [
        Bound(merged(found.origins, found.along.extent, found.along.strides[0])),
        Bound(merged(values, run.extent, run.strides[0]), values.dtype),
        Bound(merged(found.picks, run.extent, 1)),
    ]
    scatter(kernels, Shader(SOURCE, found.origins.dtype), tensors, first, "add")
