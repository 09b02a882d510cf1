"""The calls that `torch.nn`'s usual layers make, in the steps that PyTorch would give them.

PyTorch takes seconds to decompose a model, so one that has only these is translated without it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opforge.core import dtypes
from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .table import Call, Decomposition, Steps, decomposes

LAYERS: dict[str, Decomposition] = {}


def _layer(*names: str) -> Callable[[Decomposition], Decomposition]:
    return decomposes(*names, into=LAYERS)


def _each(sizes: list[int] | int, count: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return sizes * count if len(sizes) == 1 else sizes


def _as(call: Call, x: Tensor, dtype: Any) -> Any:
    return x if dtype is None or x.dtype == str(dtype) else call("_to_copy", x, dtype=dtype)


@_layer("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.rank != 2 or not input.rank or (bias and bias.rank != 1):
        raise Unsupported("its weight must be a matrix, and its bias a vector")
    rows = call("view_copy", input, [math.prod(input.shape[:-1]), input.shape[-1]])
    turned = call("permute_copy", weight, [1, 0])
    out = call("addmm", bias, rows, turned) if bias else call("mm", rows, turned)
    return call("view_copy", out, [*input.shape[:-1], weight.shape[0]])


@_layer("matmul")
def _matmul(call: Call, self: Tensor, other: Tensor) -> Any:
    if min(self.rank, other.rank) < 2:
        raise Unsupported("it multiplies a vector")
    if other.rank == 2:
        rows = call("view_copy", self, [math.prod(self.shape[:-1]), self.shape[-1]])
        return call("view_copy", call("mm", rows, other), [*self.shape[:-1], other.shape[1]])
    rank = max(self.rank, other.rank)
    left, right = ([1] * (rank - x.rank) + x.shape[:-2] for x in (self, other))
    batch = [m if n == 1 else n for n, m in zip(left, right, strict=True)]

    def stacked(x: Tensor) -> Any:
        whole = call("expand_copy", x, [*batch, *x.shape[-2:]])
        return call("view_copy", whole, [math.prod(batch), *x.shape[-2:]])

    out = call("bmm", stacked(self), stacked(other))
    return call("view_copy", out, [*batch, *out.shape[1:]])


@_layer("conv1d", "conv2d", "conv3d")
def _convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: list[int] | int = 1,
    padding: list[int] | int = 0,
    dilation: list[int] | int = 1,
    groups: int = 1,
) -> Any:
    options = (_each(each, weight.rank - 2) for each in (stride, padding, dilation))
    return call(
        "convolution", input, weight, bias, *options, False, [0] * (weight.rank - 2), groups
    )


@_layer("batch_norm")
def _batch_norm(call: Call, training: bool, cudnn_enabled: bool, **arguments: Any) -> Any:
    if training:
        raise Unsupported("it is in training mode")
    return call("_native_batch_norm_legit_no_training", **arguments)[0]


@_layer("layer_norm")
def _layer_norm(call: Call, cudnn_enable: bool = True, **arguments: Any) -> Any:
    defaults = {"weight": None, "bias": None, "eps": 1e-5}
    return call("native_layer_norm", **defaults | arguments)[0]


@_layer("max_pool2d")
def _max_pool(call: Call, **arguments: Any) -> Any:
    return call("max_pool2d_with_indices", **arguments)[0]


@_layer("adaptive_avg_pool2d")
def _adaptive_pool(call: Call, self: Tensor, output_size: list[int]) -> Any:
    if _each(output_size, 2) == [1, 1]:
        return call("mean.dim", self, [-1, -2], True)
    return call("_adaptive_avg_pool2d", self, output_size)


@_layer("pad")
def _pad(
    call: Call, self: Tensor, pad: list[int], mode: str = "constant", value: Any = None
) -> Any:
    if mode != "constant":
        raise Unsupported(f"its mode is {mode}")
    return call("constant_pad_nd", self, pad, 0 if value is None else value)


@_layer("dropout", "feature_dropout")
def _dropout(call: Call, p: float, train: bool, **operand: Tensor) -> Any:
    """That is `input`, or `self` if it came from `dropout_`."""
    if train and p:
        raise Unsupported("it is in training mode")
    return call("clone", *operand.values())


@_layer("softmax.int")
def _softmax(call: Call, self: Tensor, dim: int, dtype: Any = None) -> Any:
    return call("_softmax", _as(call, self, dtype), dim, False)


@_layer("log_softmax.int")
def _log_softmax(call: Call, self: Tensor, dim: int, dtype: Any = None) -> Any:
    return call("_log_softmax", _as(call, self, dtype), dim, False)


@_layer("relu6")
def _relu6(call: Call, self: Tensor) -> Any:
    return call("hardtanh", self, 0, 6)


def _rounded_once(name: str, formula: Any) -> None:
    @_layer(name)
    def activation(call: Call, self: Tensor) -> Any:
        wide = _as(call, self, dtypes.compute_dtype(self.dtype))
        return _as(call, formula(Steps(call), wide), self.dtype)


_rounded_once("silu", lambda s, x: s.mul(x, s.sigmoid(x)))
_rounded_once("hardsigmoid", lambda s, x: s.div(s.clamp(s.add(x, 3), 0, 6), 6))
_rounded_once("hardswish", lambda s, x: s.div(s.mul(x, s.clamp(s.add(x, 3), 0, 6)), 6))


@_layer("reshape")
def _reshape(call: Call, self: Tensor, shape: list[int]) -> Any:
    return call("view_copy", self, shape)


@_layer("flatten.using_ints")
def _flatten(call: Call, self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = self.shape or [1]
    first, end = start_dim % len(shape), end_dim % len(shape) + 1
    return call("view_copy", self, [*shape[:first], math.prod(shape[first:end]), *shape[end:]])


@_layer("unflatten.int")
def _unflatten(call: Call, self: Tensor, dim: int, sizes: list[int]) -> Any:
    dim %= self.rank
    return call("view_copy", self, [*self.shape[:dim], *sizes, *self.shape[dim + 1 :]])


@_layer("numpy_T")
def _reversed_dims(call: Call, self: Tensor) -> Any:
    return call("permute_copy", self, [*reversed(range(self.rank))])


@_layer("chunk")
def _chunk(call: Call, self: Tensor, chunks: int, dim: int = 0) -> Any:
    return call("split_copy.Tensor", self, -(-self.shape[dim] // chunks), dim)


@_layer("contiguous", "to.dtype", "to.dtype_layout", "to.device")
def _to(call: Call, self: Tensor, dtype: Any = None, copy: bool = False) -> Any:
    return call("clone", self) if (out := _as(call, self, dtype)) is self else out


@_layer("type_as")
def _type_as(call: Call, self: Tensor, other: Tensor) -> Any:
    return _to(call, self, other.dtype)


@_layer("new_ones")
def _new_ones(call: Call, self: Tensor, size: list[int], dtype: Any = None) -> Any:
    return call("full", size, 1, dtype=self.dtype if dtype is None else dtype)


@_layer("__and__.Tensor")
def _and(call: Call, self: Tensor, other: Tensor) -> Any:
    return call("bitwise_and.Tensor", self, other)


@_layer("index_copy")
def _index_copy(call: Call, self: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if index.rank != 1 or source.rank != self.rank:
        raise Unsupported("it has a 0-d operand")
    return call("index_put", self, [*[None] * (dim % self.rank), index], source)


@_layer("diff")
def _diff(
    call: Call, self: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    s = Steps(call)
    x = s.cat([each for each in (prepend, self, append) if each], dim)
    for _ in range(n):
        subtract = s.logical_xor if x.dtype == "bool" else s.sub
        x = subtract(s.slice_copy(x, dim, 1), s.slice_copy(x, dim, 0, -1))
    return x
