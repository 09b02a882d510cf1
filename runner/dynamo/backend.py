"""From Dynamo's graph to ATen's forward and backward graphs, and from those to programs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from ..backends import Backend
from ..catalog import Catalog
from ..frontends.fx.nodes import FxNode
from ..frontends.fx.partition import Partition
from ..frontends.pt2.in_torch import decomposition_table
from ..frontends.pt2.torch_calls import torch
from ..frontends.pt2.translation import LEFT_TO_PYTORCH, functional_ops
from .segment import Segment, log

_common: Any = importlib.import_module("torch._dynamo.backends.common")
_functorch: Any = importlib.import_module("functorch.compile")


def compiled(module: Any, examples: Sequence[Any], catalog: Catalog, backend: Backend) -> Any:
    def compile_graph(graph: Any, _: object, trains: bool = True, is_forward: bool = True) -> Any:
        partition = Partition(graph, catalog, backend.lacks)
        if partition.left:
            calls = (f"{op} ({count})" for op, count in sorted(partition.left.items()))
            log.warning("opforge leaves these ops to PyTorch: %s", ", ".join(calls))
        fixed = _weights(graph, trains) if is_forward else set()
        whole = partition.module(lambda piece: Segment(piece, fixed, trains, catalog, backend).run)
        return _functorch.make_boxed_func(whole.forward)

    kept = frozenset(op for op in functional_ops(catalog) if op.startswith("aten::"))
    table = dict(_decompositions(kept - LEFT_TO_PYTORCH))
    if _may_train(module, examples):
        # This decomposition does not give the log-sum-exp that the backward op takes.
        table.pop(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return _common.aot_autograd(
        inference_compiler=functools.partial(compile_graph, trains=False),
        fw_compiler=compile_graph,
        bw_compiler=functools.partial(compile_graph, is_forward=False),
        partition_fn=_functorch.min_cut_rematerialization_partition,
        decompositions=table,
    )(module, examples)


@functools.cache
def _decompositions(kept: frozenset[str]) -> dict[Any, Any]:
    return dict(decomposition_table(kept).items())


def _may_train(module: Any, examples: Sequence[Any]) -> bool:
    switches = (node for node in module.graph.nodes if node.target is torch._C._set_grad_enabled)
    if any(node.args[0] for node in switches):
        return True
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples)


def _weights(module: Any, trains: bool) -> set[FxNode]:
    """The parameters, buffers and constants that neither the graph nor an optimiser is to write."""
    found = set(module.graph.find_nodes(op="get_attr"))
    if known := getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None):
        # Tokens for side effects come first. Subclasses are unpacked, which moves the rest.
        inputs = module.graph.find_nodes(op="placeholder")
        facts = known.input_info if len(known.input_info) == len(inputs) else None
        for place in (place for place in known.static_input_indices if place < len(inputs)):
            fact = facts[place] if facts else None
            if not (fact and (fact.mutates_data or (trains and fact.requires_grad))):
                found.add(inputs[place])
    return found
