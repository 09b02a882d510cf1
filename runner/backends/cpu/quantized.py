"""Finds the levels behind a program's float values, so that products can read those instead."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import Array, flatten
from opforge.core.errors import OpError
from opforge.core.graph import Graph, Step
from opforge.core.layout import Buffer, Layout, followed, reindexed
from opforge.core.schedule import Call, Node, Scaling, Schedule
from opforge.core.tensor import Tensor
from opforge.runner.passes.constants import Evaluator
from opforge.runner.passes.copies import drop_unread
from opforge.runner.passes.levels import Dequantization, dequantization

_GROUP_UNIT = 8  # two words, which share their bytes as nibbles
_MAX_GROUP = 4096
_MAX_SCALE = 2.0**40  # so that the product of two is finite, as a sum of 0 needs


@dataclass(frozen=True)
class Levels:
    """`(levels - zero) * scale`. All three have one shape."""

    levels: Layout
    zero: Layout
    scale: Layout
    rounded_to: str


def is_weighted(step: Step) -> bool:
    family = step.op.schema.family
    return family == "matmul" or (family == "own" and step.op.body.routine == "convolution")


def table_of(step: Step) -> Tensor | None:
    """The matrix, if the step looks up whole rows of one."""
    given = step.plan.operands
    if step.op.schema.family != "gather" or len(step.plan.outputs) != 1 or "from" not in given:
        return None
    table, index = given["from"], given["index"]
    is_matrix = table.rank == 2 and table.view is None and given["dim"] == 0
    is_whole = is_matrix and given["to"].shape[-1:] == table.shape[1:] and index.shape[-1:] == [1]
    return table if is_whole and step.reads().count(table) == 1 else None


def weights_to_keep(program: Graph) -> set[int]:
    """The ids of the steps that dequantize constants for products and lookups alone."""
    readers = program.readers()

    def feeds_products(step: Step) -> bool:
        return all(
            tensor not in program.outputs
            and all(
                is_weighted(reader)
                or table_of(reader) is tensor
                or (_is_rearranging(reader) and feeds_products(reader))
                for reader in readers[tensor]
            )
            for tensor in step.plan.outputs
        )

    return {id(step) for step in program.steps if dequantization(step) and feeds_products(step)}


def _is_rearranging(step: Step) -> bool:
    made, reads = step.plan.outputs, step.reads()
    is_alike = len(made) == len(reads) == 1 and made[0].dtype == reads[0].dtype
    return step.op.schema.family == "copy" and is_alike and made[0].numel == reads[0].numel


class Dequantized:
    """The values of one schedule that dequantizing steps make, as it is laid out."""

    def __init__(self, program: Graph) -> None:
        self._program = program
        written = program.written()
        self._waiting = {
            found.out.root: (step, found)
            for step in program.steps
            if (found := dequantization(step))
            and written.isdisjoint([*step.reads(), *step.plan.outputs])
        }
        self._steps = list(self._waiting.values())
        self._found: dict[Buffer, tuple[Layout, Levels]] = {}

    def behind(self, schedule: Schedule, layout: Layout) -> Levels | None:
        """Walked as `layout` walks the floats."""
        for tensor in [tensor for tensor in self._waiting if tensor in schedule.layouts]:
            self._note(schedule, *self._waiting.pop(tensor))
        if layout.buffer not in self._found:
            return None
        whole, found = self._found[layout.buffer]
        levels, zero, scale = (
            reindexed(each, whole, layout) for each in (found.levels, found.zero, found.scale)
        )
        return Levels(levels, zero, scale, found.rounded_to) if levels and zero and scale else None

    def weights(self, schedule: Schedule, layout: Layout) -> tuple[Array, Scaling] | None:
        """The constant levels of [*depth, columns] weights, which may be in groups if they are a
        matrix."""
        columns = layout.shape[-1]
        found, groups = self.behind(schedule, layout), 1
        if not (found and _is_by_column(found, range(len(layout.shape) - 1))):
            if len(layout.shape) != 2 or layout.buffer not in self._found:
                return None
            size = self._found[layout.buffer][0].shape[-1]
            groups, rest = divmod(layout.shape[0], size)
            if rest or size % _GROUP_UNIT or size > _MAX_GROUP:
                return None
            down, across = layout.strides
            split = layout.seen_as([groups, size, columns], [size * down, down, across])
            if not ((found := self.behind(schedule, split)) and _is_by_column(found, range(1, 2))):
                return None
        levels = found.levels.reshaped(layout.shape)
        if levels is None or not all(x.is_constant for x in (levels, found.zero, found.scale)):
            return None
        zeros, scales = (
            x.seen_as([groups, columns], [x.strides[0], x.strides[-1]]).array()
            for x in (found.zero, found.scale)
        )
        if not are_levels(zeros, levels.dtype):
            return None
        return levels.array(), Scaling(zeros, scales, found.rounded_to)

    def finish(self, schedule: Schedule, evaluator: Evaluator) -> None:
        """Removes the steps that products have made needless. Weights that no product could take
        as levels are dequantized now."""
        makers = {tensor: step for step in self._program.steps for tensor in step.plan.outputs}
        constant = {id(step): step for step, _ in self._steps if self._is_valid_constant(step)}
        checked = {id(step) for step, found in self._steps if _was_checked(step, found, makers)}
        checked.update(constant)
        drop_unread(schedule, lambda node: isinstance(node, Call) and id(node.steps[0]) in checked)
        for node in [node for node in schedule.nodes if _does_only(node, constant)]:
            step = node.steps[0]
            (result,) = flatten(
                evaluator.run(step.op, step.arguments_from(self._program.constants))
            )
            layout = schedule.layouts[step.plan.outputs[0]]
            layout.buffer.constant = np.ascontiguousarray(result.transpose(layout.dim_order))
            schedule.nodes.remove(node)

    def _is_valid_constant(self, step: Step) -> bool:
        """One that its rules refuse stays, to be refused in its turn."""
        if not all(tensor in self._program.constants for tensor in step.reads()):
            return False
        try:
            step.op.plan(step.arguments_from(self._program.constants))
        except OpError:
            return False
        return True

    def _note(self, schedule: Schedule, step: Step, found: Dequantization) -> None:
        if len(found.roundings) > (1 if step.plan.compute == "float32" else 0):
            return  # the kernels round once, and from float32
        whole = followed(found.out, schedule.layouts)
        levels, zero, scale = (
            followed(each, schedule.layouts)
            if isinstance(each, Tensor)
            else Layout.of(np.array(each))
            for each in (found.levels, found.zero, found.scale)
        )
        if not (whole and whole.is_whole and levels and zero and scale):
            return
        if scale.is_constant and not float(np.abs(scale.distinct.array()).max()) <= _MAX_SCALE:
            return
        zero, scale = zero.expanded(whole.shape), scale.expanded(whole.shape)
        (rounded_to,) = found.roundings or ["float32"]
        self._found[whole.buffer] = whole, Levels(levels, zero, scale, rounded_to)


def are_levels(zeros: Array, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    is_whole = zeros.dtype.kind in "iu" or bool((zeros == np.rint(zeros)).all())
    return is_whole and bool(limits.min <= zeros.min() and zeros.max() <= limits.max)


def _is_by_column(found: Levels, depth: range) -> bool:
    return not any(x.strides[d] for x in (found.zero, found.scale) for d in depth)


def _does_only(node: Node, steps: dict[int, Step]) -> bool:
    return len(node.steps) == 1 and id(node.steps[0]) in steps


def _was_checked(step: Step, found: Dequantization, makers: dict[Tensor, Step]) -> bool:
    """Whether the step that made its levels had rules on the same scales and zero points, with the
    same limits."""
    maker = makers.get(found.levels.root)
    if maker is None or not maker.plan.left_out_rules:
        return False
    limits = {k: v for k, v in step.arguments.items() if isinstance(v, int)}
    if any(maker.arguments.get(name) != limit for name, limit in limits.items()):
        return False
    return set(step.reads()) - {found.levels.root} <= set(maker.reads())
