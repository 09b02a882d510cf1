"""`call` and `program` that give torch tensors, and the backend of `torch.compile`. Importing
this imports PyTorch.

y = opforge.torch.call("gelu", x)
net = opforge.torch.program("model.pt2")
fast = torch.compile(model, backend="opforge")
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import load
from .api.routes import Routes
from .core.arrays import flatten
from .core.binding import as_array, written_values
from .core.errors import BadInput, did_you_mean
from .core.system.forking import delaying_fork
from .core.tensor import dense_strides
from .core.torch_tensors import as_result, is_torch_tensor
from .runner.backends import get_backend
from .runner.frontends.torch_formats import orders_of

if TYPE_CHECKING:
    from .runner.runnable import Runnable
    from .runner.runnable_model import RunnableModel

__all__ = ["call", "compile_graph", "program"]

_torch: Any = importlib.import_module("torch")
_ops = load()


def _call(
    op: str,
    /,
    *args: Any,
    backend: str = "cpu",
    seed: int | None = None,
    out: Any = None,
    **kwargs: Any,
) -> Any:
    """As `opforge.call`, but results are torch tensors, in the memory format that PyTorch would
    give. A tensor that is written and returned, or given as `out`, comes back as itself."""
    result, chosen, arguments = _ops.routed_call(_routes, op, args, kwargs, backend, seed, out)
    schema, arrays = chosen.schema, flatten(result)
    if returned := schema.returned_argument:
        names = [param.name for param in schema.params if param.mutable]
        out = written_values(schema, args, kwargs)[names.index(returned)]
    if returned or out is not None:
        own = out if isinstance(out, list | tuple) else [out]
        tensors = [
            x if is_torch_tensor(x) else as_result(as_array(op, "out", x, True)) for x in own
        ]
        if not returned:
            get_backend(backend).note_orders(chosen, args, kwargs, [])
    else:
        orders = orders_of(chosen, arguments, arrays)
        tensors = list(map(_in_order, map(as_result, arrays), orders))
        get_backend(backend).note_orders(chosen, args, kwargs, orders)
    return type(result)(tensors) if isinstance(result, list | tuple) else tensors[0]


def _in_order(tensor: Any, order: list[int] | None) -> Any:
    if order is None:
        return tensor
    strides = dense_strides(tensor.shape, order)
    if all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, strides, tensor.stride(), strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


_routes = Routes(_call, gives_torch=True)
if TYPE_CHECKING:
    call = _call
else:
    call = _routes.entry
    call.__name__ = call.__qualname__ = "call"


@delaying_fork()
def program(
    path: str | os.PathLike[str],
    *,
    backend: str = "cpu",
    fold: bool = True,
    seed: int | None = None,
) -> Runnable | RunnableModel:
    """As `opforge.program`, but results are torch tensors. A model's have the memory format that
    they had when it was exported."""
    return _ops.ready_program(path, backend, fold, seed, gives_torch=True)


def compile_graph(
    graph: Any,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """What `torch.compile(model, backend="opforge")` calls for each graph. `options` may name a
    "registry" with more ops, and one of our backends as "backend". `mode` is for Inductor, and
    is ignored."""
    from .runner.dynamo.backend import compiled

    chosen = {"backend": "cpu", "registry": None, **(options or {})}
    backend, registry = chosen.pop("backend"), chosen.pop("registry")
    for name in chosen:
        hint = did_you_mean(name, ["backend", "registry"]) or "; it has 'backend' and 'registry'"
        raise BadInput(f"the opforge backend has no option '{name}'{hint}")
    return compiled(graph, examples, load(registry) if registry else _ops, get_backend(backend))
