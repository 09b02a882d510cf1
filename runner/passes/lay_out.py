"""Turns a program's steps into nodes, and chooses how each value is laid out."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from opforge.core.binding import tensors_of
from opforge.core.graph import Graph, Step
from opforge.core.layout import Box, Layout, as_views, followed, lasting_copies
from opforge.core.schedule import Call, Copy, Formula, Schedule
from opforge.core.tensor import Tensor

from ..backends.cpu import gemm
from .formulas import layouts_read, traced


def translate(program: Graph, least: int) -> Schedule:
    """A step with fewer than `least` elements keeps its op's own kernel, unless it is a view."""
    translator = _Translator(program, least)
    for step in program.steps:
        translator.add(step)
    for tensor in program.outputs:
        translator.deliver(tensor)
    return translator.graph


class _Translator:
    def __init__(self, program: Graph, least: int) -> None:
        self.least = least
        self.layouts = {t: Layout.new(t.shape, t.dtype) for t in program.inputs}
        self.graph = Schedule([layout.buffer for layout in self.layouts.values()])
        self.layouts |= {tensor: Layout.of(array) for tensor, array in program.constants.items()}
        self._written = {tensor for step in program.steps for tensor in step.writes()}
        self._taken = set(self.graph.inputs)

    def add(self, step: Step) -> None:
        values = [*step.reads(), *step.plan.outputs]
        # A value that is ever written in place shares no memory, and is read at its step's turn.
        is_free = self._written.isdisjoint(values) and not step.plan.left_out_rules
        has_elements = all(tensor.numel for tensor in step.reads()) and any(
            tensor.numel for tensor in step.plan.outputs
        )
        # Only the op's own kernel takes a seed, which changes from call to call.
        made = self._specialised(step) if is_free and has_elements and not step.is_random else None
        if made is None:
            call = self._call(step, [Layout.declared(tensor) for tensor in step.plan.outputs])
            self.graph.nodes.append(call)
            made = call.results
        self.layouts.update(zip(step.plan.outputs, made, strict=True))

    def deliver(self, tensor: Tensor) -> None:
        layout, fresh = self.layouts[tensor], Layout.declared(tensor)
        if layout.buffer in self._taken or not layout.is_whole or layout.strides != fresh.strides:
            self.graph.nodes.append(Copy([], layout, fresh))
            layout = fresh
        self._taken.add(layout.buffer)
        self.graph.outputs.append(layout)

    def _specialised(self, step: Step) -> list[Layout] | None:
        match step.op.schema.family:
            case "copy":
                return self._views(step) or self._copies(step) or self._regrouped(step)
            case "map" | "reduce":
                return self._formula(step)
            case "matmul":
                return gemm.add_linear(self.graph, step, self.layouts, self.least)
            case "own" if getattr(step.op.module("python"), "ROUTINE", None) == "convolution":
                return gemm.add_convolution(self.graph, step, self.layouts, self.least)
        return None

    def _call(self, step: Step, results: list[Layout]) -> Call:
        arguments = {tensor: self.layouts[tensor] for tensor in step.reads()}
        if step.op.schema.family == "own":
            # Hand-written routines take any strides, but are tuned for dense rows.
            for tensor, layout in arguments.items():
                is_across = tensor.rank > 2 and abs(layout.strides[-1]) > 1 and layout.is_whole
                if is_across and tensor.numel >= self.least and tensor not in self._written:
                    arguments[tensor] = self.graph.copied(layout, step)
        written = step.writes()
        snapshots = {
            tensor: self.graph.copied(arguments[tensor], step)
            for param, _, tensor in tensors_of(step.op.schema, step.arguments)
            if not param.mutable and isinstance(tensor, Tensor) and tensor in written
        }
        return Call([step], arguments, results, snapshots)

    def _views(self, step: Step) -> list[Layout] | None:
        if views := as_views(step, self.layouts):
            self.graph.views.append(step)
        return views

    def _copies(self, step: Step) -> list[Layout] | None:
        """Results keep the order of their sources' dims, so that a join transposes nothing."""
        copies = lasting_copies(step.plan)
        sources = [
            Layout.of(np.array(t.number)) if t.number is not None else followed(t, self.layouts)
            for t, _ in copies
        ]
        boxes = [_box_of(target) for _, target in copies]
        if not copies or None in sources or None in boxes:
            return None
        like = [source for source in sources if source]
        made = {tensor: _laid_out(tensor, like) for tensor in step.plan.outputs}
        for source, (_, target), box, following in zip(
            like, copies, boxes, [*boxes[1:], None], strict=True
        ):
            whole = made[target.root]
            if len(made) == 1 and following and not box and not source.shape:
                self.graph.fill_around(step, source, whole, following)
            else:
                self.graph.nodes.append(Copy([step], source, whole.boxed(box or {})))
        return list(made.values())

    def _regrouped(self, step: Step) -> list[Layout] | None:
        """Copies into any views of the results, which need no kernel of the op's own either."""
        made = {tensor: Layout.declared(tensor) for tensor in step.plan.outputs}
        nodes = []
        for source, target in step.plan.copies:
            read, written = followed(source, self.layouts), followed(target, made)
            if read is None or written is None:
                return None
            nodes.append(Copy([step], read, written))
        self.graph.nodes += nodes
        return list(made.values()) if nodes else None

    def _formula(self, step: Step) -> list[Layout] | None:
        operands = step.plan.operands
        tensors = [value for value in operands.values() if isinstance(value, Tensor)]
        reduces = step.op.schema.family == "reduce"
        shape = tensors[0].shape if reduces else tensors[-1].shape
        over = tuple(sorted(d for d in operands.get(":over", ()) if shape and shape[d] > 1))
        if reduces and not over:
            return None
        stored = traced(step, self.layouts, shape)
        if stored is None:
            return None
        is_large = not reduces and math.prod(shape) >= self.least
        like = layouts_read(term for _, term, _ in stored) if is_large else []
        made = {tensor: Layout.declared(tensor) for tensor in step.plan.outputs}
        plain: Call | None = self._call(step, list(made.values()))
        rows = [1 if d in over else n for d, n in enumerate(shape)]
        results = {}
        for tensor, term, is_per_row in stored:
            if tensor in made and (free := _laid_out(tensor, like)).strides != made[tensor].strides:
                made[tensor], plain = free, None
            layout = followed(tensor, made)
            if layout and is_per_row:
                layout = layout.reshaped(rows)
            if layout is None:
                return None
            results[layout.expanded(shape)] = term
        self.graph.nodes.append(Formula([step], tuple(shape), over, results, plain))
        return list(made.values())


def _laid_out(tensor: Tensor, like: Iterable[Layout]) -> Layout:
    """New memory, with its dims in the order of the first of these that has a clear one."""
    for layout in like:
        if len(layout.shape) != tensor.rank or layout.is_broadcast or layout.is_constant:
            continue
        if all(n == 1 or m > 1 for n, m in zip(tensor.shape, layout.shape, strict=True)):
            return Layout.new(tensor.shape, tensor.dtype, layout.dim_order)
    return Layout.declared(tensor)


def _box_of(target: Tensor) -> Box | None:
    """None unless it is a result, or a box within one."""
    box: Box = {}
    while view := target.view:
        if view.kind != "slice" or view.args[3] != 1 or view.args[0] in box:
            return None
        box[view.args[0]], target = range(view.args[1], view.args[1] + view.args[2]), view.base
    return box
