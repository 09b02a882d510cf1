"""The least that a call must compute and move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.binding import Arguments
from opforge.core.checks import Plan
from opforge.core.nest import Nest
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor

from ..nest_work import NestWork
from ..tensors import tensors_in
from .workloads import Item

_PICKING = ("aten::index.Tensor", "aten::masked_scatter", "aten::masked_select")
_UNREAD = {"aten::max_pool2d_with_indices_backward": "self"}  # it gives only a shape


@dataclass(frozen=True)
class Work:
    """All 0 where that depends on the values."""

    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0  # of a product or a convolution of floats, two for each multiply-add
    flop_bytes: int = 4  # the size of the floats that they are done in

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


def work_of(item: Item) -> Work:
    schema, plan = item.op.schema, item.op.plan(item.arguments)
    if not schema.writes_values or (schema.family == "own" and schema.returned_argument):
        return Work()
    written = sum(map(_distinct_bytes, plan.outputs))
    if schema.family == "copy":
        written = written or sum(_distinct_bytes(target) for _, target in plan.copies)
        return Work(min(sum(_distinct_bytes(s) for s, _ in plan.copies), written), written)
    if item.op.body.nest and plan.operands:
        return _work_of_nest(item, item.op.body.nest, plan)
    if schema.family == "map":
        operands = [value for value in plan.operands.values() if isinstance(value, Tensor)]
        return Work(sum(_distinct_bytes(t) for t in operands if t.root.name), written)
    read = [value for name, value in item.arguments.items() if name != _UNREAD.get(schema.name)]
    sizes = [tensor.nbytes for tensor in tensors_in(read)]
    if schema.family == "gather" or schema.name in _PICKING:
        sizes = [min(size, written) for size in sizes]
    dtype = plan.outputs[0].dtype if plan.outputs else ""
    flops = flops_of(item.op, item.arguments, plan)
    return Work(sum(sizes), written, flops, 8 if dtype == "float64" else 4)


def _work_of_nest(item: Item, nest: Nest, plan: Plan) -> Work:
    """A table counts only as far as it is read, and a cache as far as it is written."""
    work = NestWork(nest, plan)

    def bytes_of(counts: Mapping[str, float]) -> int:
        tensors = [(plan.operands[a.name], counts[a.name]) for a in nest.arrays if a.root]
        sizes = (min(_distinct_bytes(t), n * dtypes.ITEM_SIZE[t.dtype]) for t, n in tensors)
        return int(sum(sizes))

    given = {a.name: work.reads[a.name] * bool(item.op.schema.param(a.root)) for a in nest.arrays}
    flops, size = flops_of(item.op, item.arguments, plan), 8 if plan.compute == "float64" else 4
    return Work(bytes_of(given), bytes_of(work.writes), flops, size)


def _distinct_bytes(tensor: Tensor) -> int:
    if tensor.is_positions:
        return 0
    count = math.prod(n for n, step in zip(tensor.shape, tensor.strides, strict=True) if step)
    return min(count, tensor.numel, tensor.root.numel) * dtypes.ITEM_SIZE[tensor.dtype]


def flops_of(op: OpDef, arguments: Arguments, plan: Plan) -> int:
    """The tensors may be arrays, or a program's values."""
    if not plan.outputs or plan.outputs[0].dtype not in dtypes.FLOATS:
        return 0
    if plan.steps:
        return sum(flops_of(each.op, each.arguments, each.plan) for each in plan.steps.called)
    schema, results = op.schema, plan.outputs[0].numel
    if op.body.nest and plan.operands:
        return 2 * int(NestWork(op.body.nest, plan).products)
    if schema.family == "matmul":
        return 2 * results * int(plan.operands[":left"].shape[-1])
    if schema.name not in ("aten::convolution", "aten::convolution_backward"):
        return 0
    taps = math.prod(map(int, arguments["weight"].shape[1:]))
    if "grad_output" in arguments:
        results = math.prod(arguments["grad_output"].shape)
    points: int = math.prod(arguments["input"].shape) if arguments["transposed"] else results
    return 2 * points * taps * sum(map(int, arguments.get("output_mask", [1])[:2]))
