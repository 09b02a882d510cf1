"""The last step of planning for the kernels that read or write levels or 16-bit floats."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core.expr import Formula
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Copy, Fused, Node, Product, Schedule
from opforge.runner.passes.formulas import LEVELS, NARROW
from opforge.runner.passes.simplify import Sums, is_narrow, simplified

from .launches import own_kernel


def narrow(schedule: Schedule, native_levels: Callable[[], str]) -> None:
    """Their formulas are simplified, and convert by themselves. Levels are stored with the sign
    that the CPU's dot instruction takes, where only formulas and products touch them."""
    stored = {
        buffer: Buffer(native_levels(), buffer.numel)
        for buffer in _movable(schedule)
        if buffer.dtype != native_levels()
    }
    schedule.nodes = [_narrowed(node, stored) for node in schedule.nodes]


def _movable(schedule: Schedule) -> set[Buffer]:
    """The levels that products read, with all that are copied to or from them."""
    wanted, fixed = set(), {*schedule.inputs, *(layout.buffer for layout in schedule.outputs)}
    linked: dict[Buffer, set[Buffer]] = defaultdict(set)
    for node in schedule.nodes:
        touched = {layout.buffer for layout in [*node.reads(), *node.writes()]}
        if isinstance(node, Product) and node.zeros and node.zeros.is_constant:
            wanted.add(node.starts.buffer)
        elif isinstance(node, Product):
            fixed.add(node.starts.buffer)
        elif isinstance(node, Copy) and node.source.dtype == node.target.dtype and not _fills(node):
            linked[node.source.buffer].add(node.target.buffer)
            linked[node.target.buffer].add(node.source.buffer)
        elif not (_fills(node) or (isinstance(node, Fused) and node.compute == "float32")):
            fixed |= touched
    found: set[Buffer] = set()
    for first in wanted:
        group = [first]
        for buffer in group:
            group += linked[buffer].difference(group)
        if fixed.isdisjoint(group) and all(buffer.constant is None for buffer in group):
            found.update(group)
    return found


def _fills(node: Node) -> bool:
    return isinstance(node, Copy) and node.source.is_number


def _narrowed(node: Node, stored: dict[Buffer, Buffer]) -> Node:
    def moved(layout: Layout) -> Layout:
        return replace(layout, buffer=stored.get(layout.buffer, layout.buffer))

    if isinstance(node, Copy) and node.target.buffer in stored:
        source = _shifted(node.source, node.target) if _fills(node) else moved(node.source)
        return replace(node, source=source, target=moved(node.target))
    if isinstance(node, Product) and node.zeros and node.starts.buffer in stored:
        node = replace(node, starts=moved(node.starts), zeros=_shifted(node.zeros, node.starts))
    kernel = own_kernel(node) if isinstance(node, Fused | Product) else None
    if kernel is None or kernel.compute != "float32" or not is_narrow(kernel.formula):
        return node
    if isinstance(node, Fused):
        return replace(node, formula=_converting(simplified(node.formula, moved)))
    assert isinstance(node, Product)
    buffer, of_levels = kernel.formula.operands[0].tensor.buffer, node.starts.dtype in LEVELS
    if node.routine == "maximum":
        sums = Sums(buffer, False, False, node.starts.dtype if of_levels else None)
    else:
        sums = Sums(
            buffer,
            are_levels=of_levels and not (node.scaling and node.scaling.scales is not None),
            is_bfloat16=node.weights.dtype.name == node.out.dtype == "bfloat16",
        )
    epilogue = _converting(simplified(kernel.formula, moved, sums))
    return replace(node, out=moved(node.out), epilogue=epilogue)


def _shifted(constant: Layout, levels: Layout) -> Layout:
    """Numbers among these levels, as they are once those have the other sign."""
    values = constant.distinct.array().astype(levels.dtype).astype(np.int32)
    shift = 128 if levels.dtype == "int8" else -128
    return Layout.of(np.asarray(values + shift)).expanded(constant.shape)


def _converting(formula: Formula) -> Formula:
    if formula.reduces:
        return formula
    loads, stores = (*NARROW, "int32"), NARROW
    return replace(
        formula,
        operands=tuple(
            replace(x, narrow=x.tensor.dtype) if x.tensor.dtype in loads else x
            for x in formula.operands
        ),
        outputs=tuple(
            replace(x, narrow=x.tensor.dtype) if x.tensor.dtype in stores else x
            for x in formula.outputs
        ),
    )
