"""Joins formulas to each other and to products, so that the values between are never stored.

A node moves into the only one that reads its results. Going from last to first, a whole region
that meets in one node, such as a spelled-out activation, ends up there."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from opforge.core.layout import Buffer, Layout, reindexed
from opforge.core.schedule import Formula, Node, Product, Schedule

from . import formulas as terms
from .formulas import Term

MAX_OPERANDS = 12  # OF_MAX_OPERANDS in loops.h
MAX_TERMS = 160  # beyond which compiling takes long, and registers run out


def fuse(graph: Schedule, least: int) -> None:
    """A formula of fewer than `least` elements takes in no other: it would not repay compiling."""
    fuser = _Fuser(graph, least)
    # Products come before reductions, which would repeat an epilogue in each of their passes.
    for join in (fuser.join_maps, fuser.join_epilogue, fuser.join_reduction):
        fuser.sweep(join)


class _Fuser:
    def __init__(self, graph: Schedule, least: int) -> None:
        self.graph, self.least = graph, least
        self._delivered = {layout.buffer for layout in graph.outputs}
        self._readers: dict[Buffer, set[Node]] = defaultdict(set)
        self._row_values: set[Buffer] = set()  # reductions' results, and maps of those alone
        for node in graph.nodes:
            read = {layout.buffer for layout in node.reads()}
            for buffer in read:
                self._readers[buffer].add(node)
            if isinstance(node, Formula):
                follows = bool(read) and read <= self._row_values
                self._row_values |= {
                    layout.buffer for layout in node.results if layout.is_broadcast or follows
                }

    def sweep(self, join: Callable[[Node, Formula], Node | None]) -> None:
        """`join` gives the one node that replaces a node and its reader, at the reader's turn."""
        nodes: list[Node | None] = list(self.graph.nodes)
        turns = {node: turn for turn, node in enumerate(self.graph.nodes)}
        for turn in reversed(range(len(nodes))):
            node = nodes[turn]
            assert node is not None
            made = [layout.buffer for layout in node.writes()]
            readers = set().union(*(self._readers[buffer] for buffer in made))
            if len(readers) != 1 or not self._delivered.isdisjoint(made):
                continue
            reader = readers.pop()
            if not isinstance(reader, Formula) or (joined := join(node, reader)) is None:
                continue
            for old in (node, reader):
                for layout in old.reads():
                    self._readers[layout.buffer].discard(old)
            for layout in joined.reads():
                self._readers[layout.buffer].add(joined)
            turns[joined] = turns[reader]
            nodes[turn], nodes[turns[joined]] = None, joined
        self.graph.nodes = [node for node in nodes if node]

    def join_maps(self, node: Node, reader: Formula) -> Formula | None:
        if not isinstance(node, Formula) or node.over or reader.over:
            return None
        return self._joined(node, reader, may_repeat=not node.reads())

    def join_reduction(self, node: Node, reader: Formula) -> Formula | None:
        if not isinstance(node, Formula):
            return None
        if node.over:
            is_alike = node.shape == reader.shape and reader.over in ((), node.over)
            return self._joined(node, reader, may_repeat=True) if is_alike else None
        if all(layout.buffer in self._row_values for layout in node.reads()):
            return self._joined(node, reader, may_repeat=True)
        has_passes = reader.over and not all(layout.is_broadcast for layout in reader.results)
        if has_passes and terms.is_costly(node.results.values()):
            return None
        return self._joined(node, reader, may_repeat=False)

    def _joined(self, node: Formula, reader: Formula, may_repeat: bool) -> Formula | None:
        made = {layout.buffer: layout for layout in node.results}
        wanted = [layout for layout in reader.reads() if layout.buffer in made]
        size = math.prod(reader.shape)
        repeats = size * len(wanted) > math.prod(node.shape) * len(made)
        if size < self.least or (repeats and not may_repeat):
            return None
        values: dict[Layout, Term] = {}
        for layout in wanted:
            whole = made[layout.buffer]
            term: Term | None = node.results[whole]
            if layout != whole:
                term = None if node.over else _moved(node.results[whole], whole, layout)
            if term is None:
                return None
            values[layout] = terms.applied("rounded", term)
        roots = terms.substituted(list(reader.results.values()), values)
        results = dict(zip(reader.results, roots, strict=True))
        joined = Formula(node.steps + reader.steps, reader.shape, node.over or reader.over, results)
        return joined if _is_one_kernel(joined) else None

    def join_epilogue(self, node: Node, reader: Formula) -> Product | None:
        if not isinstance(node, Product) or node.epilogue or reader.over or len(reader.results) > 1:
            return None
        ((result, term),) = reader.results.items()
        sums = [layout for layout in reader.reads() if layout.buffer is node.out.buffer]
        if len(sums) > 1 or not sums[0].is_whole or result.dtype != "float32":
            return None
        out, epilogue = reindexed(result, sums[0], node.out), _moved(term, sums[0], node.out)
        if out is None or epilogue is None or out.strides[1] != 1:
            return None
        joined = replace(node, steps=node.steps + reader.steps, out=out)
        (joined.epilogue,) = terms.substituted([epilogue], {node.out: out})
        return joined if all(each.strides[1] in (0, 1) for each in joined.operands()) else None


def _moved(term: Term, whole: Layout, wanted: Layout) -> Term | None:
    moves = {}
    for layout in terms.layouts_read([term]):
        if (moved := reindexed(layout, whole, wanted)) is None:
            return None
        moves[layout] = moved
    return terms.substituted([term], moves)[0]


def _is_one_kernel(formula: Formula) -> bool:
    parts, reads = terms.ordered(formula.results.values()), formula.reads()
    if len(parts) > MAX_TERMS or len(reads) + len(formula.results) > MAX_OPERANDS:
        return False
    if not formula.over:
        return True
    per_row = terms.per_row(formula.results.values())
    inner = formula.over[-1]
    return (
        any(term.reduces for term in parts)
        and not any(term.reduces and term.args[0] in per_row for term in parts)
        and all(layout.is_broadcast == (t in per_row) for layout, t in formula.results.items())
        # Operands that are not dense along the row would be gathered again in every pass.
        and all(layout.strides[inner] in (0, 1) for layout in [*reads, *formula.results])
        and any(not layout.is_broadcast for layout in reads)
    )
