"""FFTs, with a dispatch for each stage."""

from __future__ import annotations

import math

from ....fourier import Stage, parts_of, passes, stages, weighting
from ..call import Call
from ..items import Walked, for_each_item
from ..kernels import Kernels
from ..tensors import DeviceTensor


def launch(call: Call) -> None:
    out, source, dims, is_inverse, normalization = call.arguments()
    if out.numel == 0:
        return
    kernels, parts = call.kernels, source.rank - 1
    x = _resized(kernels, call.tensor(source), parts, 2)
    for each in passes(out.shape, source.shape, dims):
        order = [*(d for d in range(parts) if d != each.dim), each.dim, parts]
        x = x.permuted(order)
        if each.weights is not None:
            x = _staged(call, x, weighting(each.weights))
        for stage in stages(each.length, is_inverse, each.scale(normalization)):
            x = _staged(call, x, stage)
        x = x.sliced(parts - 1, 0, each.kept).permuted([order.index(d) for d in range(parts + 1)])
    kernels.copy(x.sliced(parts, 0, out.shape[-1]), call.tensor(out))


def _resized(kernels: Kernels, x: DeviceTensor, dim: int, length: int) -> DeviceTensor:
    if length <= (old := x.shape[dim]):
        return x.sliced(dim, 0, length)
    padded = kernels.empty([*x.shape[:dim], length, *x.shape[dim + 1 :]], x.dtype)
    kernels.copy(x, padded.sliced(dim, 0, old))
    kernels.copy(kernels.number(0, x.dtype), padded.sliced(dim, old, length - old))
    return padded


def _staged(call: Call, x: DeviceTensor, stage: Stage) -> DeviceTensor:
    """`x` is [..., length, 2]."""
    kernels, (groups, radix) = call.kernels, stage.factors.shape
    x = kernels.dense(_resized(kernels, x, len(x.shape) - 2, stage.length))
    result, rest = kernels.empty(x.shape, x.dtype), stage.length // (groups * radix)
    shape, row, step = [math.prod(x.shape[:-2]), groups, radix, rest], 2 * stage.length, 2 * rest
    matrix, factors = (
        kernels.constant(parts_of(table, x.dtype)) for table in (stage.matrix, stage.factors)
    )
    tensors = [
        Walked(result.seen_as(shape, [row, radix * step, step, 2]), 1),
        Walked(x.seen_as(shape, [row, step, 0, 2]), (radix - 1) * groups * step + 1),
        Walked(matrix.seen_as(shape, [0, 0, 2 * radix, 0]), 2 * radix - 1),
        Walked(factors.seen_as(shape, [0, 2 * radix, 2, 0]), 1),
    ]
    for_each_item(kernels, call.shader(), shape, tensors, [(radix, groups * step)])
    return result
