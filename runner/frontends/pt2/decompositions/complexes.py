"""Complex tensors inside a model, as rotary embeddings use them: each is a pair of real ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .table import Call

MAKERS = ("aten::view_as_complex", "aten::view_as_complex_copy", "aten::polar", "aten::complex")
_ON_EACH_PART = frozenset(
    f"aten::{name}"
    for name in (
        *("view_copy", "unsqueeze_copy", "squeeze_copy.dim", "squeeze_copy.dims", "permute_copy"),
        *("slice_copy.Tensor", "select_copy.int", "expand_copy", "alias_copy", "clone"),
        *("index.Tensor", "index_select"),
    )
)


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imaginary: Tensor


def is_complex(value: Any) -> bool:
    return isinstance(value, Pair) or (isinstance(value, Tensor) and value.dtype in dtypes.COMPLEX)


def on_complex(call: Call, op: str, arguments: Mapping[str, Any]) -> Any:
    def unstacked(stacked: Tensor) -> Pair:
        return Pair(*(call("select_copy.int", stacked, -1, part) for part in (0, 1)))

    def times(a: Any, b: Any) -> Any:
        return call("mul.Tensor", a, b)

    operands = [
        unstacked(call("view_as_real_copy", each))
        if is_complex(each) and type(each) is Tensor
        else each
        for each in arguments.values()
    ]
    match op.removeprefix("aten::"), *operands:
        case "view_as_complex" | "view_as_complex_copy", Tensor() as stacked:
            return unstacked(stacked)
        case "polar", Tensor() as length, Tensor() as angle:
            return Pair(times(length, call("cos", angle)), times(length, call("sin", angle)))
        case "complex", Tensor() as a, Tensor() as b if a.shape == b.shape:
            return Pair(a, b)
        case "view_as_real_copy", Pair(a, b):
            return call("stack", [a, b], -1)
        case "mul.Tensor", Pair(a, b), Pair(c, d):
            real = call("sub.Tensor", times(a, c), times(b, d))
            return Pair(real, call("add.Tensor", times(a, d), times(b, c)))
        case ("mul.Tensor", Pair(a, b), factor) | ("mul.Tensor", factor, Pair(a, b)):
            return Pair(times(a, factor), times(b, factor))
        case _, Pair(a, b), *_ if op in _ON_EACH_PART:
            return Pair(*(call(op, **{**arguments, "self": part}) for part in (a, b)))
    raise Unsupported("complex tensors can only be made, moved, multiplied and taken apart")
