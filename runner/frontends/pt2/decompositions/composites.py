"""Ops of which a model needs less than their whole meaning."""

from __future__ import annotations

from typing import Any

from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .table import WITHOUT_INDICES, Call, decomposes


@decomposes("empty_strided", "empty_permuted")
def _empty(call: Call, size: list[int], dtype: Any = None, **layout: Any) -> Any:
    return call("empty.memory_format", size, dtype=dtype)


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


@decomposes("adaptive_max_pool2d", "adaptive_max_pool3d", into=WITHOUT_INDICES)
def _adaptive_max_pool(call: Call, self: Tensor, output_size: list[int]) -> Any:
    """Far quicker. Along each dim, a window repeats its last place to match the longest."""
    x = self
    for dim, count in enumerate(output_size, self.rank - len(output_size)):
        size = x.shape[dim]
        longest = size // count if size % count == 0 else size // count + 2
        if size % count:
            scaled = call("view_copy", call("arange.start_step", 0, count * size, size), [count, 1])
            first = call("floor_divide", scaled, count)
            last = call("floor_divide", call("add.Scalar", scaled, size - 1), count)
            places = call("minimum", call("add.Tensor", first, call("arange", longest)), last)
            x = call("index_select", x, dim, call("view_copy", places, [count * longest]))
        windows = call("view_copy", x, [*x.shape[:dim], count, longest, *x.shape[dim + 1 :]])
        x = call("amax", windows, [dim + 1])
    return x
