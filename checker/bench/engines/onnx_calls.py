"""Functions that stand for ONNX nodes in a graph. They run while it is exported, when shapes are
known. This imports PyTorch."""

from __future__ import annotations

from typing import Any

from .fx_graphs import torch


def _node(op: str, inputs: list[Any], dtype: Any, shape: Any, **attributes: int) -> Any:
    version = 1 if "::" in op else None
    return torch.onnx.ops.symbolic(
        op, inputs, attributes, dtype=dtype, shape=shape, version=version
    )


def _plus(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias


def global_pool(x: Any) -> Any:
    """The exporter would write a mean, for which there is no integer kernel."""
    if x.ndim != 4:
        return x.mean((-2, -1), keepdim=True)
    return _node("GlobalAveragePool", [x], x.dtype, [*x.shape[:2], 1, 1])


def per_channel(levels: Any, *qparams: Any) -> Any:
    return _node("DequantizeLinear", [levels, *qparams], torch.float32, levels.shape, axis=0)


def gemm(x: Any, weight: Any, bias: Any) -> Any:
    """A linear layer. For more than two dims, the exporter would add the bias in float."""
    rows = x.reshape(-1, x.shape[-1])
    inputs, shape = [rows, weight, *[bias] * (bias is not None)], [len(rows), len(weight)]
    return _node("Gemm", inputs, x.dtype, shape, transB=1).reshape(*x.shape[:-1], -1)


def _dynamic_levels(x: Any) -> Any:
    dtypes, shapes = [torch.uint8, torch.float32, torch.uint8], [x.shape, (), ()]
    op = "DynamicQuantizeLinear"
    return torch.onnx.ops.symbolic_multi_out(op, [x], dtypes=dtypes, shapes=shapes)


def dynamic_round_trip(x: Any) -> Any:
    return _node("DequantizeLinear", [*_dynamic_levels(x)], x.dtype, x.shape)


def integer_linear(x: Any, columns: Any, scales: Any, zeros: Any, bias: Any) -> Any:
    levels, scale, zero = _dynamic_levels(x)
    shape = [*x.shape[:-1], len(scales)]
    sums = _node("MatMulInteger", [levels, columns, zero, zeros], torch.int32, shape)
    return _plus(sums.float() * (scale * scales), bias)


def compressed_linear(x: Any, columns: Any, scales: Any, zeros: Any, bias: Any) -> Any:
    weight = _node("DequantizeLinear", [columns, scales, zeros], x.dtype, columns.shape, axis=1)
    return _plus(x @ weight, bias)


def int4_linear(x: Any, pairs: Any, scales: Any, bias: Any, in_int8: bool) -> Any:
    """`pairs` is [outputs, groups, half a group]. With `in_int8`, the engine quantizes `x`."""
    count, _, half = pairs.shape
    sizes = {"K": x.shape[-1], "N": count, "bits": 4, "block_size": 2 * half}
    op, shape = "com.microsoft::MatMulNBits", [*x.shape[:-1], count]
    made = _node(
        op, [x, pairs, scales], x.dtype, shape, **sizes, accuracy_level=4 if in_int8 else 1
    )
    return _plus(made, bias)
