"""Ops that survive PyTorch's decomposition, and are a few calls of ours."""

from __future__ import annotations

import math
from typing import Any

from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .table import Call, decomposes


@decomposes("linalg_vector_norm")
def _vector_norm(
    call: Call,
    self: Tensor,
    ord: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    result = self.dtype if dtype is None else dtype.name
    x = call("_to_copy", self, dtype="float64" if result == "float64" else "float32")
    over = dim or [], keepdim
    if ord == 2:
        norm = call("sqrt", call("sum.dim_IntList", call("mul.Tensor", x, x), *over))
    elif ord == 0:
        norm = call("sum.dim_IntList", call("ne.Scalar", x, 0), *over)
    elif math.isinf(ord):
        norm = call("amax" if ord > 0 else "amin", call("abs", x), *over)
    else:
        total = call("sum.dim_IntList", call("pow.Tensor_Scalar", call("abs", x), ord), *over)
        norm = call("pow.Tensor_Scalar", total, 1 / ord)
    return call("_to_copy", norm, dtype=result)


@decomposes("exp2")
def _exp2(call: Call, self: Tensor) -> Any:
    return call("pow.Scalar", 2.0, self)


@decomposes("addmv")
def _addmv(call: Call, self: Tensor, mat: Tensor, vec: Tensor, **factors: Any) -> Any:
    columns = (call("view_copy", each, [each.numel, 1]) for each in (self, vec))
    return call("squeeze_copy.dim", call("addmm", next(columns), mat, next(columns), **factors), 1)


@decomposes("_trilinear")
def _trilinear(
    call: Call, i1: Tensor, i2: Tensor, i3: Tensor, unroll_dim: int = 1, **dims: list[int]
) -> Any:
    if dims != {"expand1": [1, 3], "expand2": [0], "expand3": [1, 2], "sumdim": [2, 3]}:
        raise Unsupported("only the form that `bilinear` makes is supported")
    (batch, left), (outputs, _, right) = i1.shape, i2.shape
    weights = call("view_copy", call("permute_copy", i2, [1, 0, 2]), [left, outputs * right])
    halfway = call("view_copy", call("mm", i1, weights), [batch, outputs, right])
    return call("squeeze_copy.dim", call("bmm", halfway, call("unsqueeze_copy", i3, 2)), 2)


@decomposes("empty_strided", "empty_permuted")
def _empty(call: Call, size: list[int], dtype: Any = None, **layout: Any) -> Any:
    return call("empty.memory_format", size, dtype=dtype)


@decomposes("sort", "sort.stable")
def _sort(
    call: Call, self: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Any:
    """Our `topk` keeps equal elements in order."""
    return call("topk", self, self.shape[dim] if self.shape else 1, dim, descending)


@decomposes("scatter_reduce.two")
def _scatter_reduce(
    call: Call,
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    if reduce not in ("sum", "mean"):
        raise Unsupported(f"only sum and mean are supported, not {reduce}")
    start = self if include_self else call("scatter.value", self, dim, index, 0)
    total = call("scatter_add", start, dim, index, src)
    if reduce == "sum":
        return total
    counts = call("full", self.shape, int(include_self), dtype="int32")
    counts = call("scatter_add", counts, dim, index, call("ones", src.shape, dtype="int32"))
    rounding = None if "float" in self.dtype else "floor"
    mean = call("div.Tensor_mode", total, call("clamp", counts, 1), rounding_mode=rounding)
    return call("_to_copy", mean, dtype=self.dtype)


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """Only the first result: the others serve the backward pass."""
    if mode not in (0, 1):
        raise Unsupported("only the modes sum and mean are supported")
    count, bags = indices.numel, offsets.numel - include_last_offset
    rows = call("embedding", weight, indices)
    if per_sample_weights is not None:
        rows = call("mul.Tensor", rows, call("view_copy", per_sample_weights, [count, 1]))
    # A row goes to the last bag that starts at or before it, and padding to a spare bag.
    places = call("_to_copy", offsets, dtype="int64")
    starts = call("full", [count + 1], 0, dtype="int64")
    starts = call("scatter_add", starts, 0, places, call("full_like", places, 1))
    bag = call("sub.Tensor", call("cumsum", call("slice_copy.Tensor", starts, 0, 0, count), 0), 1)
    bag = call("masked_fill.Scalar", bag, call("eq.Scalar", indices, padding_idx), bags)
    bag = call("view_copy", bag, [count, 1])

    def summed(values: Tensor) -> Any:
        zeros = call("zeros", [bags + 1, values.shape[1]], dtype=values.dtype)
        total = call("scatter_add", zeros, 0, call("expand_copy", bag, values.shape), values)
        return call("slice_copy.Tensor", total, 0, 0, bags)

    if mode == 0:
        return summed(rows)
    sizes = call("clamp", summed(call("full_like", bag, 1)), 1)
    return call("div.Tensor", summed(rows), sizes)
