"""The copy, gather and scatter families."""

from __future__ import annotations

from dataclasses import replace

from opforge.core import dtypes
from opforge.core.layout import Layout
from opforge.core.plan import COMBINES
from opforge.core.tensor import Tensor

from ..call import Call
from ..kernels import moves
from . import copies
from .tiling import for_each_element


def copy(call: Call) -> None:
    for source, target in call.plan.copies:
        copies.copy(call.device, call.view(source, target.dtype), call.view(target))


def bitcast(call: Call) -> None:
    out, source = call.operands.values()
    if out.numel:
        dense = Layout(
            replace(call.view(out).buffer, dtype=source.dtype, numel=source.numel), (), ()
        )
        copies.copy(call.device, call.view(source), dense.as_row_major(source.shape))


def gather(call: Call) -> None:
    operands = call.operands
    if operands["to"].numel:
        target = call.view(operands["to"])
        source = in_dtype(call, operands["from"], target.dtype)
        take(call, target, source, operands["dim"], call.view(operands["index"]))


def take(call: Call, target: Layout, source: Layout, dim: int, picks: Layout) -> None:
    tensors = [copies.as_bits(target), copies.as_bits(source.sliced(dim, 0, 1)), picks]
    picked = [source.shape[dim], source.strides[dim]]
    for_each_element(call.device, moves.gather, target.shape, tensors, picked)


def scatter(call: Call) -> None:
    operands = call.operands
    if not operands["to"].numel:
        return
    target = call.view(operands["to"])
    copies.copy(call.device, call.view(operands["onto"], target.dtype), target)
    if operands["index"].numel:
        source = in_dtype(call, operands["from"], target.dtype)
        picks, combine = call.view(operands["index"]), COMBINES[operands["combine"]]
        put(call, target, source, operands["dim"], picks, combine)


def put(call: Call, target: Layout, source: Layout, dim: int, picks: Layout, combine: str) -> None:
    def launch(action: str, target: Layout, source: Layout, claims: Layout) -> None:
        turns = picks.seen_as(picks.shape, [int(d == dim) for d in range(len(picks.shape))])
        tensors = [target.sliced(dim, 0, 1), source, picks, claims.sliced(dim, 0, 1), turns]
        picked = [target.shape[dim], target.strides[dim], claims.strides[dim]]
        for_each_element(call.device, moves.scatter, picks.shape, tensors, picked, ACTION=action)

    if combine != "set":
        # Atomic updates come in any order, which hardly shows once a float64 is rounded.
        sums = call.converted(target, "float64" if dtypes.is_float(target.dtype) else "int64")
        launch({"add": "sum", "mul": "prod"}.get(combine, combine), sums, source, picks)
        copies.copy(call.device, sums, target)
    else:
        # Lines that have the same picks share their claims.
        lines = enumerate(zip(target.shape, picks.strides, strict=True))
        shape = [size if step or d == dim else 1 for d, (size, step) in lines]
        claims = call.zeros(shape, "int32" if picks.shape[dim] < 2**31 else "int64")
        for action in ("claim", "write"):
            launch(action, copies.as_bits(target), copies.as_bits(source), claims)


def in_dtype(call: Call, tensor: Tensor, dtype: str) -> Layout:
    layout = call.view(tensor, dtype)
    if layout.dtype == dtype:
        return layout
    return call.converted(layout.distinct, dtype).expanded(layout.shape)
