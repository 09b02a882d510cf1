"""Convolution over 1 to 3 dims, as one over 3."""

from __future__ import annotations

import math

from opforge.core.layout import Layout
from opforge.core.refusals import ABSENT
from opforge.runner.backends.dims import ceil_div

from ..arguments import triton_dtype
from ..call import Call
from ..kernels import convolution as kernels
from .products import product_programs, product_tiles
from .tiling import TILE, block, index_dtype

_FEWEST_COLUMNS = 4  # of a group that the GEMM takes
_FEW_TERMS = 16  # a thread takes so many by itself


def convolution(call: Call) -> None:
    *given, bias, stride, padding, dilation, transposed, groups = call.operands.values()
    if not given[0].numel:
        return
    out, image = (_grouped(call.view(tensor), 1, groups) for tensor in given[:2])
    weight = _grouped(call.view(given[2]), 0, groups)
    weight = weight.permuted([0, 2, 1, 3, 4, 5]) if transposed else weight
    batch, _, columns, *places = out.shape
    if bias is ABSENT or bias is None:
        bias = call.zeros([1], out.dtype).expanded([groups * columns])
    else:
        bias = call.view(bias)
    tensors = [out, image, weight, call.reshaped(bias, [groups, columns])]
    axes = [(1, 0, 1)] * (3 - len(stride)) + list(zip(stride, padding, dilation, strict=True))
    geometry = [(size, *axis) for size, axis in zip(image.shape[3:], axes, strict=True)]
    terms, depth = weight.shape[2:], math.prod(weight.shape[2:])
    spans = zip(places, terms[1:], axes, strict=True)
    farthest = max(n * step + pad + taps * apart for n, taps, (step, pad, apart) in spans)
    index = index_dtype(tensors, out.numel, depth, farthest)
    arguments, real = [*tensors, geometry, terms, depth], triton_dtype(call.compute)
    if transposed or columns < _FEWEST_COLUMNS:
        lanes = block(depth, TILE) if depth > _FEW_TERMS else 1
        rows = block(out.numel, TILE // lanes)
        call.device.launch(
            kernels.directly,
            [ceil_div(out.numel, rows)],
            [*arguments, out.shape],
            TRANSPOSED=transposed,
            REAL=real,
            INDEX=index,
            ROWS=rows,
            LANES=lanes,
        )
    else:
        rows = batch * math.prod(places)
        tiles = product_tiles(call.compute, image.dtype, weight.dtype, rows, columns)
        call.device.launch(
            kernels.as_product,
            [product_programs(groups, rows, columns, tiles)],
            [*arguments, [batch, *places], rows, columns],
            REAL=real,
            INDEX=index,
            **tiles,
        )


def _grouped(layout: Layout, dim: int, groups: int) -> Layout:
    """With that dim split into groups, and with three spatial dims."""
    shape, strides = list(layout.shape), list(layout.strides)
    shape[2:2], strides[2:2] = [1] * (5 - len(shape)), [0] * (5 - len(shape))
    each = shape[dim] // groups
    shape[dim : dim + 1] = groups, each
    strides.insert(dim, each * strides[dim])
    return layout.seen_as(shape, strides)
