"""Looks up the rows of a quantized table as levels, so that only those rows are dequantized."""

from __future__ import annotations

from opforge.core.arrays import Array
from opforge.core.errors import OpError
from opforge.core.layout import Layout
from opforge.core.schedule import Call, Fused, Node, Schedule
from opforge.core.tensor import Tensor
from opforge.runner.passes.formulas import FLOATS, Builder

from .quantized import Dequantized, table_of


def look_up_levels(schedule: Schedule, dequantized: Dequantized) -> None:
    nodes: list[Node] = []
    for node in schedule.nodes:
        nodes += (isinstance(node, Call) and _as_levels(schedule, dequantized, node)) or [node]
    schedule.nodes = nodes


def _as_levels(schedule: Schedule, dequantized: Dequantized, call: Call) -> list[Node] | None:
    if (table := table_of(call.steps[0])) is None or table.dtype not in FLOATS:
        return None
    found, (out,) = (
        dequantized.weights(schedule, call.arguments[table].permuted([1, 0])),
        call.results,
    )
    if found is None or not out.numel or not out.is_row_major or out.dtype != table.dtype:
        return None
    levels, scaling = found
    if scaling.scales is None or scaling.scales.dtype.name not in FLOATS:
        return None
    rows, groups = out.numel // table.shape[1], len(scaling.zeros)
    lookups = [_looked_up(call, table, each.T) for each in (levels, scaling.zeros, scaling.scales)]
    shape, builder, values = [rows, groups, table.shape[1] // groups], Builder("float32"), []
    for lookup in lookups:
        if lookup is None:
            return None
        (picked,) = lookup.results
        picked = picked.as_row_major([rows, groups, picked.numel // (rows * groups)])
        values.append(builder.load(picked.expanded(shape)))
    value = builder.apply("mul", builder.apply("sub", *values[:2]), values[2])
    if scaling.rounded_to not in ("float32", out.dtype):
        value = builder.stored(value, scaling.rounded_to)
    formula = builder.finish({out.as_row_major(shape): value})
    return [*filter(None, lookups), Fused(call.steps, tuple(shape), (), "float32", formula)]


def _looked_up(call: Call, table: Tensor, other: Array) -> Call | None:
    """The same rows of another table, if the op gives those."""
    step, stand_in = call.steps[0], Tensor.dense(list(other.shape), other.dtype.name)
    stand_in.name = table.name
    try:
        again = step.with_arguments(step.arguments_from({table: stand_in}))
    except OpError:
        return None
    (out,), (old,) = again.plan.outputs, step.plan.outputs
    is_alike = (out.shape, out.dtype) == ([*old.shape[:-1], other.shape[1]], stand_in.dtype)
    if table_of(again) is not stand_in or not is_alike or not out.is_row_major:
        return None
    arguments = {tensor: layout for tensor, layout in call.arguments.items() if tensor is not table}
    return Call([again], {**arguments, stand_in: Layout.of(other)}, [Layout.declared(out)])
