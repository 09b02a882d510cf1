"""Reads and rewrites the GraphModule of a model. This imports PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")

_HALVES = (torch.bfloat16, torch.float16)


def op_of(node: Any) -> str:
    """Such as "add.Tensor", also for `add_`. Empty for what is no call of an op."""
    if (schema := getattr(getattr(node, "target", None), "_schema", None)) is None:
        return ""
    stem = schema.name.partition("::")[2].removesuffix("_")
    return f"{stem}.{schema.overload_name}".removesuffix(".")


def calls(module: Any, *ops: str) -> list[Any]:
    return [node for node in module.graph.nodes if op_of(node) in ops]


def operands(node: Any) -> list[Any]:
    """All of a call's arguments, in the order of its schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def is_weight(node: Any) -> bool:
    return getattr(node, "op", "") == "get_attr"


def call_before(node: Any, function: Callable[..., Any], *args: Any) -> Any:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args)


def replace_call(node: Any, function: Callable[..., Any], *args: Any) -> Any:
    replace(node, made := call_before(node, function, *args))
    return made


def replace(node: Any, by: Any) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)


def rebuilt(module: Any) -> Any:
    """Once its graph has changed; without the calls and weights that are no longer used."""
    module.graph.eliminate_dead_code()
    return torch.fx.GraphModule(module, module.graph)


def widened_tensor(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def widened(module: Any) -> Any:
    """With float32 in place of the 16-bit floats."""

    def wide(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

    for node in module.graph.nodes:
        if is_weight(node):
            setattr(module, node.target, widened_tensor(getattr(module, node.target)))
        node.args = tuple(map(wide, node.args))
        node.kwargs = {name: wide(value) for name, value in node.kwargs.items()}
    return rebuilt(module)


def unrounded(module: Any) -> Any:
    """An activation that is quantized and then dequantized only saturates instead."""
    for node in list(module.graph.nodes):
        if not op_of(node).startswith("dequantize_"):
            continue
        source = operands(node)[0]
        if not op_of(source).startswith("quantize_") or is_weight(value := operands(source)[0]):
            continue
        if op_of(source) == "quantize_per_tensor":
            _, scale, zero, low, high, _ = operands(source)
            replace_call(node, torch.clamp, value, (low - zero) * scale, (high - zero) * scale)
        else:
            replace_call(node, torch.clone, value)
    return rebuilt(module)
