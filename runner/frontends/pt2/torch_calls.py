"""One node of a graph as a call of PyTorch's. This imports PyTorch."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .arithmetic import NUMBER_OPS, calculate, size_of
from .graph import Form, Node, Ref, Word, substituted
from .precision import CAST_BY_AUTOCAST
from .sizes import INTEGER

torch: Any = importlib.import_module("torch")

Results = Sequence[Any]
Caller = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # of a function, args and kwargs
Finder = Callable[[str], Any]  # from an op's name to its overload in `torch.ops`, or None
_SYMBOLIC = ("sym_max", "sym_min", "sym_not", "sym_float", "sym_int", "sym_ite", "_sym_sqrt")


def overload(name: str) -> Any:
    namespace, _, short = name.partition("::")
    stem, _, variant = short.partition(".")
    if namespace not in ("aten", "prims") or not torch._C._dispatch_has_kernel(name):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), stem), variant or "default")


def function_of(node: Node, find: Finder = overload) -> Callable[..., Any] | None:
    """None unless it is arithmetic, or a tensor op that `find` knows and that names no file."""
    if node.op in NUMBER_OPS:
        if (name := node.op.removeprefix("torch.")) in _SYMBOLIC:
            return getattr(torch, name)  # type: ignore[no-any-return]
        return lambda *values: calculate(node.op, *values)
    op = find(node.op)
    names = {argument.name for argument in op._schema.arguments} if op else set()
    return op if op and "filename" not in names and names.issuperset(node.arguments) else None


def looked_up(argument: Any, values: Mapping[str, Any]) -> Any:
    def named(each: Ref | Word) -> Any:
        if isinstance(each, Ref):
            return values[each.name]
        return torch.device("cpu") if each.name == "cpu" else getattr(torch, each.name)

    return substituted(argument, named)


def called(
    node: Node, function: Any, values: Mapping[str, Any], forms: Mapping[str, Form], call: Caller
) -> Results:
    if node.operands_as:
        values = {name: values[name] for name in node.reads()}
        for name in values:
            if name in forms and forms[name].dtype in {*CAST_BY_AUTOCAST} - {node.operands_as}:
                values[name] = converted(values[name], node.operands_as, call)
    arguments = {key: looked_up(each, values) for key, each in node.arguments.items()}
    if node.op in NUMBER_OPS:
        return [call(function, tuple(arguments.values()), {})]
    if node.operands_as and "half_to_float" in arguments:
        arguments["half_to_float"] = False
    args, returns = [], function._schema.returns
    for parameter in function._schema.arguments:
        if parameter.kwarg_only or parameter.name not in arguments:
            break
        args.append(arguments.pop(parameter.name))
    made = call(function, tuple(args), arguments)
    if len(returns) == 1 and not isinstance(returns[0].type, torch.ListType):
        return [made]
    return [call(operator.getitem, (made, i), {}) for i in range(len(node.results))]


def converted(tensor: Any, dtype: str, call: Caller) -> Any:
    return call(torch.ops.aten.to.dtype, (tensor, getattr(torch, dtype)), {})


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def example(form: Form, shape: Sequence[int] | None, symbols: Mapping[str, int]) -> Any:
    """Its memory is never touched."""
    sizes = [size_of(size, symbols) for size in form.shape] if shape is None else list(shape)
    if form.dtype == INTEGER:
        return sizes[0]
    strides = [size_of(stride, symbols) for stride in form.strides]
    return torch.empty_strided(sizes, strides, dtype=getattr(torch, form.dtype))
