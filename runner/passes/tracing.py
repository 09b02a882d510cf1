"""Follows a value back through a schedule's maps, copies and reductions, as one formula."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opforge.core import expr as f
from opforge.core.arrays import Array
from opforge.core.expr import Apply, Expr, Formula
from opforge.core.graph import Step
from opforge.core.layout import Buffer, Layout, followed, reindexed
from opforge.core.schedule import Call, Copy, Fused, Node, Schedule
from opforge.core.tensor import Tensor, Threshold

from .formulas import FLOATS, Builder, Unfit, results_of

# For each compute dtype, those that its kernels read and write.
STORED_AS = {"float32": FLOATS, "float64": ("float64",)}
_MOST_FOLLOWED = 6  # operands in place of one
_EXACT = 1 << 24  # float32 holds every integer up to this


class Finer(Exception):
    """Strides would describe the value if this dim were split, with `inner` elements inside."""

    def __init__(self, dim: int, inner: int) -> None:
        self.dim, self.inner = dim, inner


class Flow:
    """Which node makes each buffer, and which read it."""

    def __init__(self, schedule: Schedule) -> None:
        steps = (step for node in schedule.nodes for step in node.steps)
        self._changing = {schedule.layouts[t].buffer for step in steps for t in step.writes()}
        self.delivered = {layout.buffer for layout in schedule.outputs}
        self.readers: dict[Buffer, set[Node]] = defaultdict(set)
        self._writers: dict[Buffer, list[Node]] = defaultdict(list)
        for node in schedule.nodes:
            for layout in node.reads():
                self.readers[layout.buffer].add(node)
            for layout in node.writes():
                self._writers[layout.buffer].append(node)

    def note(self, node: Node) -> None:
        """A new node, which takes the place of those that made its results."""
        for layout in node.reads():
            self.readers[layout.buffer].add(node)
        for layout in node.writes():
            self._writers[layout.buffer] = [node]

    def may_move(self, node: Node) -> bool:
        """Whether it would do the same at another turn."""
        has_rules = any(step.plan.left_out_rules or step.is_random for step in node.steps)
        touched = (layout.buffer for layout in [*node.reads(), *node.writes()])
        return not has_rules and self._changing.isdisjoint(touched)

    def maker(self, buffer: Buffer) -> Node | None:
        """The node that alone writes all of it, and nothing else, if that may move."""
        if len(self._writers[buffer]) != 1:
            return None
        (node,) = self._writers[buffer]
        is_whole = [layout.numel >= buffer.numel for layout in node.writes()] == [True]
        return node if is_whole and self.may_move(node) else None


def moved(layout: Layout, whole: Layout, wanted: Layout) -> Layout:
    """`reindexed`, which raises Finer if splitting a leading dim may help, and otherwise Unfit."""
    if (found := layout if wanted == whole else reindexed(layout, whole, wanted)) is not None:
        return found
    for dim, (size, step) in enumerate(zip(wanted.shape[:-2], wanted.strides, strict=False)):
        for place in whole.strides:
            if 0 < step < place < step * size and place % step == size % (place // step) == 0:
                raise Finer(dim, place // step)
    raise Unfit


def factors_of(node: Node) -> tuple[Layout, Layout] | None:
    """The left and right operands of a GEMM that runs its op's own kernel, in floats."""
    if not isinstance(node, Call):
        return None
    plan = node.steps[0].plan
    if node.steps[0].op.schema.family != "matmul" or plan.compute not in STORED_AS:
        return None
    left, right = (followed(plan.operands[side], node.arguments) for side in (":left", ":right"))
    if left is None or right is None or len(node.results) != 1 or not (left.numel and right.numel):
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    floats = STORED_AS[plan.compute]
    if left.dtype not in floats or right.dtype not in floats or node.results[0].shape != shape:
        return None
    return left, right.expanded([*shape[:-2], *right.shape[-2:]])


def formula_of(node: Node, compute: str, sums: Layout | None = None) -> Formula:
    """What it computes, in that dtype. `sums` stands for a GEMM's product. Raises Unfit."""
    if isinstance(node, Fused):
        return node.formula if node.compute in (None, compute) else _in_floats(node.formula)
    if isinstance(node, Copy):
        if not {node.source.dtype, node.target.dtype} <= {*STORED_AS[compute], "bool"}:
            raise Unfit
        builder = Builder(compute)
        return builder.finish({node.target: builder.load(node.source.expanded(node.target.shape))})
    if not isinstance(node, Call) or not (sums or node.steps[0].op.schema.family == "map"):
        raise Unfit
    step, (out,) = node.steps[0], node.results
    layouts = {**node.arguments, **_diagonals(step)}
    summed: Callable[[Builder], Expr] | None = (lambda b: b.load(sums)) if sums else None
    builder, results = results_of(step, layouts, out.shape, summed)
    if builder.asked_compute not in (None, compute) or [x for x, _, _ in results] != list(
        step.plan.outputs
    ):
        raise Unfit
    return builder.finish({out: results[0][1]})


def _diagonals(step: Step) -> Mapping[Tensor, Layout]:
    """A test of positions, such as for a triangle, has only one value for each offset."""
    found = {}
    for tensor in step.plan.operands.values():
        if isinstance(tensor, Tensor) and isinstance(test := tensor.root.made_from, Threshold):
            shape, strides = tensor.root.shape, tensor.root.strides
            reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
            low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
            if high - low <= sum(shape):
                tests = Layout.of(np.arange(low, high + 1) <= test.limit)
                found[tensor.root] = tests.seen_as(shape, strides, -low)
    return found


def _in_floats(formula: Formula) -> Formula:
    """Comparisons of small constant integers, such as positions, give the same in float32."""
    applied = {part.name for part in f.parts_in(formula.steps) if isinstance(part, Apply)}
    if not applied <= {*f.TESTS, "number"} or formula.outputs[0].tensor.dtype != "bool":
        raise Unfit
    numbers = [np.array(value) for _, value in formula.uniforms]
    operands = []
    for operand in formula.operands:
        layout = operand.tensor
        if not layout.is_constant:
            raise Unfit
        numbers.append(layout.distinct.array())
        floats = Layout.of(numbers[-1].astype(np.float32)).expanded(layout.shape)
        operands.append(replace(operand, tensor=floats))
    if formula.reduces or not all(x.dtype.kind in "iub" and _fits(x) for x in numbers):
        raise Unfit
    return replace(formula, operands=tuple(operands))


def _fits(integers: Array) -> bool:
    return bool(integers.min() >= -_EXACT and integers.max() <= _EXACT)


def _are_few(operands: Collection[Layout], result: Layout) -> bool:
    """Whether reading them costs about what reading the result does."""
    size = result.buffer.numel
    varying = [x.buffer.numel for x in operands if any(x.strides)]
    return len(varying) <= _MOST_FOLLOWED and sum(min(n, size) for n in varying) < 2 * size


class Tracer(Builder):
    """For values of one shape, whose reductions are over its last dim. The first GEMM that it meets
    with that many results is `product`: its sums are read as `dots`, and all that depends on them
    is followed. Other values are followed unless that leaves more to read."""

    DEEPEST = 24

    def __init__(self, flow: Flow, shape: Sequence[int], compute: str) -> None:
        super().__init__(compute)
        self._flow, self._shape = flow, tuple(shape)
        self.product: Node | None = None
        self.dots = Layout.new(shape, compute)
        self.dependent: dict[Node, None] = {}  # on the dots, in an order in which they can run
        self.passed: set[Node] = set()
        self._traced: dict[Layout, tuple[Expr, frozenset[Layout]]] = {}

    def value(self, layout: Layout) -> Expr:
        return self._trace(layout, 0)[0]

    def arguments(self, value: Expr, name: str) -> tuple[Expr, ...]:
        """Those of the function or reducer with that name, or none if it is anything else."""
        step = self._steps.get(self.unrounded(value))
        if step and step.reducer:
            return (self.unrounded(step.value),) if name == step.reducer.upper() else ()
        is_named = step and isinstance(step.value, Apply) and step.value.name == name
        return tuple(map(self.unrounded, f.children_of(step.value))) if step and is_named else ()

    def unrounded(self, value: Expr) -> Expr:
        """Rounding to the compute dtype changes no value."""
        return self._applied(value, f.ROUND_TO + self.compute) or value

    def _trace(self, layout: Layout, depth: int) -> tuple[Expr, frozenset[Layout]]:
        """Its value, and what that reads."""
        if layout not in self._traced:
            found = self.load(layout), frozenset([layout])
            if depth < self.DEEPEST and (node := self._flow.maker(layout.buffer)):
                with contextlib.suppress(Unfit):
                    found = self._through(node, layout, depth)
            self._traced[layout] = found
        return self._traced[layout]

    def _through(self, node: Node, wanted: Layout, depth: int) -> tuple[Expr, frozenset[Layout]]:
        (whole,), sums = node.writes(), None
        is_alike = whole.shape[-2:] == self._shape[-2:] and wanted == whole.reshaped(self._shape)
        if self.product in (None, node) and is_alike and factors_of(node):
            sums = self.dots.as_row_major(whole.shape)
        formula, leaves = formula_of(node, self.compute, sums), set[Layout]()
        self.product = node if sums else self.product
        if isinstance(node, Fused) and node.over:
            self._check_rows(node, wanted)

        def read(layout: Layout) -> Expr:
            seen = moved(layout, whole, wanted)
            if formula.reduces:
                seen = seen.seen_as(seen.shape, [*seen.strides[:-1], layout.strides[-1]])
            value, reads = self._trace(seen, depth + 1)
            leaves.update(reads)
            return value

        (value,) = self.inline_bound(formula, read, formula.outputs)
        if self.dots in leaves:
            self.dependent[node] = None
        elif formula.reduces or not _are_few(leaves, whole):
            raise Unfit
        self.passed.add(node)
        return self.stored(value, whole.dtype), frozenset(leaves)

    def _check_rows(self, node: Fused, wanted: Layout) -> None:
        (whole,) = node.writes()
        if node.over != (len(node.shape) - 1,) or node.shape[-1] != self._shape[-1]:
            raise Unfit
        places = whole.seen_as(whole.shape, [*[0] * node.over[0], 1], -whole.offset)
        seen = moved(places, whole, wanted)
        if wanted.strides[-1] != whole.strides[-1] or seen.offset or any(seen.strides[:-1]):
            raise Unfit
