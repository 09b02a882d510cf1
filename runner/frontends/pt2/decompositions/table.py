"""A decomposition takes a function that adds a step, then the arguments of PyTorch's schema."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opforge.core.tensor import Tensor

Call = Callable[..., Any]
Decomposition = Callable[..., Any]

ASSERT = "aten::_assert_async.msg"  # `call` takes it too, with one bool and a message
DECOMPOSITIONS: dict[str, Decomposition] = {}
# For ops of the registry, where a model uses only their first result.
WITHOUT_INDICES: dict[str, Decomposition] = {}
# For ops of the registry, where a number among the arguments was read from a tensor. It is 0-d.
AT_ITEM: dict[str, Decomposition] = {}


_USUAL_OVERLOADS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"), ".Tensor"),
    **dict.fromkeys(("copysign", "searchsorted", "slice_copy"), ".Tensor"),
    "masked_fill": ".Scalar",
    "select_copy": ".int",
    "where": ".self",
}


class Steps:
    """`Steps(call).mul(a, b)` is `call("mul.Tensor", a, b)`, for formulas of many steps."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Call:
        return functools.partial(self._call, name + _USUAL_OVERLOADS.get(name, ""))


def refuse_any(call: Call, wrong: Any, message: str) -> None:
    call(ASSERT, call("logical_not", call("any", wrong)), message)


def qualified(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


def decomposes(
    *names: str, into: dict[str, Decomposition] = DECOMPOSITIONS
) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        into.update({name if "::" in name else f"aten::{name}": decomposition for name in names})
        return decomposition

    return register


def flat(call: Call, x: Tensor) -> Any:
    return call("view_copy", x, [x.numel])


def widened(call: Call, x: Tensor) -> Any:
    """As a float that steps can compute in, so that their result is rounded only once."""
    return x if x.dtype in ("float32", "float64") else call("_to_copy", x, dtype="float32")
