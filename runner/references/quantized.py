"""Quantization. A level is one of the integers that stand for floats.

PyTorch defines these ops as steps that each round to a dtype, and a level depends on every one of
those roundings. So here too each step is computed in float64 and then rounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import finfo

from .error_scales import finite, of_sum, size_of, unless_overflowing
from .numbers import (
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Scalar,
    alone,
    convert,
    is_float,
    promote,
    rounded,
    widen,
)
from .sums import matrix_product
from .table import reference
from .ties import quotient, scaled

Q = "quantized_decomposed::"
INT32 = np.dtype(np.int32)


def _held(x: Array | Scalar, dtype: DType) -> Array:
    """As float64, with the value that it has in that dtype, if that is a float."""
    return convert(convert(x, dtype if is_float(dtype) else FLOAT64), FLOAT64)


def _common(*dtypes: DType) -> DType:
    return promote(*(np.empty(1, dtype) for dtype in dtypes))


def _levels(low: int | None, high: int | None, dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return limits.min if low is None else low, limits.max if high is None else high


def _clamped(x: Array, low: int, high: int, computed_in: DType) -> Array:
    """In float32, the highest int32 that has an exact value stands for those above it."""
    if computed_in == FLOAT64:
        return np.asarray(np.clip(x, low, high))
    ends = (_held(min(end, 2**31 - 128), FLOAT32) for end in (low, high))
    return np.asarray(np.clip(x, *ends))


def _along(values: Array, rank: int, axis: int) -> Array:
    return values.reshape([-1 if dim == axis % rank else 1 for dim in range(rank)])


def _counts(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [n // b if b else 1 for n, b in zip(shape, block, strict=True)]


def _spread(values: Array, shape: Sequence[int], block: Sequence[int]) -> Array:
    """Each block's value, at each of its elements."""
    spread = alone(values).reshape(_counts(shape, block))
    for dim, size in enumerate(block):
        spread = spread.repeat(size, dim)
    return spread


def _in_groups(values: Array, shape: Sequence[int], group_size: int) -> Array:
    return _spread(values, shape, [1, min(group_size, shape[1]) or 1])


# Quantizing


def _in_steps(x: Array, scale: Array, inverse_dtype: DType, dtype: DType) -> Array:
    inverse = _held(quotient(1.0, widen(alone(scale))), inverse_dtype)
    return _held(widen(alone(x)) * inverse, dtype)


def _rounded_then_shifted(
    steps: Array, zero: Array | int, low: int, high: int, dtype: DType
) -> Array:
    return _clamped(_held(np.rint(steps) + _held(zero, dtype), dtype), low, high, dtype)


@reference(f"{Q}quantize_per_tensor", f"{Q}quantize_per_tensor.tensor", has_ties=True)
def quantize_per_tensor(
    input: Array, scale: Array | float, zero_point: Array | int, low: int, high: int, dtype: DType
) -> Array:
    steps = _in_steps(input, np.asarray(scale).reshape(()), FLOAT32, FLOAT32)
    zero = np.asarray(zero_point).reshape(())
    return convert(_rounded_then_shifted(steps, zero, low, high, FLOAT32), dtype)


@reference(f"{Q}quantize_per_channel", has_ties=True)
def quantize_per_channel(
    input: Array, scales: Array, zeros: Array, axis: int, low: int, high: int, dtype: DType
) -> Array:
    working = _common(FLOAT32, scales.dtype)
    steps = _in_steps(input, _along(scales, input.ndim, axis), scales.dtype, working)
    zeros = _along(zeros, input.ndim, axis)
    return convert(_rounded_then_shifted(steps, zeros, low, high, working), dtype)


@reference(f"{Q}quantize_per_token", has_ties=True)
def quantize_per_token(
    input: Array, scales: Array, zeros: Array, low: int, high: int, dtype: DType
) -> Array:
    steps = _in_steps(input, scales, scales.dtype, _common(input.dtype, scales.dtype))
    working = _common(input.dtype, scales.dtype, zeros.dtype)
    shifted = _held(steps + _held(zeros, working), working)
    return convert(_clamped(np.rint(shifted), low, high, working), dtype)


@reference(f"{Q}quantize_per_channel_group", has_ties=True)
def quantize_per_group(
    input: Array, scales: Array, zeros: Array, low: int, high: int, dtype: DType, group_size: int
) -> Array:
    scales, zeros = (_in_groups(each, input.shape, group_size) for each in (scales, zeros))
    return quantize_per_token(input, scales, zeros, low, high, dtype)


@reference("torchao::quantize_affine", has_ties=True)
def quantize_affine(
    input: Array,
    block: list[int],
    scale: Array,
    zero_point: Array | None,
    dtype: DType,
    low: int | None,
    high: int | None,
) -> Array:
    working = _common(input.dtype, scale.dtype)
    steps = _in_steps(input, _spread(scale, input.shape, block), scale.dtype, working)
    zero: Array | int = 0
    if zero_point is not None:
        zero, working = _spread(zero_point, input.shape, block), _common(working, zero_point.dtype)
    return convert(_rounded_then_shifted(steps, zero, *_levels(low, high, dtype), working), dtype)


@reference(
    "fake_quantize_per_tensor_affine",
    "fake_quantize_per_tensor_affine.tensor_qparams",
    exact=True,
    has_ties=True,
)
def fake_quantize(
    self: Array, scale: Array | float, zero_point: Array | int, low: int, high: int
) -> Array:
    step, zero = (np.asarray(each).reshape(()) for each in (scale, zero_point))
    return _fake_quantized(self, _held(step, FLOAT32), zero, low, high)


@reference("fake_quantize_per_channel_affine", exact=True, has_ties=True)
def fake_quantize_per_channel(
    self: Array, scale: Array, zero_point: Array, axis: int, low: int, high: int
) -> Array:
    step, zero = (_along(each, self.ndim, axis) for each in (scale, zero_point))
    return _fake_quantized(self, widen(step), zero, low, high)


def _fake_quantized(x: Array, step: Array, zero: Array, low: int, high: int) -> Array:
    zero = _held(zero, FLOAT32)
    shifted = _held(np.rint(_in_steps(x, step, FLOAT32, FLOAT32)) + zero, FLOAT32)
    level = _held(np.fmin(np.fmax(shifted, low), high), FLOAT32)
    return convert(_held(_held(level - zero, FLOAT32) * step, FLOAT32), x.dtype)


# Dequantizing


def _difference(levels: Array, zero: Array | int, dtype: DType, product: DType) -> Array:
    """Integers are subtracted in the float that the product is computed in."""
    working = dtype if is_float(dtype) else _common(FLOAT32, product)
    return _held(_held(levels, working) - _held(np.asarray(zero), working), working)


def _dequantized(levels: Array, scale: Array, zero: Array | int, dtype: DType) -> Array:
    """`dtype` is that of the subtraction."""
    product = _common(dtype, scale.dtype)
    difference = _held(_difference(levels, zero, dtype, product), product)
    return _held(difference * widen(scale), product)


@reference(f"{Q}dequantize_per_tensor", f"{Q}dequantize_per_tensor.tensor", exact=True)
def dequantize_per_tensor(
    input: Array,
    scale: Array | float,
    zero_point: Array | int,
    *_: object,
    out_dtype: DType | None,
) -> Array:
    dtype = FLOAT32 if out_dtype is None else out_dtype
    step, zero = (np.asarray(each).reshape(()) for each in (scale, zero_point))
    difference = _difference(input, zero, dtype, dtype)
    return convert(difference * _held(step, _common(FLOAT32, dtype)), dtype)


@reference(f"{Q}dequantize_per_channel", exact=True)
def dequantize_per_channel(
    input: Array, scales: Array, zeros: Array | None, axis: int, *_: object, out_dtype: DType | None
) -> Array:
    zero, kind = (0, INT64) if zeros is None else (_along(zeros, input.ndim, axis), zeros.dtype)
    values = _dequantized(input, _along(scales, input.ndim, axis), zero, kind)
    return convert(values, FLOAT32 if out_dtype is None else out_dtype)


@reference(f"{Q}dequantize_per_token", exact=True)
def dequantize_per_token(
    input: Array, scales: Array, zeros: Array, low: int, high: int, _: DType, dtype: DType
) -> Array:
    return convert(_dequantized(input, scales, zeros, zeros.dtype), dtype)


@reference(f"{Q}dequantize_per_channel_group", exact=True)
def dequantize_per_group(
    input: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    level_dtype: DType,
    group_size: int,
    dtype: DType,
) -> Array:
    zeros = np.zeros(scales.shape, INT32) if zeros is None else zeros
    scales, zeros = (_in_groups(each, input.shape, group_size) for each in (scales, zeros))
    return dequantize_per_token(input, scales, zeros, low, high, level_dtype, dtype)


@reference("torchao::dequantize_affine", exact=True)
def dequantize_affine(
    input: Array,
    block: list[int],
    scale: Array,
    zero_point: Array | None,
    level_dtype: DType,
    low: int | None,
    high: int | None,
    dtype: DType,
) -> Array:
    zero = 0 if zero_point is None else _spread(zero_point, input.shape, block)
    return convert(_dequantized(input, _spread(scale, input.shape, block), zero, dtype), dtype)


@reference(f"{Q}embedding_byte", f"{Q}embedding_byte.dtype", exact=True)
def embedding_byte(
    weight: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    indices: Array,
    dtype: DType | None = None,
) -> Array:
    group = weight.shape[1] // (scales.shape[1] if scales.ndim == 2 else 1)
    table = dequantize_per_group(
        weight, scales, zeros, low, high, weight.dtype, group, scales.dtype
    )
    return convert(table[indices], scales.dtype if dtype is None else dtype)


@reference(f"{Q}embedding_4bit", f"{Q}embedding_4bit.dtype", exact=True)
def embedding_4bit(
    weight: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    indices: Array,
    dtype: DType | None = None,
) -> Array:
    halves = np.stack(np.divmod(weight, 16), -1).reshape(len(weight), 2 * weight.shape[1])
    return embedding_byte(halves.astype(np.int8) - 8, scales, zeros, low, high, indices, dtype)


# Choosing scales and zero points


def _extremes(x: Array, axes: tuple[int, ...] | None) -> tuple[Array, Array]:
    """With 0 between them."""
    wide = widen(alone(x))
    least, most = wide.min(axes, keepdims=True), wide.max(axes, keepdims=True)
    return np.minimum(least, 0), np.maximum(most, 0)


def _step(span: Array, steps: float, dtype: DType) -> Array:
    """It is a divisor in turn, so an error in it moves a level the other way."""
    return _held(quotient(_held(span, dtype), steps, way=-1), dtype)


@reference(f"{Q}choose_qparams.tensor", has_ties=True)
def choose_qparams(input: Array, low: int, high: int, eps: float, _: DType) -> tuple[Array, Array]:
    least, most = _extremes(input.reshape(-1), None)
    scale = np.maximum(_step(most - least, high - low, input.dtype), _held(eps, FLOAT32))
    zero = np.clip(low - np.rint(_held(quotient(least, scale), FLOAT32)), low, high)
    return scale, convert(zero, INT64)


@reference(f"{Q}choose_qparams_symmetric.tensor", has_ties=True)
def choose_symmetric(
    input: Array, low: int, high: int, eps: float, dtype: DType
) -> tuple[Array, Array]:
    least, most = _extremes(input.reshape(-1), None)
    scale = _step(np.maximum(-least, most), (high - low) / 2, input.dtype)
    return np.maximum(scale, _held(eps, FLOAT32)), np.array([128 * (dtype == np.uint8)], INT64)


@reference(f"{Q}choose_qparams_per_token", has_ties=True)
def choose_per_token(input: Array, _: DType) -> tuple[Array, Array]:
    dtype = FLOAT32 if input.dtype == np.float16 else input.dtype
    largest = np.maximum(np.abs(widen(input)).max(-1, keepdims=True), 1e-5)
    return convert(_step(largest, 127, dtype), dtype), np.zeros(largest.shape, dtype)


@reference(f"{Q}choose_qparams_per_token_asymmetric", has_ties=True)
def choose_per_token_asymmetric(input: Array, _: DType) -> tuple[Array, Array]:
    dtype = input.dtype
    least, most = _extremes(input, (-1,))
    scale = np.maximum(_step(most - least, 255, dtype), float(np.finfo(FLOAT32).eps))
    below, above = (_held(quotient(end, scale), dtype) for end in (least, most))
    lean = _held(below - 128, dtype) + _held(above + 127, dtype)
    zero = _held(np.where(lean > 0, -128 - below, 127 - above), dtype)
    return scale, convert(np.rint(np.clip(zero, -128, 127)), INT64)


@reference("torchao::choose_qparams_affine", has_ties=True)
def choose_affine(
    input: Array,
    mapping: str,
    block: list[int],
    target: DType,
    low: int | None,
    high: int | None,
    eps: float | None,
    scale_dtype: DType | None,
    zero_dtype: DType | None,
    keepdim: bool,
) -> tuple[Array, Array]:
    dtype, counts = input.dtype, _counts(input.shape, block)
    low, high = _levels(low, high, target)
    blocks = input.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    least, most = _extremes(blocks, tuple(range(1, blocks.ndim, 2)))
    if mapping == "ASYMMETRIC":
        scale = _step(most - least, high - low, dtype)
    elif mapping == "SYMMETRIC":
        scale = _step(np.maximum(-least, most), (high - low) / 2, dtype)
    else:
        below, above = _step(least, low, dtype), _step(most, high, dtype)
        scale = np.where(below > above, below, above)
    scale = _held(np.maximum(scale, float(finfo(dtype).tiny) if eps is None else eps), dtype)
    if mapping == "ASYMMETRIC":
        shifted = _held(_held(low, dtype) - np.rint(_held(quotient(least, scale), dtype)), dtype)
        zero, usual = _clamped(shifted, low, high, dtype), INT32
    else:
        zero, usual = np.full(scale.shape, _held(int((high + low + 1) / 2), dtype)), dtype
    dims = zip(counts, block, input.shape, strict=True)
    shape = [count for count, size, whole in dims if keepdim or not size == whole != 1]
    return (
        convert(scale.reshape(shape), dtype if scale_dtype is None else scale_dtype),
        convert(zero.reshape(shape), usual if zero_dtype is None else zero_dtype),
    )


# Products


@reference("_int_mm")
def int_mm(self: Array, mat2: Array) -> Array:
    return convert(matrix_product(widen(self), widen(mat2)), INT32)


def _of_int8_product(self: Array, mat2: Array, scales: Array) -> list[Array]:
    weight = finite(mat2.T)
    of_product = of_sum(finite(self) @ weight, size_of(self) @ np.abs(weight), self.shape[1])
    return [unless_overflowing(of_product, self.dtype) * size_of(scales)]


@reference("_weight_int8pack_mm", error_scale=_of_int8_product)
def weight_int8pack_mm(self: Array, mat2: Array, scales: Array) -> Array:
    return rounded(matrix_product(widen(self), mat2.T.astype(FLOAT64)) * widen(scales), self.dtype)


def _scaled(factor: Array, scale: Array) -> Array:
    return scaled(widen(factor), widen(scale.reshape(()) if scale.size == 1 else scale))


def _divisor(scale_result: Array | None, out_dtype: DType | None) -> Array:
    """PyTorch ignores it for a result that is float8 only by default."""
    if scale_result is None or out_dtype is None or out_dtype not in FLOAT8S:
        return np.ones(())
    return widen(scale_result.reshape(()))


def _of_scaled_product(
    self: Array, mat2: Array, scale_a: Array, scale_b: Array, bias: Array | None, *options: Any
) -> list[Array]:
    left, right = _scaled(self, scale_a), _scaled(mat2, scale_b)
    of_product = of_sum(finite(left) @ finite(right), size_of(left) @ size_of(right), len(right))
    of_total = unless_overflowing(of_product + (0 if bias is None else size_of(bias)), FLOAT32)
    return [of_total / np.abs(_divisor(*options[:2]))]


@reference("_scaled_mm", error_scale=_of_scaled_product)
def scaled_mm(
    self: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    scale_result: Array | None,
    out_dtype: DType | None,
    use_fast_accum: bool,
) -> Array:
    product = matrix_product(_scaled(self, scale_a), _scaled(mat2, scale_b))
    total = product if bias is None else product + widen(bias)
    total = quotient(total, _divisor(scale_result, out_dtype))
    return rounded(total, self.dtype if out_dtype is None else out_dtype)
