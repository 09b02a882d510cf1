"""Ops that are a few calls of others, or of which a model needs less than their whole meaning."""

from __future__ import annotations

import math
from typing import Any

from opforge.core.tensor import Tensor

from .table import WITHOUT_INDICES, Call, Steps, decomposes, flat, widened

_CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"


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


@decomposes("new_empty_strided")
def _new_empty(call: Call, self: Tensor, size: list[int], dtype: Any = None, **layout: Any) -> Any:
    return _empty(call, size, self.dtype if dtype is None else dtype)


@decomposes("resize")
def _resize(call: Call, self: Tensor, size: list[int]) -> Any:
    """What it grows by is undefined."""
    elements = call("constant_pad_nd", flat(call, self), [0, math.prod(size) - self.numel])
    return call("view_copy", elements, size)


@decomposes("addbmm")
def _addbmm(call: Call, self: Tensor, batch1: Tensor, batch2: Tensor, **factors: Any) -> Any:
    """The batch joins the summed dim."""
    t = Steps(call)
    (count, rows, depth), columns = batch1.shape, batch2.shape[2]
    left = t.view_copy(t.permute_copy(batch1, [1, 0, 2]), [rows, count * depth])
    return t.addmm(self, left, t.view_copy(batch2, [count * depth, columns]), **factors)


@decomposes("dist")
def _distance(call: Call, self: Tensor, other: Tensor, p: float = 2) -> Any:
    return call("linalg_vector_norm", call("sub.Tensor", self, other), p)


@decomposes("_batch_norm_with_update_functional")
def _batch_norm(call: Call, running_mean: Tensor, running_var: Tensor, **rest: Any) -> list[Any]:
    """The fourth result is room that only cuDNN uses."""
    mean, var = call("clone", running_mean), call("clone", running_var)
    made = call(
        "_native_batch_norm_legit", running_mean=mean, running_var=var, training=True, **rest
    )
    return [*made, _empty(call, [0], "uint8"), mean, var]


@decomposes(_CHUNKED_LOSS, f"{_CHUNKED_LOSS}_no_reduction")
def _linear_cross_entropy(
    call: Call,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str = "none",
    **chunking: Any,
) -> list[Any]:
    """The loss, without the gradients that follow it. All the logits are held at once."""
    t = Steps(call)
    logits = t.mm(widened(call, input), t.t_copy(widened(call, linear_weight)))
    logits = logits if linear_bias is None else t.add(logits, linear_bias)
    is_used = t.ne(target, ignore_index)
    classes = t.where(is_used, target, 0)
    shares = is_used if weight is None else t.where(is_used, t.index_select(weight, 0, classes), 0)
    picked = t.gather(call("_log_softmax", logits, 1, False), 1, t.unsqueeze_copy(classes, 1))
    loss = t.where(is_used, t.mul(t.neg(flat(call, picked)), shares), 0)
    if reduction != "none":
        loss = call("sum.dim_IntList", loss, None)
    if reduction == "mean":
        loss = t.div(loss, call("sum.dim_IntList", shares, None, dtype=loss.dtype))
    return [call("_to_copy", loss, dtype=input.dtype)]
