"""NumPy, for the ops that it has a direct spelling for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported

from ..adapters.call import Call
from .library import Library, Setup


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    reached = (slice(None if d == dim % x.ndim else n) for d, n in enumerate(index.shape))
    return np.take_along_axis(x[tuple(reached)], index, dim)


def _expand(x: Array, size: list[int], implicit: bool = False) -> Array:
    out = np.empty(
        [x.shape[d] if size[d] == -1 else size[d] for d in range(-len(size), 0)], x.dtype
    )
    out[...] = x
    return out


def _split(x: Array, sizes: list[int], dim: int = 0, out: list[Array] | None = None) -> list[Array]:
    before = (slice(None),) * (dim % x.ndim)
    parts, start = [], 0
    for size in sizes:
        parts.append(x[(*before, slice(start, start + size))])
        start += size
    if out is None:
        return [part.copy() for part in parts]
    for buffer, part in zip(out, parts, strict=True):
        buffer[...] = part
    return out


def _slice(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)].copy()


def _arange(start: float, end: float, step: float = 1, dtype: Any = None, **_: object) -> Array:
    if dtype is None and isinstance(start + end + step, float):
        dtype = np.float32
    return np.arange(start, end, step, dtype)


def _addmm(bias: Array, a: Array, b: Array) -> Array:
    product: Array = a @ b
    product += bias
    return product


def _pointwise(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Array:
    if {*weight.shape[2:], *stride, groups} != {1} or any(padding) or transposed:
        raise Unsupported("only a pointwise convolution is a product")
    product: Array = weight.reshape(weight.shape[:2]) @ x.reshape(*x.shape[:2], -1)
    if bias is not None:
        product += bias[:, None]
    return product.reshape(*product.shape[:2], *x.shape[2:])


def _reduction(method: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, dim: list[int] | None, keepdim: bool = False, dtype: Any = None) -> Any:
        return method(x, tuple(dim) if dim else None, dtype, keepdims=keepdim)

    return reduce


def _remap(
    iteration: int,
    tables: Array,
    lengths: Array,
    offsets: Array,
    values: Array,
    lookup: Array,
    usage: Array,
    edges: Array,
    full_values: list[Array] | None = None,
    update: bool | None = None,
) -> Array:
    if update is None:
        early = iteration < 10 or (iteration < 100 and (iteration + 1) % 19 == 0)
        update = early or (iteration + 1) % 39 == 0
    for feature, (table, length, offset) in enumerate(zip(tables, lengths, offsets, strict=True)):
        if length == 0:
            continue
        base, end = edges[table], edges[table + 1]
        indices = values[offset : offset + length]
        if update:
            counts = np.bincount(full_values[feature] if full_values else indices)
            usage[base : base + len(counts)] += counts.astype(np.float32)
        indices[:] = lookup[base:end].take(indices)
    return values


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "aten::addmm": _addmm,
    "aten::any.dim": lambda x, dim, keepdim=False: x.any(dim, keepdims=keepdim),
    "aten::arange.start_step": _arange,
    "aten::bmm": np.matmul,
    "aten::broadcast_to": _expand,
    "aten::cat": np.concatenate,
    "aten::clone": lambda x, memory_format=None: x.copy(),
    "aten::convolution": _pointwise,
    "aten::embedding": lambda weight, indices, *_: weight.take(indices, 0),
    "aten::empty.memory_format": lambda size, dtype=np.float32, **_: np.empty(size, dtype),
    "aten::expand_copy": _expand,
    "aten::full_like": lambda x, value, dtype=None, **_: np.full_like(x, value, dtype),
    "aten::gather": _gather,
    "aten::hardtanh": lambda x, low=-1, high=1: x.clip(low, high),
    "aten::logical_not": np.logical_not,
    "aten::mean.dim": _reduction(np.ndarray.mean),
    "aten::mm": np.matmul,
    "aten::permute_copy": lambda x, dims: x.transpose(dims).copy(),
    "aten::scalar_tensor": lambda value, dtype=np.float32, **_: np.array(value, dtype),
    "aten::select_copy.int": lambda x, dim, index: x.take(index, dim),
    "aten::slice_copy.Tensor": _slice,
    "aten::split_with_sizes_copy": _split,
    "aten::split_with_sizes_copy.out": _split,
    "aten::sum.dim_IntList": _reduction(np.add.reduce),
    "aten::tanh": np.tanh,
    "aten::unsqueeze_copy": lambda x, dim: np.expand_dims(x, dim).copy(),
    "aten::view_copy": lambda x, size: x.reshape(size).copy(),
    "aten::where.self": np.where,
    "fbgemm::remap_indices_update_utils": _remap,
}
_UFUNCS = {
    **{name: name for name in ("abs", "ceil", "cos", "cosh", "exp", "expm1", "floor", "isinf")},
    **{name: name for name in ("isnan", "log", "log10", "log1p", "log2", "maximum", "minimum")},
    **{name: name for name in ("reciprocal", "sign", "sin", "sinh", "sqrt", "tan", "trunc")},
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "bitwise_not": "invert",
    "floor_divide": "floor_divide",
    "neg": "negative",
    "round": "rint",
}
_BINARY_UFUNCS = {
    **{name: name for name in ("add", "bitwise_and", "bitwise_or", "bitwise_xor", "fmod")},
    "div": "divide",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "remainder": "remainder",
    "sub": "subtract",
}
_UFUNCS |= {
    f"{op}.{form}": name for op, name in _BINARY_UFUNCS.items() for form in ("Tensor", "Scalar")
}
_SPELLINGS |= {f"aten::{op}": getattr(np, name) for op, name in _UFUNCS.items()}


class NumPy(Library):
    def __init__(self, setup: Setup) -> None:
        self.version = np.__version__

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        if call.name not in _SPELLINGS:
            return []
        return [functools.partial(_SPELLINGS[call.name], *call.args, **call.kwargs)]
