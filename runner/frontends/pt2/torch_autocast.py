"""Finds how to make each call on the CPU so that it has the dtypes that the file records.

`torch.autocast` cannot: it needs the model's own device, and decomposing loses it inside ops such
as `einsum`. So operands are converted, where a trial on fake tensors shows the need.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from .decomposing import Request
from .graph import ExportedGraph, Form, Node
from .precision import autocast_dtype, only_rounds
from .sizes import INTEGER
from .torch_calls import called, dtype_of, example, function_of, torch

_DISPATCH_KEYS = {"cpu": "AutocastCPU", "xpu": "AutocastXPU", "mps": "AutocastMPS"}


def has_halves(graph: ExportedGraph) -> bool:
    return any(form.dtype in ("bfloat16", "float16") for form in graph.forms.values())


def with_casts(request: Request) -> ExportedGraph:
    """Each node has the `operands_as` that it needs."""
    graph = request.graph
    if not has_halves(graph):
        return graph
    shape_env = importlib.import_module("torch.fx.experimental.symbolic_shapes").ShapeEnv()
    with torch._subclasses.FakeTensorMode(shape_env=shape_env), _quiet():
        search = _Search(request)
        return graph.changed(search.settled)


class _Search:
    def __init__(self, request: Request) -> None:
        graph, inputs = request.graph, request.sizes.forms
        self._forms, self._symbols = graph.forms, request.sizes.symbols(request.shapes)
        self._used = graph.used() | {ref.name for ref in request.mutations.values()}
        self._numbers = {n: request.shapes[n][0] for n in inputs if inputs[n].dtype == INTEGER}
        unmarked = (node for node in graph.all_nodes if node.autocast is None)
        self._around_export = any(map(self._shows_autocast, map(_without_mask, unmarked)))

    def settled(self, node: Node) -> Node:
        if (function := function_of(node)) is None:
            return node
        if self._forms.keys().isdisjoint(node.results):
            self._numbers.update(self._results(node, function) or {})
            return node
        if (dtype := autocast_dtype(node, self._forms, self._used)) is None:
            return node
        cast = replace(node, operands_as=dtype)
        is_on = self._around_export if node.autocast is None else node.autocast
        ways = (cast, node) if is_on and self._shows_autocast(node) else (node, cast)
        return next((way for way in ways if self._fits(way, function)), node)

    def _shows_autocast(self, node: Node) -> bool:
        """Whether autocast knows the op on its device, and would have had something to convert."""
        if not autocast_dtype(node, self._forms, self._used) or function_of(node) is None:
            return False
        device = next(self._forms[n].device for n in node.results if n and n in self._forms)
        key = _DISPATCH_KEYS.get(device, "AutocastCUDA")
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(node.op, key))

    def _fits(self, node: Node, function: Any) -> bool:
        if (results := self._results(node, function)) is None:
            return False
        used = {name: each for name, each in results.items() if name in self._used}
        return not any(wrong_dtypes(node, used, self._forms))

    def _results(self, node: Node, function: Any) -> dict[str, Any] | None:
        """None if PyTorch refuses the call, for which it has no one kind of error."""
        with contextlib.suppress(Exception):
            values = {name: self._operand(name) for name in node.reads()}
            made = called(node, function, values, self._forms, lambda f, a, k: f(*a, **k))
            return {name: each for name, each in zip(node.results, made, strict=False) if name}
        return None

    def _operand(self, name: str) -> Any:
        form = self._forms.get(name)
        return self._numbers[name] if form is None else example(form, None, self._symbols)


def wrong_dtypes(
    node: Node, results: Mapping[str, Any], forms: Mapping[str, Form]
) -> Iterator[str]:
    """Operands that were converted for the widest result leave the others to be rounded."""
    for name, value in results.items():
        if name in forms:
            ours, recorded = dtype_of(value), forms[name].dtype
            if ours != recorded and not (ours == node.operands_as and only_rounds(ours, recorded)):
                yield f"{node.op} gives {ours} here, but the file records {recorded}"


def _without_mask(node: Node) -> Node:
    """Attention takes a float32 mask beside 16-bit operands even with no autocast."""
    return replace(node, arguments={k: v for k, v in node.arguments.items() if k != "attn_mask"})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs each call on fake tensors that fails."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
