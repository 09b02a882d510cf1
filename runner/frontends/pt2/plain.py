"""Decides whether a graph that is not Core ATen can be translated without PyTorch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from .decompositions import LAYERS, VIEWS
from .decompositions.table import qualified
from .graph import ExportedGraph, Node, Ref, refs_in

_CASTS = qualified(
    "to.dtype to.dtype_layout to.device type_as new_ones softmax.int log_softmax.int"
)
# In PyTorch, their results may be the memory of their first operands.
_ALIASING = {
    *VIEWS,
    *qualified("reshape flatten.using_ints unflatten.int chunk contiguous type_as _unsafe_view"),
    *qualified("to.dtype to.dtype_layout to.device dropout feature_dropout broadcast_to"),
    *qualified("view.dtype _neg_view view_as_complex _conj numpy_T"),
}
_SEEING_MEMORY = qualified("as_strided as_strided_copy as_strided_scatter sym_stride.int")
_ELEMENTWISE = qualified(
    "add.Tensor sub.Tensor mul.Tensor div.Tensor relu relu6 hardtanh hardswish hardsigmoid silu "
    "leaky_relu elu gelu sigmoid tanh clamp dropout masked_fill.Scalar"
)


def plain_graph(graph: ExportedGraph, known: Collection[str]) -> ExportedGraph | None:
    """With new values in place of writes, such as that of `relu_`. None unless it has only `known`
    ops and usual layers, no autocast, and no write that could be seen through another value."""
    last_reads = {name: turn for turn, node in enumerate(graph.nodes) for name in node.reads()}
    last_reads |= {ref.name: len(graph.nodes) for ref in refs_in(list(graph.outputs))}
    # For each value, the last turn at which anything that shares its memory is read.
    sharing: dict[str, list[int]] = {
        ref.name: [len(graph.nodes)] for ref in refs_in(list(graph.inputs))
    }
    nodes = []
    for turn, node in enumerate(graph.nodes):
        name, dot, overload = node.op.partition(".")
        functional, first = name.removesuffix("_") + dot + overload, _first_operand(node)
        if functional != node.op and functional in _ELEMENTWISE:
            if first not in sharing or sharing[first][0] > turn:
                return None
            node = replace(node, op=functional)
        is_ours = node.op in known or node.op in LAYERS or not node.op.startswith(("aten", "prims"))
        if not is_ours or node.op in _SEEING_MEMORY or node.bodies or _has_autocast(node, graph):
            return None
        for result in filter(None, node.results):
            is_alias = first in sharing and (node.op in _ALIASING or "::" not in node.op)
            sharing[result] = shared = sharing[first] if is_alias else [turn]
            shared[0] = max(shared[0], last_reads.get(result, turn))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _first_operand(node: Node) -> str:
    first = next(iter(node.arguments.values()), None)
    return first.name if isinstance(first, Ref) else ""


def _has_autocast(node: Node, graph: ExportedGraph) -> bool:
    """Under it, a layer's result need not have its operands' dtype."""
    if node.autocast or node.op not in {*LAYERS, "aten::scaled_dot_product_attention"} - _CASTS:
        return bool(node.autocast)
    forms = (graph.forms.get(name or "") for name in (_first_operand(node), *node.results))
    return len({form.dtype for form in forms if form}) > 1
