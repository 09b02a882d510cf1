"""A model's assertions on data, and the arithmetic on `tensor.item()` that leads to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .arithmetic import calculate
from .decompositions.table import Call
from .graph import ExportedGraph, Ref

_RANGES = {"aten::sym_constrain_range": None, "aten::sym_constrain_range_for_size": 0}  # least
ASSERTIONS = frozenset(
    {"aten::_assert_async", "aten::_assert_async.msg", "aten::_assert_scalar", *_RANGES}
)
_COMPARISONS = {f"_operator.{n}": f"{n}.Tensor" for n in ("eq", "ne", "lt", "le", "gt", "ge")}
_ON_BITS = {"_operator.and_": "bitwise_and.Tensor", "_operator.or_": "bitwise_or.Tensor"}
_ARITHMETIC = {
    **{f"_operator.{name}": f"{name}.Tensor" for name in ("add", "sub", "mul")},
    **_COMPARISONS,
    **_ON_BITS,
    "_operator.mod": "remainder.Tensor",
    "_operator.pow": "pow.Tensor_Tensor",
    "_operator.lshift": "bitwise_left_shift.Tensor",
    "_operator.rshift": "bitwise_right_shift.Tensor",
    "_operator.neg": "neg",
    "_operator.pos": "clone",
    "torch.sym_max": "maximum",
    "torch.sym_min": "minimum",
}
_IN_FLOATS = {
    "_operator.truediv": "div.Tensor",
    "torch.sym_float": "clone",
    **dict.fromkeys(("torch._sym_sqrt", "torch.sym_sqrt", "math.sqrt"), "sqrt"),
}
_TO_INTEGER = {
    **{f"math.{name}": name for name in ("trunc", "floor", "ceil")},
    "torch.sym_int": "trunc",
    "builtins.round": "round",
}


def conditions(call: Call, op: str, arguments: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """What must be true, as a number or as a tensor of one element, each with its message."""
    subject, *rest = arguments.values()
    if op not in _RANGES:
        yield subject, str(rest[0]) if rest else "a tensor is zero"
        return
    low, high = arguments.get("min"), arguments.get("max")
    limits = ("ge", "least", _RANGES[op] if low is None else low), ("le", "most", high)
    for comparison, word, limit in limits:
        if limit is not None:
            holds = on_items(call, f"_operator.{comparison}", [subject, limit])
            yield holds, f"a number must be at {word} {limit}"


def truisms(graph: ExportedGraph) -> set[str | None]:
    """The conditions that a view's offset is not negative. PyTorch asserts one for a slice whose
    start comes from data, and does not record what that offset is."""
    offsets = (node.results for node in graph.nodes if node.op == "aten::sym_storage_offset")
    operands = [[Ref(name), 0] for (name,) in offsets if name]
    tests = (node for node in graph.nodes if node.op == "_operator.ge")
    return {node.results[0] for node in tests if [*node.arguments.values()] in operands}


def refuse_zero(call: Call, condition: Tensor) -> None:
    """Adds steps, the last of which is refused unless the condition holds. It is an integer
    division, whose divisor every backend checks in its turn."""
    if condition.numel != 1:
        raise Unsupported(f"its condition is {condition}, but must have one element")
    call(
        "fmod.Tensor",
        1,
        condition if condition.dtype == "bool" else call("ne.Scalar", condition, 0),
    )


def on_items(call: Call, function: str, values: Sequence[Any]) -> Any:
    """One of Python's operations on numbers, some of which may be 0-d tensors."""
    if not any(isinstance(value, Tensor) for value in values):
        return calculate(function, *values)
    if function == "torch.sym_not":
        return call("logical_not", *values)
    if function == "torch.sym_ite":
        return call("where.self", _as(call, values[0], "bool"), *_alike(call, function, values[1:]))
    operands = _alike(call, function, values)
    if function == "_operator.floordiv":
        return call("div.Tensor_mode", *operands, rounding_mode="floor")
    if function in _TO_INTEGER:
        return _as(call, call(_TO_INTEGER[function], *operands), "int64")
    return call((_ARITHMETIC | _IN_FLOATS)[function], *operands)


def _alike(call: Call, function: str, values: Sequence[Any]) -> list[Tensor]:
    kinds = {v.dtype if isinstance(v, Tensor) else type(v).__name__ for v in values}
    if function in _IN_FLOATS or not kinds.isdisjoint({"float", *dtypes.FLOATS}):
        # Python's floats are float64, which some backends lack and most comparisons do not need.
        is_exact = function in _COMPARISONS and all(map(_is_float32, values))
        dtype = "float32" if is_exact else "float64"
    else:
        dtype = "bool" if kinds == {"bool"} and function in _ON_BITS else "int64"
    return [_as(call, value, dtype) for value in values]


def _is_float32(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == "float32"
    with np.errstate(over="ignore"):
        return bool(float(np.float32(value)) == value)


def _as(call: Call, value: Any, dtype: str) -> Tensor:
    if not isinstance(value, Tensor):
        value = call("scalar_tensor", value, dtype=dtype)
    converted: Tensor = value if value.dtype == dtype else call("_to_copy", value, dtype=dtype)
    return converted
