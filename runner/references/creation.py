"""Ops that make a tensor from numbers. The backend lays the result out in its memory format."""

from __future__ import annotations

import math

import numpy as np

from .error_scales import size_of
from .numbers import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    Scalar,
    convert,
    is_float,
    promote,
    rounded,
)
from .table import reference


def _or(dtype: DType | None, default: DType) -> DType:
    return default if dtype is None else dtype


@reference("empty.memory_format")
def empty(size: list[int], *, dtype: DType | None, **_: object) -> Array:
    return np.zeros(size, _or(dtype, FLOAT32))


@reference("scalar_tensor")
def scalar_tensor(s: Scalar, *, dtype: DType | None, **_: object) -> Array:
    return convert(s, _or(dtype, FLOAT32))


@reference("full")
def full(size: list[int], fill_value: Scalar, *, dtype: DType | None, **_: object) -> Array:
    return np.full(size, convert(fill_value, _or(dtype, promote(fill_value))))


@reference("zeros")
def zeros(size: list[int], *, dtype: DType | None, **_: object) -> Array:
    return full(size, 0.0, dtype=dtype)


@reference("ones")
def ones(size: list[int], *, dtype: DType | None, **_: object) -> Array:
    return full(size, 1.0, dtype=dtype)


@reference("fill.Scalar", "fill.Tensor")
def fill(self: Array, value: Array | Scalar) -> Array:
    return np.full(self.shape, convert(value, self.dtype))


@reference("full_like")
def full_like(self: Array, fill_value: Scalar, *, dtype: DType | None, **_: object) -> Array:
    return np.full(self.shape, convert(fill_value, _or(dtype, self.dtype)))


@reference("arange.start_step", error_scale=lambda start, *_, **__: [size_of(start)])
def arange(start: Scalar, end: Scalar, step: Scalar, *, dtype: DType | None, **_: object) -> Array:
    dtype = _or(dtype, promote(start, end, step, 0))
    if dtype == INT64 or all(isinstance(number, int) for number in (start, end, step)):
        count = len(range(int(start), int(end), int(step)))
    else:
        count = math.ceil((float(end) - float(start)) / float(step))
    exact = FLOAT64 if is_float(dtype) else INT64
    return rounded(convert(start, exact) + convert(step, exact) * np.arange(count), dtype)


@reference("arange")
def arange_from_zero(end: Scalar, *, dtype: DType | None, **_: object) -> Array:
    return arange(0, end, 1, dtype=dtype)
