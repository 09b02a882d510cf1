"""PyTorch's wrapper for a custom op that writes in place, where it writes views or lists.

The wrapper names the tensors behind the views, and describes each view in arguments that start
with `_`. It gives the op's results, or one None, and then the new values of those tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor, reach

from .decompositions.table import Call
from .graph import ExportedGraph, Ref

_SLICED = ("slice_dim", "slice_start", "slice_end")
_STRIDED = ("size", "stride", "storage_offset")
# From a base's number and a tensor of its shape, the view with that size, stride and offset.
Strided = Callable[[int, Tensor, Any, Any, Any], Any]


@dataclass(frozen=True)
class _View:
    base: int
    sliced: tuple[Any, ...]  # dim, start and end
    strided: tuple[Any, ...]  # size, stride and offset


def call_on_views(
    call: Call, strided: Strided, written: tuple[str, ...], arguments: Mapping[str, Any]
) -> tuple[list[Any], list[Tensor]]:
    """The op's results, and the new values of the bases."""
    bases, given = list(arguments["_all_bases"]), list[tuple[_View, Tensor]]()

    def taken(view: _View, whole: Tensor) -> Any:
        if view.strided:
            return strided(view.base, whole, *view.strided)
        return (
            call("slice_copy.Tensor", whole, *view.sliced) if view.sliced else call("clone", whole)
        )

    def marks(prefix: str, keys: tuple[str, ...]) -> tuple[Any, ...]:
        return tuple(arguments[name] for key in keys if (name := f"{prefix}_{key}") in arguments)

    def operand(prefix: str) -> Any:
        if (length := arguments.get(f"{prefix}_length")) is not None:
            return [operand(f"{prefix}_{number}") for number in range(length)]
        if (base := arguments.get(f"{prefix}_base_index")) is None:
            return None
        view = _View(base, marks(prefix, _SLICED), marks(prefix, _STRIDED))
        given.append((view, taken(view, bases[base])))
        return given[-1][1]

    plain = {key: each for key, each in arguments.items() if key != "0" and key[0] != "_"}
    made = call(arguments["0"], **plain, **{name: operand(f"_{name}") for name in written})
    for number, base in enumerate(bases):
        _require_apart(base, [view for view, _ in given if view.base == number])
    for view, new in given:
        base = bases[view.base]
        if view.strided:
            places = taken(view, call("view_copy", call("arange", base.numel), base.shape))
            flat = call("index_put", call("view_copy", base, [base.numel]), [places], new)
            new = call("view_copy", flat, base.shape)
        elif view.sliced:
            new = call("slice_scatter", base, new, *view.sliced)
        bases[view.base] = new
    return made if isinstance(made, list) else [made], bases


def write_backs(graph: ExportedGraph) -> set[tuple[str | None, ...]]:
    """The results of the copies by which PyTorch gives a written argument its new value."""
    written = {name for node in graph.nodes if node.copied for name in node.results}
    found = set()
    for node in graph.nodes:
        target, source = node.arguments.get("self"), node.arguments.get("src")
        if (
            node.op == "aten::copy"
            and type(target) is type(source) is Ref
            and source.name in written
        ):
            old, new = graph.forms.get(target.name), graph.forms.get(source.name)
            if old and new and (old.dtype, old.shape) == (new.dtype, new.shape):
                found.add(node.results)
    return found


def _require_apart(base: Tensor, views: list[_View]) -> None:
    """The op is given copies, so a write through one view would not show in another."""
    if len(views) < 2:
        return
    far = (view.strided[2] + reach(*view.strided[:2]) for view in views if view.strided)
    memory, arrays = np.empty(max([base.numel, *far]) + 1, np.uint8), list[Any]()
    for view in views:
        array = memory[: base.numel].reshape(base.shape)
        if view.strided:
            size, stride, offset = view.strided
            array = np.lib.stride_tricks.as_strided(memory[offset:], size, stride)
        elif view.sliced:
            dim, start, end = view.sliced
            array = array.swapaxes(0, dim)[start:end]
        if any(np.shares_memory(array, other) for other in arrays):
            raise Unsupported("it writes two views that overlap")
        arrays.append(array)
