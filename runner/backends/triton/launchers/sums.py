"""The window family, and the running sum."""

from __future__ import annotations

import math

from opforge.core import dtypes
from opforge.core.arrays import converted
from opforge.core.layout import Layout
from opforge.core.refusals import ABSENT
from opforge.runner.backends.dims import ceil_div, collapsed, in_memory_order
from opforge.runner.backends.taps import Taps

from ..arguments import triton_dtype
from ..call import Call
from ..kernels import sums
from .copies import as_bits
from .formulas import row_tile
from .tiling import TILE, along, block, broadcast_dims, extents, index_dtype

_FEW_TAPS = 16  # a thread takes so many by itself


def window(call: Call) -> None:
    operands, device = call.operands, call.device
    if not operands["to"].numel:
        return
    axes, kind, is_weighted = operands["axes"], operands["reducer"], operands["weighted"]

    def as_planes(key: str) -> Layout:
        layout = call.view(operands[key])
        shape = [math.prod(layout.shape[:-axes]), *[1] * (3 - axes), *layout.shape[-axes:]]
        return call.reshaped(layout, shape) if layout.numel else device.empty(shape, layout.dtype)

    result, source = call.view(operands["to"]), as_planes("from")
    target = as_planes("to")
    locates = operands["positions"] is not ABSENT
    positions = as_planes("positions") if locates else target
    taps = [Taps.identity(1, is_weighted)] * (3 - axes)
    for listed, length in zip(call.plan.windows(), source.shape[-axes:], strict=True):
        taps.append(Taps.of(listed, length, is_weighted))
    compute = "float32" if kind == "pick" else call.compute
    weights = compute if dtypes.is_float(compute) else "int64"
    tensors = [target, positions, source]
    arguments = [
        *(map(as_bits, tensors) if kind == "pick" else tensors),
        [device.upload(each.spans) for each in taps],
        [device.upload(converted(each.numbers, weights)) for each in taps],
        [each.most for each in taps],
        source.shape[1:],
        target.shape,
    ]
    most = math.prod(each.most for each in taps)
    lanes = block(most, TILE) if kind != "pick" and most > _FEW_TAPS else 1
    windows = block(target.numel, TILE // lanes)
    device.launch(
        sums.window,
        [ceil_div(target.numel, windows)],
        arguments,
        KIND=kind,
        WEIGHTED=bool(is_weighted),
        LOCATES=locates,
        REAL=triton_dtype(compute),
        INDEX=index_dtype(tensors, target.numel, source.numel, most),
        WINDOWS=windows,
        TAPS=lanes,
    )
    call.deliver(target, result)
    if locates:
        call.deliver(positions, call.view(operands["positions"]))


def cumsum(call: Call) -> None:
    out, source, dim = (call.operands[key] for key in ("out", "source", "dim"))
    if not out.numel:
        return
    tensors = [call.view(out), call.view(source, out.dtype)]
    dims = broadcast_dims(out.shape, tensors)
    line = dims.pop(dim)
    rows = collapsed(in_memory_order(dims, 0), len(tensors))
    height, width = row_tile(rows, [line], 0)
    call.device.launch(
        sums.running_sum,
        [ceil_div(out.numel // line.extent, height)],
        [*along([*rows[::-1], line], tensors), extents(rows[::-1]), line.extent],
        INDEX=index_dtype(tensors, out.numel),
        ROWS=height,
        COLUMNS=width,
    )
