"""Makes a model use the exported kernels for ATen's ops.

They cannot take ATen's names: a runtime that links ExecuTorch's own kernels too would abort.
"""

from __future__ import annotations

import collections
from typing import Any, ClassVar

import torch
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.utils._pytree import tree_leaves

from ._op import OpError

_FREE = ("aten::view_copy",)  # ExecuTorch turns these into views, which run no kernel


class UseKernels(PassBase):
    """A pass for `to_edge(...).transform([...])`.

    Afterwards `replaced` counts the calls that will run on the exported kernels, by op, and `kept`
    counts the others, by op and reason."""

    stand_ins: ClassVar[dict[str, str]] = {}

    def __init__(self) -> None:
        self.replaced: collections.Counter[str] = collections.Counter()
        self.kept: collections.Counter[tuple[str, str]] = collections.Counter()

    def call(self, graph_module: torch.fx.GraphModule) -> PassResult:
        graphs = (m for m in graph_module.modules() if isinstance(m, torch.fx.GraphModule))
        for module in graphs:
            for node in module.graph.nodes:
                if hasattr(node.target, "_schema") and "val" in node.meta:
                    self._visit(node)
            module.recompile()
        return PassResult(graph_module, True)

    def _visit(self, node: torch.fx.Node) -> None:
        schema = node.target._schema
        name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        if name in _FREE or not name.startswith(("aten::", "dim_order_ops::")):
            return
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(node.meta["val"])):
            return
        if name not in self.stand_ins or schema.is_mutable:
            self.kept[name, "it was not exported"] += 1
            return
        stand_in = _edge_op(self.stand_ins[name])
        if reason := _difference(node, stand_in):
            self.kept[name, reason] += 1
        else:
            node.target = stand_in
            self.replaced[name] += 1


def _edge_op(name: str) -> Any:
    from executorch.exir.dialects._ops import ops

    namespace, _, short = name.partition("::")
    stem, _, overload = short.partition(".")
    return getattr(getattr(getattr(ops.edge, namespace), stem), overload or "default")


def _difference(node: torch.fx.Node, stand_in: Any) -> str | None:
    """Why the later steps could tell one op from the other."""
    theirs = tree_leaves(node.meta["val"])
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
    mode = next(tensor for tensor in theirs if tensor is not None).fake_mode
    try:
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
            ours = tree_leaves(stand_in._op(*args, **kwargs))
    except OpError as error:
        return str(error)
    for mine, other in zip(ours, theirs, strict=True):
        if other is None or (mine.dtype, mine.dim()) != (other.dtype, other.dim()):
            return "a result has another dtype or rank"
        if mine.is_contiguous() != other.is_contiguous():
            return "a result has another dim order"
    return None
