"""Turns a graph into a schedule: which steps are views or formulas, and how values are laid out."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from opforge.core.binding import tensors_of
from opforge.core.graph import Graph, Step
from opforge.core.layout import Box, Layout, as_views, followed, lasting_copies
from opforge.core.schedule import Call, Copy, Fused, Schedule
from opforge.core.sizes import is_at_least, is_symbolic
from opforge.core.tensor import Tensor

from .formulas import LEVELS, Unfit, results_of

# Adds a backend's own nodes for a step, and gives the layouts of its results; or declines.
Special = Callable[[Schedule, Step], list[Layout] | None]


def lay_out(program: Graph, least: int, special: Special) -> Schedule:
    """For a backend whose kernels take any strides, and read constants where they lie. A step with
    fewer than `least` elements keeps its op's layout, unless it is a view."""
    planner = _FreeLayouts(program, least, special)
    for step in program.steps:
        planner.add(step)
    for tensor in program.outputs:
        planner.deliver(tensor)
    return planner.schedule


def lay_out_as_declared(program: Graph) -> Schedule:
    """Each value is a view, or has memory of its own in the format that its op gives it. There are
    no copies: the backend makes a view dense where a call or the caller needs that."""
    planner = _DeclaredLayouts(program)
    for step in program.steps:
        planner.add(step)
    planner.schedule.outputs = [planner.layouts[tensor] for tensor in program.outputs]
    return planner.schedule


class _DeclaredLayouts:
    stores_levels = False  # whether a formula of floats may
    least = 0

    def __init__(self, program: Graph) -> None:
        self.layouts = {t: Layout.declared(t) for t in (*program.inputs, *program.constants)}
        inputs = [self.layouts[tensor].buffer for tensor in program.inputs]
        self.schedule = Schedule(inputs, layouts=self.layouts)
        self._written = program.written()

    def add(self, step: Step) -> None:
        values = [*step.reads(), *step.plan.outputs]
        # A value that is ever written in place shares no memory, and is read at its step's turn.
        is_free = self._written.isdisjoint(values) and not step.plan.left_out_rules
        has_elements = all(tensor.numel for tensor in step.reads()) and any(
            tensor.numel for tensor in step.plan.outputs
        )
        made = None
        # Only the op's own kernel takes a seed, which changes from call to call.
        if is_free and has_elements and not step.is_random:
            with contextlib.suppress(Unfit):
                made = self._specialised(step)
        if made is None:
            call = self._call(step, [Layout.declared(tensor) for tensor in step.plan.outputs])
            self.schedule.nodes.append(call)
            made = call.results
        self.layouts.update(zip(step.plan.outputs, made, strict=True))

    def _is_large(self, value: Layout | Tensor) -> bool:
        return is_at_least(value.numel, self.least)

    def _specialised(self, step: Step) -> list[Layout] | None:
        family = step.op.schema.family
        if family in ("map", "reduce"):
            return self._formula(step)
        return self._views(step) if family == "copy" else None

    def _call(self, step: Step, results: list[Layout]) -> Call:
        return Call([step], {tensor: self.layouts[tensor] for tensor in step.reads()}, results)

    def _views(self, step: Step) -> list[Layout] | None:
        if views := as_views(step, self.layouts):
            self.schedule.views.append(step)
        return views

    def _formula(self, step: Step) -> list[Layout] | None:
        operands = step.plan.operands
        tensors = [value for value in operands.values() if isinstance(value, Tensor)]
        reduces = step.op.schema.family == "reduce"
        shape = tensors[0].shape if reduces else tensors[-1].shape
        over = tuple(sorted(d for d in operands.get(":over", ()) if shape and shape[d] > 1))
        if reduces and not over:
            return None
        builder, stored = results_of(step, self.layouts, shape, None, self.stores_levels)
        made = {tensor: Layout.declared(tensor) for tensor in step.plan.outputs}
        plain: Call | None = self._call(step, list(made.values()))
        rows = [1 if d in over else n for d, n in enumerate(shape)]
        results = {}
        for tensor, value, is_per_row in stored:
            free = self._freely(tensor, builder.layouts) if tensor in made and not reduces else None
            if free and free.strides != made[tensor].strides:
                made[tensor], plain = free, None
            layout = followed(tensor, made)
            if layout and is_per_row:
                layout = layout.reshaped(rows)
            if layout is None:
                return None
            results[layout.expanded(shape)] = value
        formula = builder.finish(results)
        # An op's own kernel is slow to store levels, and cannot change their sign.
        if self.stores_levels and any(x.dtype in LEVELS and self._is_large(x) for x in results):
            plain = None if builder.asked_compute == "float32" else plain
        self.schedule.nodes.append(
            Fused([step], tuple(shape), over, builder.asked_compute, formula, plain)
        )
        return list(made.values())

    def _freely(self, tensor: Tensor, like: Iterable[Layout]) -> Layout | None:
        """A better layout for a map's result, given those of its operands."""
        return None


class _FreeLayouts(_DeclaredLayouts):
    stores_levels = True

    def __init__(self, program: Graph, least: int, special: Special) -> None:
        super().__init__(program)
        self.least, self._special = least, special
        self.layouts |= {tensor: Layout.of(array) for tensor, array in program.constants.items()}
        self._taken = set(self.schedule.inputs)

    def deliver(self, tensor: Tensor) -> None:
        layout, fresh = self.layouts[tensor], Layout.declared(tensor)
        if layout.buffer in self._taken or not layout.is_whole or layout.strides != fresh.strides:
            self.schedule.nodes.append(Copy([], layout, fresh))
            layout = fresh
        self._taken.add(layout.buffer)
        self.schedule.outputs.append(layout)

    def _specialised(self, step: Step) -> list[Layout] | None:
        if step.op.schema.family == "copy":
            return self._views(step) or self._copies(step) or self._regrouped(step)
        return self._special(self.schedule, step) or super()._specialised(step)

    def _freely(self, tensor: Tensor, like: Iterable[Layout]) -> Layout | None:
        return _laid_out(tensor, like) if self._is_large(tensor) else None

    def _call(self, step: Step, results: list[Layout]) -> Call:
        arguments = {tensor: self.layouts[tensor] for tensor in step.reads()}
        if step.op.schema.family == "own":
            # Hand-written routines take any strides, but are tuned for dense rows.
            for tensor, layout in arguments.items():
                is_across = tensor.rank > 2 and abs(layout.strides[-1]) > 1 and layout.is_whole
                if is_across and self._is_large(tensor) and tensor not in self._written:
                    arguments[tensor] = self.schedule.copied(layout, step)
        for tensor in _merged_in_vain(step, arguments):
            dense = Layout.declared(tensor)
            self.schedule.nodes.append(Copy([step], arguments[tensor], dense))
            arguments[tensor] = dense
        written = step.writes()
        snapshots = {
            tensor: self.schedule.copied(arguments[tensor], step)
            for param, _, tensor in tensors_of(step.op.schema, step.arguments)
            if not param.mutable and isinstance(tensor, Tensor) and tensor in written
        }
        return Call([step], arguments, results, snapshots)

    def _copies(self, step: Step) -> list[Layout] | None:
        """Results keep the order of their sources' dims, so that a join transposes nothing."""
        copies = lasting_copies(step.plan)
        if is_symbolic(*(source.number for source, _ in copies)):
            return None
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
                self.schedule.fill_around(step, source, whole, following)
            else:
                self.schedule.nodes.append(Copy([step], source, whole.boxed(box or {})))
        return list(made.values())

    def _regrouped(self, step: Step) -> list[Layout] | None:
        """Copies into any views of the results, which need no kernel of the op's own either."""
        made = {tensor: Layout.declared(tensor) for tensor in step.plan.outputs}
        nodes = Copy.planned_by(step, {x: self.layouts[x] for x in step.reads()} | made)
        self.schedule.nodes += nodes
        return list(made.values()) if nodes else None


def _merged_in_vain(step: Step, arguments: Mapping[Tensor, Layout]) -> list[Tensor]:
    """The arguments of which the op's rules merge dims that these layouts keep apart."""
    found = []
    for tensor in [*step.plan.operands.values(), *itertools.chain(*step.plan.copies)]:
        while isinstance(tensor, Tensor) and (view := tensor.view):
            base = followed(view.base, arguments) if view.kind == "reshape" else None
            if base and base.reshaped(tensor.shape) is None:
                found.append(tensor.root)
            tensor = view.base
    return list(dict.fromkeys(found))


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
    box: dict[int, range] = {}
    while view := target.view:
        is_plain = view.kind == "slice" and not is_symbolic(*view.args)  # as a range must be
        if not is_plain or view.args[3] != 1 or view.args[0] in box:
            return None
        box[view.args[0]], target = range(view.args[1], view.args[1] + view.args[2]), view.base
    return box
