"""Decides whether a graph that is not Core ATen can be translated without PyTorch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from .decompositions import LAYERS, VIEWS
from .decompositions.table import qualified
from .graph import ExportedGraph, Node, Ref, refs_in
from .precision import autocast_dtype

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
# Each has a twin that writes its first operand, whose name ends in an underscore.
_WRITING = qualified(
    "add.Tensor sub.Tensor mul.Tensor div.Tensor relu relu6 hardtanh hardswish hardsigmoid silu "
    "leaky_relu elu gelu sigmoid tanh clamp dropout masked_fill.Scalar copy index_copy index_put"
)


@dataclass
class _Memory:
    """What some values may share in PyTorch."""

    last_read: int  # the turn
    input: str = ""  # of the graph, if it is one's
    whole: tuple[str | None, ...] = ()  # the values that surely are all of that input


def plain_graph(
    graph: ExportedGraph, known: Collection[str]
) -> tuple[ExportedGraph, dict[str, Ref]] | None:
    """With new values in place of writes, such as that of `relu_`, and the last value of each input
    that changes. None unless it has only `known` ops and usual layers, no autocast, and no write
    that could be seen through another value."""
    last_reads = {name: turn for turn, node in enumerate(graph.nodes) for name in node.reads()}
    last_reads |= {ref.name: len(graph.nodes) for ref in refs_in(list(graph.outputs))}
    inputs = [ref.name for ref in refs_in(list(graph.inputs))]
    memory = {name: _Memory(last_reads.get(name, 0), name, (name,)) for name in inputs}
    nodes, mutations = [], {}
    for turn, node in enumerate(graph.nodes):
        name, dot, overload = node.op.partition(".")
        functional, first = name.removesuffix("_") + dot + overload, _first_operand(node)
        shared = memory.get(first)
        if functional != node.op and functional in _WRITING:
            (result,) = node.results
            if not (shared and result) or shared.last_read > turn or _narrows(node, graph):
                return None
            if shared.input:
                if first not in shared.whole:
                    return None
                mutations[shared.input] = Ref(result)
            node, shared = replace(node, op=functional), _Memory(turn, shared.input, (result,))
        elif node.op not in _ALIASING and "::" in node.op:
            shared = None
        elif shared and first in shared.whole and _is_identity(node, graph):
            shared.whole += node.results
        is_ours = node.op in known or node.op in LAYERS or not node.op.startswith(("aten", "prims"))
        if not is_ours or node.op in _SEEING_MEMORY or node.bodies or _has_autocast(node, graph):
            return None
        if node.op == "aten::batch_norm" and node.arguments.get("training"):
            return None  # it writes its statistics, even if nothing needs its result
        for made in filter(None, node.results):
            own = memory[made] = shared or _Memory(turn)
            own.last_read = max(own.last_read, last_reads.get(made, turn))
        nodes.append(node)
    outputs = *graph.outputs, *mutations.values()
    return replace(graph, nodes=tuple(nodes), outputs=outputs), mutations


def _first_operand(node: Node) -> str:
    first = next(iter(node.arguments.values()), None)
    return first.name if isinstance(first, Ref) else ""


def _is_identity(node: Node, graph: ExportedGraph) -> bool:
    """Whether it is a `to` that gives its operand itself."""
    if not node.op.startswith("aten::to.") or node.arguments.get("copy"):
        return False
    old, new = (graph.forms.get(name or "") for name in (_first_operand(node), *node.results[:1]))
    is_alike = old is not None and new is not None and (old, old.device) == (new, new.device)
    return is_alike and node.arguments.get("memory_format") is None


def _narrows(node: Node, graph: ExportedGraph) -> bool:
    """Whether it computes in float32 and writes 16 bits. As a new value, that would be taken for
    autocast, which rounds the operands first."""
    dtype = autocast_dtype(node, graph.forms, node.results)
    return node.op != "aten::copy_" and dtype not in (None, "float32")


def _has_autocast(node: Node, graph: ExportedGraph) -> bool:
    """Under it, a layer's result need not have its operands' dtype."""
    if node.autocast or node.op not in {*LAYERS, "aten::scaled_dot_product_attention"} - _CASTS:
        return bool(node.autocast)
    forms = (graph.forms.get(name or "") for name in (_first_operand(node), *node.results))
    return len({form.dtype for form in forms if form}) > 1
