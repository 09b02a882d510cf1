"""FBGEMM's rowwise quantization. A row holds its codes, and then its scale and its bias."""

from __future__ import annotations

import numpy as np

from .error_scales import size_of, underflow_in, unless_overflowing
from .numbers import FLOAT32, Array, rounded
from .table import reference


def packed(codes: Array, bit_rate: int) -> Array:
    """The first code of a byte is in its lowest bits."""
    bits = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bit_rate, "little")
    return np.packbits(bits.reshape(*codes.shape[:-1], codes.shape[-1] * bit_rate), -1, "little")


def unpacked(row_bytes: Array, bit_rate: int) -> Array:
    bits = np.unpackbits(row_bytes, -1, bitorder="little")
    grouped = bits.reshape(*bits.shape[:-1], bits.shape[-1] // bit_rate, bit_rate)
    return np.packbits(grouped, -1, "little")[..., 0]


def _with_footer(row_bytes: Array, scale: Array, bias: Array, dtype: str) -> Array:
    footer = np.concatenate([scale, bias], -1)
    plain = np.where(np.isnan(footer), np.nan, np.where(footer == 0, 0, footer))
    stored = plain.astype(dtype, order="C").view(np.uint8)
    return np.ascontiguousarray(np.concatenate([row_bytes, stored], -1))


def _codes(scaled: Array, top: int) -> Array:
    return np.asarray(np.rint(np.clip(np.nan_to_num(scaled), 0, top)), np.uint8)


@reference("fbgemm::FloatToFused8BitRowwiseQuantized", exact=True)
def to_8_bits(t: Array) -> Array:
    """The format fixes each step as one in float32."""
    x = t.astype(FLOAT32)
    low = x.min(-1, keepdims=True)
    span = x.max(-1, keepdims=True) - low
    codes = _codes((x - low) * (np.float32(255) / (span + np.float32(1e-8))), 255)
    return _with_footer(codes, span / np.float32(255), low, "<f4")


@reference("fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf", exact=True)
def to_n_bits(input: Array, bit_rate: int) -> Array:
    x, top = input.astype(FLOAT32), 2**bit_rate - 1
    low = x.min(-1, keepdims=True).astype(np.float16).astype(FLOAT32)
    scale = ((x.max(-1, keepdims=True) - low) / np.float32(top)).astype(np.float16).astype(FLOAT32)
    scale[scale == 0] = 1
    codes = _codes((x - low) * (np.float32(1) / scale), top)
    return _with_footer(packed(codes, bit_rate), scale, low, "<f2")


def _parts(input: Array, bit_rate: int | None) -> tuple[Array, Array, Array]:
    """The codes, the scale and the bias. With no bit rate, the last two are float32."""
    size, dtype = (8, "<f4") if bit_rate is None else (4, "<f2")
    footer = input[..., -size:].copy().view(dtype).astype(np.float64)
    return unpacked(input[..., :-size], bit_rate or 8), footer[..., :1], footer[..., 1:]


def _of_dequantized(input: Array, bit_rate: int | None = None) -> list[Array]:
    """A denormal scale may be flushed to zero."""
    codes, scale, bias = _parts(input, bit_rate)
    flushed = codes * (np.abs(scale) < np.finfo(FLOAT32).tiny) * underflow_in(FLOAT32)
    return [unless_overflowing(size_of(codes * scale), FLOAT32) + size_of(bias) + flushed]


@reference(
    "fbgemm::Fused8BitRowwiseQuantizedToFloat",
    "fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat",
    error_scale=_of_dequantized,
)
def dequantized(input: Array, bit_rate: int | None = None) -> Array:
    codes, scale, bias = _parts(input, bit_rate)
    return rounded(codes * scale + bias, FLOAT32)
