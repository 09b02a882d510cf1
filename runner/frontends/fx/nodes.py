"""The nodes of an FX graph of ATen calls, in the form that those of a `.pt2` archive take."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Sequence
from typing import Any

from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.errors import Unsupported

from ..pt2.archive import Damage
from ..pt2.arithmetic import Size, parse
from ..pt2.graph import ExportedGraph, Form, Node, Ref, Word
from ..pt2.sizes import INTEGER
from ..pt2.torch_calls import dtype_of, torch

FxNode = Any
_sympy: Any = importlib.import_module("sympy")
# AOTAutograd adds these after it has decomposed the graph, for arithmetic on dynamic floats.
_ALIASES = {
    torch.ops.aten.true_divide.Tensor: torch.ops.aten.div.Tensor,
    torch.ops.prims.convert_element_type.default: torch.ops.aten._to_copy.default,
}


def op_of(node: FxNode) -> str:
    """Such as "aten::add.Tensor" or "_operator.mul"."""
    target = _ALIASES.get(node.target, node.target)
    if isinstance(target, torch._ops.OpOverload):
        return str(target.name())
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


def is_item(node: FxNode) -> bool:
    """Whether it picks one of another node's results."""
    return node.op == "call_function" and node.target is operator.getitem


def is_tensor(node: FxNode) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def exported(
    inputs: Sequence[FxNode], nodes: Sequence[FxNode], outputs: Sequence[FxNode]
) -> ExportedGraph:
    """Raises Unsupported for a value that no program can hold."""
    forms = {node.name: form_of(node.meta["val"]) for node in inputs if is_tensor(node)}
    names = {node: node.name for node in inputs}
    calls = []
    for node in nodes:
        if is_item(node):
            names[node] = f"{node.args[0].name}__{node.args[1]}"
            continue
        names[node], made = node.name, node.meta.get("val")
        results = {} if made is None else {node.name: made}
        if isinstance(made, list | tuple):
            results = {f"{node.name}__{place}": each for place, each in enumerate(made)}
        forms |= {n: form_of(x) for n, x in results.items() if isinstance(x, torch.Tensor)}
        arguments = {key: _argument(value, names) for key, value in _by_name(node).items()}
        named = tuple(None if each is None else name for name, each in results.items())
        calls.append(Node(op_of(node), arguments, named))
    given, returned = (tuple(Ref(names[node]) for node in each) for each in (inputs, outputs))
    return ExportedGraph(given, tuple(calls), returned, forms)


def form_of(value: Any) -> Form:
    """Of a fake tensor, or of a symbolic integer."""
    if not isinstance(value, torch.Tensor):
        return Form(INTEGER, (_size(value),), (), 0, (example_of(value),))
    if value.device.type != "cpu" or value.layout != torch.strided or value.is_nested:
        raise Unsupported("it is not a strided tensor on the CPU")
    if dtype_of(value) not in NUMPY_DTYPES or value.is_conj() or value.is_neg():
        raise Unsupported(f"it is a {dtype_of(value)} tensor that no op here takes")
    shape, strides = (tuple(map(_size, sizes)) for sizes in (value.shape, value.stride()))
    traced = tuple(map(example_of, value.shape))
    return Form(dtype_of(value), shape, strides, _size(value.storage_offset()), traced)


def example_of(number: Any) -> Any:
    """The value that a symbolic number had when it was traced. Reading it adds no guard."""
    if isinstance(number, bool | int | float):
        return number
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    if not is_symbolic or number.node.hint is None:
        raise Unsupported("it depends on data")
    return number.node.pytype(number.node.hint)


def _size(size: Any) -> Size:
    example: int = example_of(size)
    if isinstance(size, int) or size.node.expr.is_number:
        return example
    try:
        return parse(_sympy.srepr(size.node.expr))
    except Damage as error:
        raise Unsupported(str(error)) from None


def _by_name(node: FxNode) -> dict[str, Any]:
    schema = getattr(_ALIASES.get(node.target, node.target), "_schema", None)
    names = [each.name for each in schema.arguments] if schema else map(str, range(len(node.args)))
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _argument(value: Any, names: dict[FxNode, str]) -> Any:
    if isinstance(value, torch.fx.Node):
        return Ref(names[value])
    if isinstance(value, list | tuple):
        return [_argument(item, names) for item in value]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device):
        return Word(str(value).removeprefix("torch."))
    if value is None or isinstance(value, bool | int | float | complex | str):
        return value
    raise Unsupported(f"it takes a {type(value).__name__}")
