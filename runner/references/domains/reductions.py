"""The domains of reductions, norms and distances."""

from __future__ import annotations

import math
from typing import Any

from ..numbers import BOOL, FLOAT32, HALVES, Array, DType, is_float
from .terms import (
    at_least,
    common_shape,
    dim_of,
    dims_of,
    domain,
    floats,
    need,
    not_bool,
    one_dtype,
    sizes_of,
)

Dims = list[int] | int | None


@domain("sum.dim_IntList prod.dim_int any.dims any.dim")
def over(self: Array, dim: Dims, *_: object) -> set[int]:
    return dims_of(self, [dim] if isinstance(dim, int) else dim)


@domain("mean.dim")
def mean_over(self: Array, dim: Dims, keepdim: bool, dtype: DType | None) -> None:
    over(self, dim)
    mean(self, dtype)


@domain("mean")
def mean(self: Array, dtype: DType | None) -> None:
    need(is_float(self.dtype if dtype is None else dtype))


@domain("max min amax amin max.dim min.dim")
def extreme(self: Array, dim: Dims = None, *_: object) -> None:
    need(all(sizes_of(self)[each] for each in over(self, dim) or range(self.ndim)))


@domain("argmax argmin")
def place_of_extreme(self: Array, dim: Dims, *_: object) -> None:
    not_bool(self)
    extreme(self, dim)


@domain("var.correction var.dim var_mean.correction")
def variance(self: Array, dim: Dims, *_: object) -> None:
    floats(self)
    over(self, dim)


@domain("_softmax _log_softmax")
def softmax(self: Array, dim: int, half_to_float: bool) -> None:
    variance(self, dim)
    need(not half_to_float)


@domain("topk")
def topk(self: Array, k: int, dim: int, *_: object) -> None:
    not_bool(self)
    need(0 <= k <= sizes_of(self)[dim_of(self, dim)])


@domain("sort")
def sort(self: Array, dim: int, _: bool) -> None:
    dim_of(self, dim)


@domain("sort.stable")
def stable_sort(self: Array, _: bool | None, dim: int, descending: bool) -> None:
    sort(self, dim, descending)


@domain("linalg_vector_norm")
def vector_norm(
    self: Array, ord: float, dim: list[int] | None, _: bool, dtype: DType | None
) -> None:
    floats(self)
    dims = dims_of(self, dim) or range(self.ndim)
    need(
        dtype is None or dtype == self.dtype or (is_float(dtype) and dtype.itemsize > self.itemsize)
    )
    if ord < 0 or ord == math.inf:
        need(all(sizes_of(self)[d] > 0 for d in dims))


@domain("cumsum")
def cumsum(self: Array, dim: int, dtype: DType | None) -> None:
    over(self, dim)
    need(dtype is None or dtype != BOOL or self.ndim == 0 or self.size == 0)


def _norm(input: Array, shape: tuple[int, ...], *parameters: Array | None) -> None:
    """The parameters share the input's dtype, or float32 beside a 16-bit input."""
    floats(input)
    for each in (given := [each for each in parameters if each is not None]):
        one_dtype(each, given[0])
        need(each.shape == shape)
        need(each.dtype == input.dtype or (each.dtype == FLOAT32 and input.dtype in HALVES))


@domain("native_layer_norm")
def layer_norm(input: Array, shape: list[int], weight: Any, bias: Any, eps: float) -> None:
    need(shape and list(input.shape[-len(shape) :]) == shape)
    _norm(input, tuple(shape), weight, bias)


@domain("native_group_norm")
def group_norm(
    input: Array,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    _: float,
) -> None:
    at_least(0, batch, channels, area)
    need(groups > 0 and channels % groups == 0)
    need(input.ndim >= 2 and input.size == batch * channels * area)
    _norm(input, (channels,), weight, bias)


def _saved(grad: Array, input: Array, mean: Array, rstd: Array, *parameters: Array | None) -> None:
    one_dtype(grad, input)
    one_dtype(mean, *parameters)
    need(grad.shape == input.shape)
    _norm(input, mean.shape, mean, rstd)


@domain("native_layer_norm_backward")
def layer_norm_backward(grad: Array, input: Array, shape: list[int], *rest: Any) -> None:
    mean, rstd, weight, bias, wanted = rest
    layer_norm(input, shape, weight, bias, 0)
    _saved(grad, input, mean, rstd, weight, bias)
    need(mean.size == math.prod(input.shape[: -len(shape)]) and len(wanted) == 3)
    need(not (wanted[1] and weight is None) and not (wanted[2] and bias is None))


@domain("native_group_norm_backward")
def group_norm_backward(grad: Array, input: Array, *rest: Any) -> None:
    mean, rstd, weight, batch, channels, area, groups, wanted = rest
    group_norm(input, weight, None, batch, channels, area, groups, 0)
    _saved(grad, input, mean, rstd, weight)
    need(mean.shape == (batch, groups) and len(wanted) == 3 and not (wanted[1] and weight is None))


@domain("_native_batch_norm_legit_no_training")
def batch_norm(input: Array, *rest: Any) -> None:
    need(input.ndim >= 2)
    _norm(input, input.shape[1:2], *rest[:4])


@domain("_native_batch_norm_legit")
def batch_norm_in_training(input: Array, *rest: Any) -> None:
    batch_norm(input, *rest)
    training = rest[4]
    need(input.size > 0 or not training)


@domain("_native_batch_norm_legit.no_stats")
def batch_norm_alone(input: Array, weight: Any, bias: Any, training: bool, *_: object) -> None:
    batch_norm(input, weight, bias)
    need(training and input.size > 0)


@domain("_cdist_forward opforge::_cdist_by_rows")
def distances_between(x1: Array, x2: Array, p: float, compute_mode: int | None) -> None:
    floats(x1)
    one_dtype(x1, x2)
    need(min(x1.ndim, x2.ndim) >= 2 and x1.shape[-1] == x2.shape[-1])
    common_shape(x1.shape[:-2], x2.shape[:-2])
    need(p >= 0 and compute_mode in (None, 0, 1, 2))


@domain("_pdist_forward")
def distances_within(self: Array, p: float) -> None:
    need(self.ndim == 2 and p >= 0)
    if self[1:].size:
        floats(self)
