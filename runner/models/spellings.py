"""PyTorch's ops that the registry has under another name, or as a few calls of other ops.

A spelling takes a function that adds a step, and then the arguments of PyTorch's schema.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...generator.errors import Unsupported
from ...generator.tensor import Tensor

Call = Callable[..., Any]
Spelling = Callable[..., Any]

VIEWS = {
    f"aten::{name}": f"aten::{name.replace('.', '_copy.') if '.' in name else name + '_copy'}"
    for name in (
        *("alias", "detach", "expand", "view", "unsqueeze", "squeeze.dim", "squeeze.dims", "t"),
        *("transpose.int", "permute", "slice.Tensor", "select.int", "split_with_sizes"),
        *("split.Tensor", "unbind.int", "as_strided", "diagonal", "unfold", "view_as_real"),
    )
}
RENAMED = {
    **VIEWS,
    "aten::_unsafe_view": "aten::view_copy",
    "aten::_unsafe_index.Tensor": "aten::index.Tensor",
    "aten::_unsafe_index_put": "aten::index_put",
}
SPELLINGS: dict[str, Spelling] = {}


def _spells(*names: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        SPELLINGS.update({f"aten::{name}": spelling for name in names})
        return spelling

    return register


@_spells("empty_strided", "empty_permuted")
def _empty(call: Call, size: list[int], dtype: Any = None, **layout: Any) -> Any:
    return call("empty.memory_format", size, dtype=dtype)


@_spells("sort", "sort.stable")
def _sort(
    call: Call, self: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Any:
    """Our `topk` keeps equal elements in order."""
    return call("topk", self, self.shape[dim] if self.shape else 1, dim, descending)


@_spells("scatter_reduce.two")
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


@_spells("_embedding_bag", "_embedding_bag_forward_only")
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


# Pooling in one dim is that of a single row. In three, it is of each plane and then of the depth.


def _as_one_row(call: Call, op: str, self: Tensor, *args: Any) -> Any:
    return call("squeeze_copy.dim", call(op, call("unsqueeze_copy", self, -2), *args), -2)


@_spells("adaptive_avg_pool1d")
def _adaptive_avg_pool1d(call: Call, self: Tensor, output_size: list[int]) -> Any:
    return _as_one_row(call, "_adaptive_avg_pool2d", self, [1, *output_size])


@_spells("avg_pool1d")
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


@_spells("_adaptive_avg_pool3d")
def _adaptive_avg_pool3d(call: Call, self: Tensor, output_size: list[int]) -> Any:
    def pool(x: Tensor, of_depth: bool) -> Any:
        return call("_adaptive_avg_pool2d", x, _part(output_size, of_depth, x.shape[-1]))

    return _planes_then_depth(call, self, pool)[0]


@_spells("avg_pool3d")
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


@_spells("max_pool3d_with_indices")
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
