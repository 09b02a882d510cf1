"""Finds attention for a GPU, by the same pass as `cpu`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opforge.core.arrays import number_as
from opforge.core.graph import Graph
from opforge.core.layout import Buffer, Layout, followed, lasting_copies
from opforge.core.schedule import Attention, Call, Copy, Fused, Node, Schedule

from ..passes.attention import find_attention, may_attend


def fuse_attention(
    schedule: Schedule, program: Graph, least: int, suits: Callable[[Attention], bool]
) -> None:
    """The pass reads through copies and looks at constants. A schedule of declared layouts shows
    neither, so the pass gets nodes that do, and those that it leaves are changed back."""
    if not may_attend(program):
        return
    known = {}
    for tensor, array in program.constants.items():
        declared, given = schedule.layouts[tensor], Layout.of(array)
        if given.strides == declared.strides:
            known[declared.buffer] = replace(given.buffer, value=tensor)
    originals = {_as_traced(node, known): node for node in schedule.nodes}
    traced = replace(schedule, nodes=list(originals))
    find_attention(traced, least, suits)
    schedule.nodes = [originals.get(node, node) for node in traced.nodes]


def _as_traced(node: Node, known: dict[Buffer, Buffer]) -> Node:
    def seen(layout: Layout) -> Layout:
        return replace(layout, buffer=known.get(layout.buffer, layout.buffer))

    if isinstance(node, Fused):
        operands = tuple(replace(x, tensor=seen(x.tensor)) for x in node.formula.operands)
        return replace(node, formula=replace(node.formula, operands=operands))
    assert isinstance(node, Call)
    step, copies = node.steps[0], lasting_copies(node.steps[0].plan)
    arguments = {tensor: seen(layout) for tensor, layout in node.arguments.items()}
    if len(copies) == len(node.results) == 1 and not (step.writes() or step.plan.left_out_rules):
        ((read, written),), (result,) = copies, node.results
        source = followed(read, arguments)
        if read.number is not None:
            source = Layout.of(number_as(read.number, result.dtype))
        if source and (target := followed(written, {step.plan.outputs[0]: result})):
            return Copy([step], source, target)
    return replace(node, arguments=arguments)


def operands_of(node: Attention) -> dict[str, Any]:
    """For a plan, beside those of the formula."""
    fields = "out", "queries", "keys", "values", "factors", "rounded_to", "is_guarded"
    return {f":{field}": getattr(node, field) for field in fields}
