"""Updates an input, such as a KV cache, where it lies.

An exported model copies the cache, changes a part, and at its end copies the whole back. Here only
the part is written. Its old elements are saved first, so that a later refusal can be undone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from opforge.core.binding import bind
from opforge.core.errors import Unsupported
from opforge.core.expr import Formula, Operand, Output
from opforge.core.graph import Step
from opforge.core.layout import Buffer, Layout
from opforge.core.schedule import Affine, Attention, Call, Copy, Node, Schedule


def update_in_place(schedule: Schedule) -> None:
    inputs = set(schedule.inputs)
    schedule.nodes = [part for node in schedule.nodes for part in _as_copies(node, inputs)]
    turns = {node: turn for turn, node in enumerate(schedule.nodes)}
    readers: dict[Buffer, list[Node]] = defaultdict(list)
    writers: dict[Buffer, list[Node]] = defaultdict(list)
    for node in schedule.nodes:
        for layout in node.reads():
            readers[layout.buffer].append(node)
        for layout in [*node.writes(), *_changed(node)]:
            writers[layout.buffer].append(node)
    delivered = {layout.buffer for layout in schedule.outputs}
    homes: dict[Buffer, Buffer] = {}
    replaced: dict[Node, list[Node]] = {}
    for last in schedule.nodes:
        if not _is_call_of(last, "aten::copy_"):
            continue
        assert isinstance(last, Call)
        home, value = (last.arguments.get(last.steps[0].arguments[x]) for x in ("self", "src"))
        if not (home and value) or writers[home.buffer] != [last] or home == value:
            continue
        versions = []
        changes: dict[Node, list[Node]] = {last: []}
        # Each version must start as a copy of the one before, which nothing reads from then on.
        while value != home and replace(value, buffer=home.buffer) == home and value.is_whole:
            if value.dtype != home.dtype or value.buffer in (*delivered, *homes):
                break
            first, *others = writers[value.buffer] or [last]
            if (base := _base_of(first, value)) is None:
                break
            later = (x for x in readers[base.buffer] if x is not last or base != home)
            if [x for x in later if turns[x] >= turns[first]] != [first]:
                break
            if any(isinstance(x, Call) or len(x.writes()) > 1 for x in others):
                break
            changes |= {first: [first] if isinstance(first, Call) else []}
            changes |= {other: [other] for other in others}
            versions.append(value.buffer)
            value = base
        savers = {node: _saver(node) for node, kept in changes.items() if kept}
        if value != home or not all(savers.values()):
            continue
        homes |= dict.fromkeys(versions, home.buffer)
        replaced |= changes
        for node, pair in savers.items():
            assert pair is not None
            replaced[node] = [pair[0], node]
            schedule.undoing[node] = pair[1]
    schedule.nodes = [new for node in schedule.nodes for new in replaced.get(node, [node])]
    for node in [*schedule.nodes, *schedule.undoing.values()] if homes else ():
        if isinstance(node, Attention):
            node.reads_cache = node.keys.buffer in homes and node.values.buffer in homes
        for name in (each.name for each in fields(node) if each.name != "steps"):
            setattr(node, name, _moved(getattr(node, name), homes))


def _as_copies(node: Node, inputs: set[Buffer]) -> Sequence[Node]:
    """The copies of a call such as `slice_scatter` on an input. Any other node stays whole."""
    if not isinstance(node, Call) or len(node.results) != 1:
        return [node]
    plan = node.steps[0].plan
    if plan.left_out_rules or plan.operands or _changed(node) or len(plan.copies) < 2:
        return [node]
    copies = Copy.planned_by(node.steps[0], {**node.arguments, plan.outputs[0]: node.results[0]})
    is_update = copies and copies[0].source.buffer in inputs and copies[0].target == node.results[0]
    return copies if is_update else [node]


def _is_call_of(node: Node, name: str) -> bool:
    return isinstance(node, Call) and node.steps[0].op.schema.name == name


def _changed(node: Node) -> list[Layout]:
    return [node.arguments[x] for x in node.steps[0].writes()] if isinstance(node, Call) else []


def _base_of(node: Node, value: Layout) -> Layout | None:
    """What the node copies to `value`, if it would skip that for one and the same memory."""
    if isinstance(node, Copy):
        return node.source if node.target == value else None
    if not _is_call_of(node, "aten::index_put") or node.writes() != [value]:
        return None
    assert isinstance(node, Call)
    base = node.steps[0].arguments["self"]
    return node.arguments.get(base) if node.steps[0].reads().count(base) == 1 else None


def _saver(node: Node) -> tuple[Node, Node] | None:
    """A node that saves what this one writes over, and one that puts it back."""
    if not isinstance(node, Call):
        (part,) = node.writes()
        saved = Layout.new(part.shape, part.dtype)
        return Copy(node.steps, part, saved), Copy(node.steps, saved, part)
    step = node.steps[0]
    target, indices = step.arguments["self"], step.arguments["indices"]

    def call(name: str, *args: Any) -> Step:
        op = step.op.catalog.op(name)
        return Step.of(op, bind(op.schema, args, {}))

    try:
        reading = call("aten::index.Tensor", target, indices)
    except Unsupported:  # a mask picks an unknown number of elements
        return None
    (old,) = reading.plan.outputs
    layouts = {**{x: node.arguments[x] for x in reading.reads()}, old: Layout.declared(old)}
    save = Call([reading, step], {x: layouts[x] for x in reading.reads()}, [layouts[old]])
    return save, Call([call("aten::index_put_", target, indices, old)], layouts, [])


def _moved(part: Any, homes: dict[Buffer, Buffer]) -> Any:
    match part:
        case Layout():
            return replace(part, buffer=homes[part.buffer]) if part.buffer in homes else part
        case Operand() | Output():
            return replace(part, tensor=_moved(part.tensor, homes))
        case Formula():
            operands, outputs = _moved(part.operands, homes), _moved(part.outputs, homes)
            return replace(part, operands=operands, outputs=outputs)
        case Affine():
            return replace(part, residual=_moved(part.residual, homes))
        case list() | tuple():
            return type(part)(_moved(each, homes) for each in part)
        case dict():
            return {key: _moved(each, homes) for key, each in part.items()}
    return part
