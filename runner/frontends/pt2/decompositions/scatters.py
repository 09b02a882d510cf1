"""Rare ops that write where an index says."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from opforge.core.tensor import Tensor

from .table import Call, Steps, decomposes, flat, widened

_REDUCTIONS = {"add": "sum", "multiply": "prod"}


@decomposes("_index_put_impl")
def _index_put(call: Call, unsafe: bool = False, **arguments: Any) -> Any:
    return call("index_put", **arguments)


@decomposes("put")
def _put(call: Call, self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    elements = call(
        "index_put", flat(call, self), [flat(call, index)], flat(call, source), accumulate
    )
    return call("view_copy", elements, self.shape)


@decomposes("scatter.reduce")
def _scatter(call: Call, reduce: str, **arguments: Any) -> Any:
    return call("scatter_reduce.two", **arguments, reduce=_REDUCTIONS[reduce])


@decomposes("scatter.value_reduce")
def _scatter_value(call: Call, self: Tensor, index: Tensor, value: Any, **rest: Any) -> Any:
    src = call("full", index.shape, value, dtype=self.dtype)
    return _scatter(call, self=self, index=index, src=src, **rest)


@decomposes("embedding_renorm")
def _renorm(call: Call, self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Any:
    """A row that is named twice is written twice, with the same values."""
    t = Steps(call)
    ids = flat(call, indices)
    rows = call("index.Tensor", self, [ids])
    norms = t.linalg_vector_norm(widened(call, rows), norm_type, [1], True)
    scales = t.div(max_norm, t.add(norms, 1e-7))
    shrunk = call("_to_copy", t.mul(rows, scales), dtype=self.dtype)
    is_long = t.gt(norms, max_norm)
    return t.index_put(self, [ids], t.where(is_long, shrunk, rows))


@decomposes("nonzero_static")
def _nonzero_static(call: Call, self: Tensor, size: int, fill_value: int = -1) -> Any:
    """Each element that is not zero goes to its row, and the others to a spare one."""
    t = Steps(call)
    is_set = t.ne(flat(call, self), 0)
    rows = t.where(is_set, t.clamp(t.sub(t.cumsum(is_set, 0), 1), None, size), size)
    found = call("scatter.src", t.full([size + 1], -1), 0, rows, t.arange(self.numel))
    places = t.view_copy(t.slice_copy(found, 0, 0, size), [size, 1])
    columns = [
        call(
            "remainder.Scalar",
            t.floor_divide(places, max(math.prod(self.shape[dim + 1 :]), 1)),
            max(count, 1),
        )
        for dim, count in enumerate(self.shape)
    ]
    if not columns:
        return call("empty.memory_format", [size, 0], dtype="int64")
    return t.where(t.ge(places, 0), t.cat(columns, 1), fill_value)


def _max_pool_backward(
    axes: int, call: Call, grad_output: Tensor, self: Tensor, indices: Tensor, **_: Any
) -> Any:
    t = Steps(call)
    planes = math.prod(self.shape[:-axes])
    zeros = t.zeros([planes, math.prod(self.shape[-axes:])], dtype=self.dtype)
    shape = [planes, math.prod(indices.shape[-axes:])]
    picks, terms = (t.view_copy(x, shape) for x in (indices, grad_output))
    return t.view_copy(t.scatter_add(zeros, 1, picks, terms), self.shape)


for _axes in (2, 3):
    _names = (f"{kind}_max_pool{_axes}d_backward" for kind in ("adaptive", "fractional"))
    decomposes(*_names)(partial(_max_pool_backward, _axes))
decomposes("max_pool3d_with_indices_backward")(partial(_max_pool_backward, 3))
