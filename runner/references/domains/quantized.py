"""The domains of the quantization ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..numbers import BOOL, FLOAT8S, Array, DType, is_float
from .terms import at_least, domain, floats, need, one_dtype, position, spreads_over, within

Q = "quantized_decomposed::"


def _quantizable(tensor: Array) -> None:
    need(is_float(tensor.dtype) and tensor.itemsize <= 4)


def _integers(*tensors: Array | None) -> None:
    need(all(tensor is None or tensor.dtype.kind in "iu" for tensor in tensors))


def _levels(low: int | None, high: int | None, dtype: DType) -> tuple[int, int]:
    need(dtype.kind in "iu" and dtype.itemsize <= 4)
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    need(limits.min <= low <= high <= limits.max)
    return low, high


def _nonzero_in_float32(number: float) -> None:
    with np.errstate(over="ignore"):
        need(abs(np.float32(number)) > 0)


def _qparams(scales: Array | float, zeros: Array | int | None, low: int, high: int) -> None:
    if isinstance(scales, np.ndarray):
        floats(scales)
        need((np.abs(np.asarray(scales).astype(np.float64)) > 0).all())
    else:
        _nonzero_in_float32(scales)
    if zeros is not None:
        need(np.asarray(zeros).dtype != BOOL)
        values = np.asarray(zeros).astype(np.float64)
        need(((low <= values) & (values <= high)).all())


def _sized(count: int, *tensors: Array | float | None) -> None:
    need(all(tensor is None or np.size(tensor) == count for tensor in tensors))


def _shaped(shape: Sequence[int], *tensors: Array | None) -> None:
    need(all(tensor is None or tensor.shape == tuple(shape) for tensor in tensors))


def _per_tensor(scale: Array | float, zero: Array | int, low: int, high: int) -> None:
    _sized(1, scale, zero)
    _integers(np.asarray(zero))
    _qparams(scale, zero, low, high)


def _per_channel(input: Array, scales: Array, zeros: Array | None, axis: int) -> None:
    _shaped([input.shape[position(axis, input.ndim)]], scales, zeros)


def _per_token(input: Array, scales: Array, zeros: Array) -> None:
    need(input.ndim > 0)
    _shaped([*input.shape[:-1], 1], scales, zeros)


def _per_group(input: Array, scales: Array, zeros: Array | None, size: int) -> None:
    need(input.ndim == 2 and scales.ndim > 0 and (zeros is None or zeros.ndim > 0))
    rows, width = input.shape
    at_least(2, size)
    size = min(size, width) if scales.shape[-1] == 1 else size
    need(size > 0 and width % size == 0)
    _sized(rows * width // size, scales, zeros)


def _block_count(input: Array, block: list[int]) -> int:
    need(len(block) == input.ndim)
    pairs = list(zip(input.shape, block, strict=True))
    need(all(whole == size or (size > 0 and whole % size == 0) for whole, size in pairs))
    return math.prod(whole // size for whole, size in pairs if size)


def _dequantizes(input: Array, dtype: DType, to: DType | None) -> None:
    need(input.dtype == dtype and (to is None or is_float(to)))


@domain(f"{Q}quantize_per_tensor {Q}quantize_per_tensor.tensor")
def quantize(
    input: Array, scale: Array | float, zero: Array | int, low: int, high: int, dtype: DType
) -> None:
    _quantizable(input)
    _per_tensor(scale, zero, *_levels(low, high, dtype))


@domain(f"{Q}dequantize_per_tensor {Q}dequantize_per_tensor.tensor")
def dequantize(
    input: Array,
    scale: Array | float,
    zero: Array | int,
    low: int,
    high: int,
    dtype: DType,
    to: DType | None,
) -> None:
    _dequantizes(input, dtype, to)
    _per_tensor(scale, zero, *_levels(low, high, dtype))


@domain(f"{Q}quantize_per_channel")
def quantize_per_channel(
    input: Array, scales: Array, zeros: Array, axis: int, low: int, high: int, dtype: DType
) -> None:
    _quantizable(input)
    _per_channel(input, scales, zeros, axis)
    _integers(zeros)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain(f"{Q}dequantize_per_channel")
def dequantize_per_channel(
    input: Array,
    scales: Array,
    zeros: Array | None,
    axis: int,
    low: int,
    high: int,
    dtype: DType,
    to: DType | None,
) -> None:
    _dequantizes(input, dtype, to)
    _per_channel(input, scales, zeros, axis)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain(f"{Q}quantize_per_token")
def quantize_per_token(
    input: Array, scales: Array, zeros: Array, low: int, high: int, dtype: DType
) -> None:
    floats(input)
    _per_token(input, scales, zeros)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain(f"{Q}dequantize_per_token")
def dequantize_per_token(
    input: Array, scales: Array, zeros: Array, low: int, high: int, dtype: DType, to: DType
) -> None:
    _dequantizes(input, dtype, to)
    _per_token(input, scales, zeros)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain(f"{Q}quantize_per_channel_group")
def quantize_per_group(
    input: Array, scales: Array, zeros: Array, low: int, high: int, dtype: DType, size: int
) -> None:
    floats(input)
    _per_group(input, scales, zeros, size)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain(f"{Q}dequantize_per_channel_group")
def dequantize_per_group(
    input: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    dtype: DType,
    size: int,
    to: DType,
) -> None:
    _dequantizes(input, dtype, to)
    _per_group(input, scales, zeros, size)
    _qparams(scales, zeros, *_levels(low, high, dtype))


@domain("torchao::quantize_affine")
def quantize_affine(
    input: Array,
    block: list[int],
    scale: Array,
    zero: Array | None,
    dtype: DType,
    low: int | None,
    high: int | None,
) -> None:
    _quantizable(input)
    _sized(_block_count(input, block), scale, zero)
    _qparams(scale, zero, *_levels(low, high, dtype))


@domain("torchao::dequantize_affine")
def dequantize_affine(
    input: Array,
    block: list[int],
    scale: Array,
    zero: Array | None,
    dtype: DType,
    low: int | None,
    high: int | None,
    to: DType,
) -> None:
    _dequantizes(input, dtype, to)
    need(to != np.float64)
    _sized(_block_count(input, block), scale, zero)
    _qparams(scale, zero, *_levels(low, high, dtype))


@domain(f"{Q}choose_qparams.tensor {Q}choose_qparams_symmetric.tensor")
def choose_qparams(input: Array, low: int, high: int, eps: float, dtype: DType) -> None:
    _quantizable(input)
    _levels(low, high, dtype)
    need(input.size > 0 and dtype.itemsize <= 2 and low <= 0 <= high and low != high and eps > 0)
    _nonzero_in_float32(eps)


@domain(f"{Q}choose_qparams_per_token {Q}choose_qparams_per_token_asymmetric")
def choose_per_token(input: Array, dtype: DType) -> None:
    floats(input)
    need(input.ndim > 0 and input.shape[-1] > 0 and dtype == np.int8)


@domain("torchao::choose_qparams_affine")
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
) -> None:
    _quantizable(input)
    need(mapping in ("SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR", "ASYMMETRIC"))
    low, high = _levels(low, high, target)
    _block_count(input, block)
    need(low < high and math.prod(block) > 1)
    need((scale_dtype is None or is_float(scale_dtype)) and zero_dtype != BOOL)
    if eps is not None:
        need(eps > 0)
        _nonzero_in_float32(eps)


def _looks_up(
    shape: Sequence[int], scales: Array, zeros: Array | None, indices: Array, dtype: DType | None
) -> None:
    rows, width = shape
    _quantizable(scales)
    one_dtype(scales, zeros)
    need(scales.ndim in (1, 2) and (dtype is None or is_float(dtype)))
    groups = math.prod(scales.shape[1:])
    need(groups > 0 and width % groups == 0 and width // groups > 1)
    shapes = [(rows, groups), *[(rows,)] * (groups == 1)]
    need(all(each is None or each.shape in shapes for each in (scales, zeros)))
    within(indices, 0, rows)


@domain(f"{Q}embedding_byte {Q}embedding_byte.dtype")
def embedding_byte(
    weight: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    indices: Array,
    dtype: DType | None = None,
) -> None:
    need(weight.ndim == 2 and weight.itemsize == 1)
    _looks_up(weight.shape, scales, zeros, indices, dtype)
    _qparams(scales, zeros, *_levels(low, high, weight.dtype))


@domain(f"{Q}embedding_4bit {Q}embedding_4bit.dtype")
def embedding_4bit(
    weight: Array,
    scales: Array,
    zeros: Array | None,
    low: int,
    high: int,
    indices: Array,
    dtype: DType | None = None,
) -> None:
    need(weight.ndim == 2 and weight.dtype == np.uint8 and (low, high) == (-8, 7))
    _looks_up([len(weight), 2 * weight.shape[1]], scales, zeros, indices, dtype)
    _qparams(scales, zeros, low, high)


@domain("_int_mm")
def int_mm(self: Array, mat2: Array) -> None:
    need(self.dtype in (np.uint8, np.int8) and mat2.dtype == np.int8)
    need(self.ndim == mat2.ndim == 2 and self.shape[1] == mat2.shape[0])


@domain("_weight_int8pack_mm")
def weight_int8pack_mm(self: Array, mat2: Array, scales: Array) -> None:
    _quantizable(self)
    one_dtype(self, scales)
    need(self.ndim == mat2.ndim == 2 and self.shape[1] == mat2.shape[1] and mat2.dtype == np.int8)
    _shaped(mat2.shape[:1], scales)
    _qparams(scales, None, 0, 0)


@domain("_scaled_mm")
def scaled_mm(
    self: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None,
    scale_result: Array | None,
    out_dtype: DType | None,
    use_fast_accum: bool,
) -> None:
    need(self.dtype in FLOAT8S and mat2.dtype in FLOAT8S)
    need(self.ndim == mat2.ndim == 2 and self.shape[1] == mat2.shape[0])
    rows, columns = self.shape[0], mat2.shape[1]
    is_row_wise = (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns))
    need(is_row_wise or scale_a.size == scale_b.size == 1)
    need(scale_result is None or scale_result.size == 1)
    for scale in (scale_a, scale_b, *([] if scale_result is None else [scale_result])):
        need(scale.dtype == np.float32)
        _qparams(scale, None, 0, 0)
    if bias is not None:
        need(is_float(bias.dtype) and bias.itemsize in (2, 4) and bias.size == columns)
        spreads_over(bias.shape, (rows, columns))
    need(out_dtype is None or (is_float(out_dtype) and out_dtype.itemsize <= 4))


@domain("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams")
def fake_quantize(
    self: Array, scale: Array | float, zero: Array | int, low: int, high: int
) -> None:
    if isinstance(scale, np.ndarray):
        need(scale.dtype == np.float32 and np.asarray(zero).itemsize >= 4)
    quantize(self, scale, zero, low, high, np.dtype(np.int32))


@domain("fake_quantize_per_channel_affine")
def fake_quantize_per_channel(
    self: Array, scale: Array, zero: Array, axis: int, low: int, high: int
) -> None:
    need(scale.dtype == np.float32 and zero.dtype == np.int32)
    quantize_per_channel(self, scale, zero, axis, low, high, np.dtype(np.int32))
