"""FFTs, a dim at a time: by the dialect's own op, or else by stages of small matmuls."""

from __future__ import annotations

import math

import numpy as np

from opforge.core.arrays import Array
from opforge.core.tensor import Tensor

from ...fourier import Stage, parts_of, passes, stages, weighting
from ..ir.value import Value
from ..ops.sums import matmul
from ..steps import StepLowering


def fft(
    step: StepLowering,
    out: Tensor,
    source: Tensor,
    dims: list[int],
    is_inverse: bool,
    normalization: int,
) -> None:
    if out.numel == 0:
        return
    builder, x = step.builder, step.computable(source)
    x = _resized(x, x.rank - 1, 2)
    for each in passes(out.shape, source.shape, dims):
        order = [*(d for d in range(x.rank - 1) if d != each.dim), each.dim, x.rank - 1]
        *lead, length, _ = (x := builder.transpose(x, order)).shape
        x = builder.reshape(x, (math.prod(lead), length, 2))
        if each.weights is not None:
            x = _staged(x, weighting(each.weights))
        x = _transformed(_resized(x, 1, each.length), is_inverse, each.scale(normalization))
        x = builder.reshape(_resized(x, 1, each.kept), (*lead, each.kept, 2))
        x = builder.transpose(x, [order.index(d) for d in range(x.rank)])
    step.write(out, _resized(x, x.rank - 1, out.shape[-1]))


def _resized(x: Value, dim: int, length: int) -> Value:
    return x.builder.pad(x, dim, 0, length - x.shape[dim])


def _transformed(rows: Value, is_inverse: bool, scale: float) -> Value:
    if (native := rows.builder.emit_fft(rows, is_inverse)) is not None:
        return native * scale
    for stage in stages(rows.shape[1], is_inverse, scale):
        rows = _staged(_resized(rows, 1, stage.length), stage)
    return rows


def _staged(x: Value, stage: Stage) -> Value:
    builder, rows, (groups, radix) = x.builder, x.shape[0], stage.factors.shape
    rest = stage.length // (groups * radix)

    def known(array: Array, *shape: int) -> Value:
        return builder.known(array.astype(x.dtype).reshape(shape), shape)

    if radix > 1:
        x = builder.transpose(builder.reshape(x, (rows, radix, groups * rest, 2)), (0, 2, 1, 3))
        by_part = [parts_of(stage.matrix.T * unit, x.dtype) for unit in (1, 1j)]
        matrix = known(np.stack(by_part, 1), 2 * radix, 2 * radix)
        x = matmul(builder.reshape(x, (rows * groups * rest, 2 * radix)), matrix)
        x = builder.transpose(builder.reshape(x, (rows * groups, rest, radix, 2)), (0, 2, 1, 3))
    x = builder.reshape(x, (rows, groups * radix, rest, 2))
    product = x * known(stage.factors.real, groups * radix, 1, 1)
    if stage.factors.imag.any():
        signed = known(stage.factors.imag[..., None] * [-1, 1], groups * radix, 1, 2)
        product = product + builder.reverse(x, [3]) * signed
    return builder.reshape(product, (rows, stage.length, 2))
