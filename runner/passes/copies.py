"""Lets casts, pads and joins take part in fusion, for a backend whose kernels take any strides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from opforge.core.arrays import number_as
from opforge.core.layout import Buffer, Layout, reindexed
from opforge.core.schedule import Copy, Fused, Node, Product, Schedule
from opforge.core.sizes import is_at_least

from .formulas import FLOATS, LEVELS, NARROW, Builder
from .simplify import value_at


def drop_unread(schedule: Schedule, may_go: Callable[[Node], bool]) -> None:
    """Formulas, copies and products may always go."""
    needed, kept = {layout.buffer for layout in schedule.outputs}, []
    for node in reversed(schedule.nodes):
        is_read = any(layout.buffer in needed for layout in node.writes())
        if is_read or not (isinstance(node, Fused | Copy | Product) or may_go(node)):
            needed.update(layout.buffer for layout in node.reads())
            kept.append(node)
    schedule.nodes = kept[::-1]


def quantize_pieces(schedule: Schedule) -> None:
    """Where a pad or a join is only quantized, each piece is, and so no float is copied."""
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    writers: dict[Buffer, list[Node]] = defaultdict(list)
    for node in schedule.nodes:
        for layout in node.reads():
            readers[layout.buffer].append(node)
        for layout in node.writes():
            writers[layout.buffer].append(node)
    delivered = {layout.buffer for layout in schedule.outputs}
    replaced: dict[Node, Node | None] = {}
    for node in schedule.nodes:
        if not isinstance(node, Fused) or node.over or node.compute != "float32":
            continue
        if len(node.reads()) != 1 or [x.dtype in LEVELS for x in node.writes()] != [True]:
            continue
        (whole,) = node.reads()
        copies = writers[whole.buffer]
        is_own = (
            whole.is_whole and readers[whole.buffer] == [node] and whole.buffer not in delivered
        )
        pieces = [_applied(node, copy) for copy in copies] if is_own and len(copies) > 1 else []
        if pieces and all(pieces):
            replaced |= {node: None, **dict(zip(copies, pieces, strict=True))}
    schedule.nodes = [new for node in schedule.nodes if (new := replaced.get(node, node))]


def _applied(node: Fused, copy: Node) -> Node | None:
    """The formula, on the way from the copy's source to its place in the formula's result."""
    (whole,), (out,) = node.reads(), node.writes()
    if not isinstance(copy, Copy) or (target := reindexed(out, whole, copy.target)) is None:
        return None
    source, steps = copy.source, copy.steps + node.steps
    if source.is_number:
        filler = number_as(source.array().flat[0].item(), whole.dtype, "float32").item()
        level = value_at(node.formula, filler)
        return (
            None if level is None else Copy(steps, Layout.of(number_as(level, out.dtype)), target)
        )
    if source.dtype != whole.dtype:
        return None
    builder = Builder(node.compute)
    loaded = builder.load(source.expanded(target.shape))
    (value,) = builder.inline_bound(node.formula, lambda _: loaded, node.formula.outputs)
    formula = builder.finish({target: value})
    return replace(node, steps=steps, shape=target.shape, formula=formula, plain=None)


def copies_as_formulas(schedule: Schedule, least: int) -> None:
    """Fusion turns back those that join nothing."""
    schedule.nodes = [
        _as_formula(node) if isinstance(node, Copy) and _is_like_a_map(node, least) else node
        for node in schedule.nodes
    ]


def _is_like_a_map(copy: Copy, least: int) -> bool:
    source, target = copy.source, copy.target
    if source.is_constant or not is_at_least(target.numel, max(least, 2)):
        return False
    inner = target.dim_order[-1]
    is_along = source.expanded(target.shape).strides[inner] == target.strides[inner] == 1
    if target.dtype in LEVELS:
        return is_along and source.dtype in (*FLOATS, target.dtype)
    return is_along and target.dtype in FLOATS and source.dtype in ("float32", "int32", *NARROW)


def _as_formula(copy: Copy) -> Fused:
    builder, target = Builder("float32"), copy.target
    formula = builder.finish({target: builder.load(copy.source.expanded(target.shape))})
    return Fused(copy.steps, target.shape, (), "float32", formula, copy)
