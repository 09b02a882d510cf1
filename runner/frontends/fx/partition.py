"""Cuts an FX graph into as few programs as the nodes that stay with PyTorch allow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef

from ..pt2.arithmetic import NUMBER_OPS
from ..pt2.torch_calls import torch
from .nodes import FxNode, example_of, is_item, is_tensor, op_of
from .pieces import Piece, is_dense

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog

_SIZES = ("aten::sym_size", "aten::sym_numel", "aten::sym_stride", "aten::sym_storage_offset")


class Partition:
    """Work is done in turns: PyTorch has the even ones, and a program has each odd one.

    Views and arithmetic on sizes are free, and belong to no turn. Whoever needs one makes it, so a
    transposed weight stays a weight, and results alias each other as they do in eager mode."""

    def __init__(self, module: Any, catalog: Catalog, lacks: Callable[[OpDef], object]) -> None:
        self._module, self._catalog, self._lacks = module, catalog, lacks
        self._places = {node: place for place, node in enumerate(module.graph.nodes)}
        self._free: set[FxNode] = set()
        self._ours: set[FxNode] = set()
        self.left = Counter[str]()  # the calls of each op that stays with PyTorch
        calls = [node for node in self._places if node.op == "call_function"]
        # A write would tie every other node to its place.
        writes = any(getattr(getattr(n.target, "_schema", 0), "is_mutable", 0) for n in calls)
        # Otherwise nothing can tell a result with gaps from a dense one.
        self._shows_gaps = any(op_of(node).startswith("aten::as_strided") for node in calls)
        for node in calls:
            if is_item(node):
                for group in (self._free, self._ours):
                    group.update([node] * (node.args[0] in group))
            elif not writes and self._is_translated(node):
                (self._free if _is_free(node) else self._ours).add(node)
            elif not _is_free(node):
                self.left[op_of(node)] += 1

    def module(self, runner: Callable[[Piece], Callable[..., Any]]) -> Any:
        """The graph with a call in place of each program's nodes."""
        graph, values = torch.fx.Graph(), dict[FxNode, FxNode]()

        def copy(node: FxNode) -> None:
            for each in self._with_free([node]):
                if each not in values:
                    values[each] = graph.node_copy(each, values.__getitem__)

        turns, readers = self._turns()
        by_turn = defaultdict(list)
        for node, turn in turns.items():
            by_turn[turn].append(node)
        for turn, nodes in sorted(by_turn.items()):
            if turn % 2 == 0:
                for node in nodes:
                    copy(node)
                continue
            kept = [n for n in nodes if any(turns[reader] != turn for reader in readers[n])]
            piece = Piece(self._with_free(nodes), kept, self._catalog)
            made = graph.call_function(runner(piece), tuple(values[each] for each in piece.inputs))
            values |= {node: torch.fx.Proxy(made)[place].node for place, node in enumerate(kept)}
        return torch.fx.GraphModule(self._module, graph)

    def _is_translated(self, node: FxNode) -> bool:
        """Random ops are left, so that they follow PyTorch's generator as they do in eager mode."""
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return False
        items = [user for user in node.users if is_item(user)]
        results = items or [node] * (node.meta.get("val") is not None)
        try:
            for each in results:
                if not is_tensor(each):
                    example_of(each.meta.get("val"))
                    if not _is_free(node):
                        return False
                elif self._shows_gaps and not (_is_free(node) or is_dense(each.meta["val"])):
                    return False
            piece = Piece(self._with_free([node, *items]), results, self._catalog)
            steps = piece.traced_program().steps
        except (OpError, Unsupported):
            return False
        return not any(self._lacks(step.op) for step in steps)

    def _with_free(self, nodes: Iterable[FxNode]) -> list[FxNode]:
        """With the free nodes that they need, in the graph's order."""
        found = set(nodes)
        pending = list(found)
        while pending:
            new = self._free.intersection(pending.pop().all_input_nodes) - found
            found |= new
            pending += new
        return sorted(found, key=self._places.__getitem__)

    def _turns(self) -> tuple[dict[FxNode, int], dict[FxNode, list[FxNode]]]:
        """For each node that is not free, its turn, and those that read it or a view of it."""
        turns: dict[FxNode, int] = {}
        readers: dict[FxNode, list[FxNode]] = defaultdict(list)
        latest = 0  # PyTorch's nodes keep their order
        for node in (node for node in self._places if node not in self._free):
            read = {n for each in self._with_free([node]) for n in each.all_input_nodes}
            for each in read - self._free:
                readers[each].append(node)
            turn = max((turns[each] for each in read - self._free), default=0)
            if node in self._ours:
                turns[node] = turn | 1
            elif node.op == "output":
                turns[node] = (max(turns.values(), default=0) | 1) + 1
            elif node.op == "call_function":
                turns[node] = latest = max(latest, turn + turn % 2)
            else:
                turns[node] = 0
        # Ours wait until they are needed, so that they fuse with their readers.
        for node in reversed(turns):
            if node in self._ours and readers[node]:
                turns[node] = min((turns[reader] - 1) | 1 for reader in readers[node])
        for node in filter(is_item, self._ours):
            turns[node] = turns[node.args[0]]
        return turns, readers


def _is_free(node: FxNode) -> bool:
    op = op_of(node)
    is_view = getattr(node.target, "is_view", False) or op == "aten::_unsafe_view"
    return is_view or op in NUMBER_OPS or op.startswith(_SIZES)


def module_of(piece: Piece) -> Callable[..., Sequence[Any]]:
    """The piece as PyTorch runs it."""
    graph = torch.fx.Graph()
    values = {node: graph.placeholder(node.name) for node in piece.inputs}
    for node in piece.nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output([values[node] for node in piece.outputs])
    forward: Callable[..., Sequence[Any]] = torch.fx.GraphModule({}, graph).forward
    return forward
