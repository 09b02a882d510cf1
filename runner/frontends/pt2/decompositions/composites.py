"""Ops of which a model needs less than their whole meaning."""

from __future__ import annotations

from typing import Any

from opforge.core.tensor import Tensor

from .table import WITHOUT_INDICES, Call, decomposes


@decomposes("empty_strided", "empty_permuted")
def _empty(call: Call, size: list[int], dtype: Any = None, **layout: Any) -> Any:
    return call("empty.memory_format", size, dtype=dtype)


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


# The second result of these is a mask that only their gradients use.


@decomposes("fake_quantize_per_tensor_affine_cachemask")
def _fake_quantize_per_tensor(call: Call, **arguments: Any) -> list[Tensor]:
    return [call("fake_quantize_per_tensor_affine", **arguments)]


@decomposes("fake_quantize_per_channel_affine_cachemask")
def _fake_quantize_per_channel(call: Call, **arguments: Any) -> list[Tensor]:
    return [call("fake_quantize_per_channel_affine", **arguments)]
