"""Pooling in one dim is that of a single row. In three, it is of each plane and then the depth."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from opforge.core.tensor import Tensor

from .table import Call, decomposes


def _as_one_row(call: Call, op: str, self: Tensor, *args: Any) -> Any:
    return call("squeeze_copy.dim", call(op, call("unsqueeze_copy", self, -2), *args), -2)


@decomposes("adaptive_avg_pool1d")
def _adaptive_avg_pool1d(call: Call, self: Tensor, output_size: list[int]) -> Any:
    return _as_one_row(call, "_adaptive_avg_pool2d", self, [1, *output_size])


@decomposes("avg_pool1d")
def _avg_pool1d(
    call: Call,
    self: Tensor,
    kernel_size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    window = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding]
    return _as_one_row(call, "avg_pool2d", self, *window, ceil_mode, count_include_pad)


def _planes_then_depth(
    call: Call, self: Tensor, pool: Callable[[Tensor, bool], Tensor]
) -> tuple[Tensor, Tensor]:
    """Gives the result, and the pooled planes. `pool` is told whether it has the depth's turn."""
    *outer, depth, height, width = self.shape
    planes = pool(call("view_copy", self, [math.prod(outer), depth, height, width]), False)
    batch, _, height, width = planes.shape
    pooled = pool(call("view_copy", planes, [batch, 1, depth, height * width]), True)
    return call("view_copy", pooled, [*outer, pooled.shape[2], height, width]), planes


def _part(sizes: Sequence[int], of_depth: bool, neutral: int) -> list[int]:
    depth, height, width = [*sizes] * 3 if len(sizes) == 1 else sizes
    return [depth, neutral] if of_depth else [height, width]


@decomposes("_adaptive_avg_pool3d")
def _adaptive_avg_pool3d(call: Call, self: Tensor, output_size: list[int]) -> Any:
    def pool(x: Tensor, of_depth: bool) -> Any:
        return call("_adaptive_avg_pool2d", x, _part(output_size, of_depth, x.shape[-1]))

    return _planes_then_depth(call, self, pool)[0]


@decomposes("avg_pool3d")
def _avg_pool3d(
    call: Call,
    self: Tensor,
    kernel_size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    def pool(x: Tensor, of_depth: bool) -> Any:
        lists = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0)
        window = [_part(sizes, of_depth, neutral) for sizes, neutral in lists]
        divisor = 1 if divisor_override and of_depth else divisor_override
        return call("avg_pool2d", x, *window, ceil_mode, count_include_pad, divisor)

    return _planes_then_depth(call, self, pool)[0]


@decomposes("max_pool3d_with_indices")
def _max_pool3d(
    call: Call,
    self: Tensor,
    kernel_size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    found = []

    def pool(x: Tensor, of_depth: bool) -> Any:
        lists = (kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)
        window = [_part(sizes, of_depth, neutral) for sizes, neutral in lists]
        values, indices = call("max_pool2d_with_indices", x, *window, ceil_mode)
        found.append(call("view_copy", indices, [x.shape[0], math.prod(indices.shape[1:])]))
        return values

    values, planes = _planes_then_depth(call, self, pool)
    in_plane, among_planes = found
    plane = call(
        "div.Tensor_mode", among_planes, math.prod(planes.shape[2:]), rounding_mode="floor"
    )
    within = call("gather", in_plane, 1, among_planes)
    indices = call("add.Tensor", within, plane, alpha=math.prod(self.shape[-2:]))
    return [values, call("view_copy", indices, values.shape)]


@decomposes("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, self: Tensor, output_size: list[int]) -> Any:
    """Only the values. Along each dim, a window repeats its last place to match the longest."""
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
