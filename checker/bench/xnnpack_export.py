"""Exports a module for XNNPACK, or one call as a cached program that XNNPACK runs whole."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import io
import logging
import operator
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from opforge.core.arrays import Array, describe
from opforge.core.binding import Arguments
from opforge.core.errors import Unsupported
from opforge.core.op import OpDef
from opforge.core.system import cache

from ..adapters.executorch_shim import cache_entry, runtime_identity
from ..adapters.torch_calls import as_torch, exact_overload
from ..tensors import tensors_in
from .workloads import Item

_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_PRODUCT_WEIGHTS = {"aten::mm": ("mat2",), "aten::addmm": ("self", "mat2")}


def program_inputs(op: OpDef, arguments: Arguments) -> list[Array]:
    """All but the weights, which XNNPACK takes only as constants, to be packed in advance."""
    weights = _PRODUCT_WEIGHTS.get(op.schema.name, _WEIGHTS)
    return tensors_in([value for name, value in arguments.items() if name not in weights])


def delegated_program(op: OpDef, arguments: Arguments) -> bytes:
    inputs = program_inputs(op, arguments)

    def outline(value: Any) -> object:
        if isinstance(value, list):
            return [*map(outline, value)]
        if not isinstance(value, np.ndarray):
            return value
        is_weight = all(value is not each for each in inputs)
        return describe(value), is_weight and hashlib.sha256(value.tobytes()).hexdigest()

    program = b""
    if inputs and not any(param.mutable or param.is_seed for param in op.schema.params):
        call = repr([op.schema.name, *map(outline, arguments.values())])
        key = [runtime_identity(), Path(__file__).read_bytes(), call.encode()]
        entry = cache_entry(op.schema.short_name, ".pte", key)
        program = cache.contents(entry, lambda to: to.write_bytes(_export(op, arguments)))
    if not program:
        raise Unsupported("it does not take such a call")
    return program


def delegated(module: Any, inputs: tuple[Any, ...]) -> Any:
    """In the edge dialect, with all that XNNPACK takes given to it."""
    torch, exir = map(importlib.import_module, ("torch", "executorch.exir"))
    xnnpack = importlib.import_module("executorch.backends.xnnpack.partition.xnnpack_partitioner")
    exported = torch.export.export(module, inputs)
    return exir.to_edge_transform_and_lower(exported, partitioner=[xnnpack.XnnpackPartitioner()])


def as_program(edge: Any, **settings: bool) -> bytes:
    """Its caller owns the memory of the inputs and outputs."""
    exir, passes = map(importlib.import_module, ("executorch.exir", "executorch.exir.passes"))
    planning = passes.MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = exir.ExecutorchBackendConfig(memory_planning_pass=planning, **settings)
    return bytes(edge.to_executorch(config).buffer)


def _export(op: OpDef, arguments: Arguments) -> bytes:
    """Empty unless the delegate takes all of the call."""
    logging.disable(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        torch = importlib.import_module("torch")
        edge = delegated(*_as_module(torch, op, arguments))
        nodes = edge.exported_program().graph.nodes
        calls = {node.target for node in nodes if node.op == "call_function"} - {operator.getitem}
        is_whole = calls == {torch.ops.higher_order.executorch_call_delegate}
        return as_program(edge) if is_whole else b""


def _as_module(torch: Any, op: OpDef, arguments: Arguments) -> tuple[Any, tuple[Any, ...]]:
    if (function := exact_overload(torch, op.schema.name)) is None:
        raise Unsupported("no such op")
    call, inputs = Item(op, arguments).call, program_inputs(op, arguments)
    module = torch.nn.Module()
    weights = [t for t in tensors_in([*arguments.values()]) if all(t is not i for i in inputs)]
    for number, weight in enumerate(weights):
        parameter = torch.nn.Parameter(as_torch(torch, weight), requires_grad=False)
        module.register_parameter(f"weight{number}", parameter)

    def forward(*given: Any) -> Any:
        tensors = dict(zip(map(id, inputs), given, strict=True))
        tensors |= {id(weight): getattr(module, f"weight{n}") for n, weight in enumerate(weights)}
        own = call.converted(lambda v: tensors[id(v)] if id(v) in tensors else as_torch(torch, v))
        return function(*own.args, **own.kwargs)

    module.forward = forward
    return module, tuple(as_torch(torch, array) for array in inputs)
