"""Joins formulas to each other and to products, so that the values between are never stored.

A node moves into the only one that reads its results. Going from last to first, a whole region
that meets in one node, such as a spelled-out activation, ends up there."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from opforge.core.expr import FLOAT_FUNCTIONS, Apply, Expr, Formula, Load, Local
from opforge.core.layout import Buffer, Layout, reindexed
from opforge.core.schedule import Fused, Node, Product, Schedule
from opforge.core.sizes import is_at_least

from .formulas import NARROW, Builder, Unfit

# A step on fewer elements saves less by a kernel of its own than compiling that could repay.
LEAST_ELEMENTS = 2048
MAX_OPERANDS = 12  # OF_MAX_OPERANDS in loops.h
MAX_STEPS = 150  # beyond which compiling takes long, and registers run out


def fuse(schedule: Schedule, least: int, most_operands: int = MAX_OPERANDS) -> None:
    """A formula of fewer than `least` elements takes in no other: it would not repay compiling.
    One that stays alone becomes a call of its op's own kernel, if that has its layouts."""
    fuser = _Fuser(schedule, least, most_operands)
    # Products come before reductions, which would repeat an epilogue in each of their passes.
    for join in (fuser.join_maps, fuser.join_epilogue, fuser.join_reduction):
        fuser.sweep(join)
    schedule.nodes = [n.plain or n if isinstance(n, Fused) else n for n in schedule.nodes]


class _Fuser:
    def __init__(self, schedule: Schedule, least: int, most_operands: int) -> None:
        self.schedule, self.least, self.most_operands = schedule, least, most_operands
        self._delivered = {layout.buffer for layout in schedule.outputs}
        self._readers: dict[Buffer, set[Node]] = defaultdict(set)
        self._writers = Counter(x.buffer for node in schedule.nodes for x in node.writes())
        self._row_values: set[Buffer] = set()  # reductions' results, and maps of those alone
        for node in schedule.nodes:
            read = {layout.buffer for layout in node.reads()}
            for buffer in read:
                self._readers[buffer].add(node)
            if isinstance(node, Fused):
                follows = bool(read) and read <= self._row_values
                self._row_values |= {
                    layout.buffer for layout in node.writes() if layout.is_broadcast or follows
                }
        self._origins: dict[Buffer, int] = {}  # the turn of the product that some maps follow
        for turn, node in enumerate(schedule.nodes):
            if isinstance(node, Product):
                self._origins[node.out.buffer] = turn
            elif isinstance(node, Fused) and not node.over:
                ends = (x.buffer for x in node.reads() if self._readers[x.buffer] == {node})
                found = {self._origins[buffer] for buffer in ends if buffer in self._origins}
                if len(found) == 1:
                    self._origins[node.writes()[0].buffer] = found.pop()

    def sweep(self, join: Callable[[Node, Fused], Node | None]) -> None:
        """`join` gives the one node that replaces a node and its reader, at the reader's turn."""
        nodes: list[Node | None] = list(self.schedule.nodes)
        turns = {node: turn for turn, node in enumerate(self.schedule.nodes)}
        for turn in reversed(range(len(nodes))):
            node = nodes[turn]
            assert node is not None
            made = [layout.buffer for layout in node.writes()]
            readers = set().union(*(self._readers[buffer] for buffer in made))
            if len(readers) != 1 or not self._delivered.isdisjoint(made):
                continue
            if any(self._writers[x.buffer] > 1 or x.numel < x.buffer.numel for x in node.writes()):
                continue  # it makes a part of something, as of a padded image
            reader = readers.pop()
            try:
                joined = join(node, reader) if isinstance(reader, Fused) else None
            except Unfit:
                continue
            if joined is None:
                continue
            for old in (node, reader):
                for layout in old.reads():
                    self._readers[layout.buffer].discard(old)
            for layout in joined.reads():
                self._readers[layout.buffer].add(joined)
            turns[joined] = turns[reader]
            nodes[turn], nodes[turns[joined]] = None, joined
        self.schedule.nodes = [node for node in nodes if node]

    def join_maps(self, node: Node, reader: Fused) -> Fused | None:
        if not isinstance(node, Fused) or node.over or reader.over:
            return None
        # Where two products meet, the earlier one's epilogue should store something narrow.
        (made, *_), origins = node.writes(), self._origins
        if made.dtype in NARROW and made.buffer in origins:
            ends = (x.buffer for x in reader.reads() if self._readers[x.buffer] == {reader})
            if any(origins.get(buffer, -1) > origins[made.buffer] for buffer in ends):
                return None
        return self._joined(node, reader, may_repeat=not node.reads())

    def join_reduction(self, node: Node, reader: Fused) -> Fused | None:
        if not isinstance(node, Fused):
            return None
        if node.over:
            is_alike = node.shape == reader.shape and reader.over in ((), node.over)
            return self._joined(node, reader, may_repeat=True) if is_alike else None
        if all(layout.buffer in self._row_values for layout in node.reads()):
            return self._joined(node, reader, may_repeat=True)
        has_passes = reader.over and not all(layout.is_broadcast for layout in reader.writes())
        if has_passes and _is_costly(node.formula):
            return None
        return self._joined(node, reader, may_repeat=False)

    def _joined(self, node: Fused, reader: Fused, may_repeat: bool) -> Fused | None:
        made = {output.tensor.buffer: output for output in node.formula.outputs}
        wanted = [layout for layout in reader.reads() if layout.buffer in made]
        size, compute = math.prod(reader.shape), node.compute or reader.compute
        repeats = size * len(wanted) > math.prod(node.shape) * len(made)
        if not is_at_least(size, self.least) or (repeats and not may_repeat):
            return None
        if reader.compute not in (None, compute):
            return None
        builder = Builder(compute)

        def read(layout: Layout) -> Expr:
            if (output := made.get(layout.buffer)) is None:
                return builder.load(layout)
            if node.over and layout != output.tensor:
                raise Unfit
            (value,) = builder.inline_bound(
                node.formula, lambda x: builder.load(_moved(x, output.tensor, layout)), [output]
            )
            return builder.stored(value, layout.dtype)

        values = builder.inline_bound(reader.formula, read, reader.formula.outputs)
        formula = builder.finish(dict(zip(reader.writes(), values, strict=True)))
        over = node.over or reader.over
        joined = Fused(node.steps + reader.steps, reader.shape, over, compute, formula)
        fits = len(formula.operands) + len(formula.outputs) <= self.most_operands
        fits = fits and len(formula.steps) <= MAX_STEPS
        return joined if fits and (not over or _is_one_reduction(joined)) else None

    def join_epilogue(self, node: Node, reader: Fused) -> Product | None:
        if not isinstance(node, Product) or node.epilogue or reader.over:
            return None
        result, *others = reader.writes()
        sums, *again = (layout for layout in reader.reads() if layout.buffer is node.out.buffer)
        if others or again or not sums.is_whole or reader.compute != "float32":
            return None
        # An epilogue reads and writes its tensors where they lie.
        floats = ("float32", *NARROW)
        operands = (x for x in reader.reads() if x != sums)
        if result.dtype not in floats or any(x.dtype not in (*floats, "bool") for x in operands):
            return None
        if node.routine == "winograd":  # which makes its sums in the result
            return (
                _with_epilogue(node, reader, sums, node.out) if result.dtype == "float32" else None
            )
        with contextlib.suppress(Unfit):
            return _with_epilogue(node, reader, sums, node.out)
        split = node.out.as_row_major([*node.starts.shape, node.out.shape[-1]])
        return _with_epilogue(node, reader, sums, split)


def _with_epilogue(node: Product, reader: Fused, sums: Layout, rows: Layout) -> Product:
    """`sums` is how the reader sees the product's result, and `rows` how the epilogue will."""
    out, builder = _moved(reader.writes()[0], sums, rows), Builder(reader.compute)
    (value,) = builder.inline_bound(
        reader.formula, lambda x: builder.load(_moved(x, sums, rows)), reader.formula.outputs
    )
    epilogue = builder.finish({out: value}, first=rows)
    joined = replace(node, steps=node.steps + reader.steps, out=out, epilogue=epilogue)
    if out.strides[-1] != 1 or any(x.strides[-1] not in (0, 1) for x in joined.operands()):
        raise Unfit
    return joined


def _moved(layout: Layout, whole: Layout, wanted: Layout) -> Layout:
    if (moved := layout if wanted == whole else reindexed(layout, whole, wanted)) is None:
        raise Unfit
    return moved


def _is_costly(formula: Formula) -> bool:
    applied = (step.value.name for step in formula.steps if isinstance(step.value, Apply))
    return any(name in FLOAT_FUNCTIONS or name == "pow" for name in applied)


def _is_one_reduction(node: Fused) -> bool:
    formula, reads = node.formula, node.reads()
    varying: set[Expr] = {Local(step.name) for step in formula.steps if not step.per_row}
    varying |= {Load(operand.name) for operand in formula.operands}
    return (
        formula.reduces
        and all(step.value in varying for step in formula.steps if step.reducer)
        and all(output.tensor.is_broadcast == output.step.per_row for output in formula.outputs)
        # Operands that are not dense along the row would be gathered again in every pass.
        and all(layout.strides[node.over[-1]] in (0, 1) for layout in [*reads, *node.writes()])
        and any(not layout.is_broadcast for layout in reads)
    )
