"""PyTorch's promotion and conversions, and Python numbers that stand for tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opforge.core.dtypes import FLOAT8, NARROW_FLOATS

Array = NDArray[Any]
DType = np.dtype[Any]
Scalar = bool | int | float

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


class _Named:
    """Some dtypes, for `in`, which need not load ml_dtypes."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __contains__(self, dtype: DType) -> bool:
        return dtype.type.__name__ in self._names


HALVES, FLOAT8S = _Named(NARROW_FLOATS), _Named(FLOAT8)
_NARROW = _Named(NARROW_FLOATS + FLOAT8)
_keeps_digits = ContextVar("keeps_digits", default=False)


class Number(np.ndarray[Any, Any]):
    """A 0-d array of PyTorch's default dtype, whose arithmetic uses the unrounded value."""

    value: Scalar | None = None  # None in views and copies, which are ordinary tensors

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return _unrounded(self).astype(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(np.asarray, kwargs["out"]))
        return getattr(ufunc, method)(*map(_unrounded, inputs), **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.where:  # elementwise, but not a ufunc
            return func(*map(_unrounded, args))
        return super().__array_function__(func, types, args, kwargs)


def _unrounded(x: Any) -> Any:
    return np.asarray(x if x.value is None else x.value) if isinstance(x, Number) else x


def number_tensor(value: Scalar) -> Array:
    """How a reference receives a Python number that was given for a tensor."""
    with np.errstate(over="ignore"):
        number = np.array(value, FLOAT32 if isinstance(value, float) else None).view(Number)
    number.value = value
    return number


def alone(x: Array) -> Array:
    """With no operand to promote it, a number is the float32 that it rounds to."""
    return np.asarray(x)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"  # bfloat16 has a kind of its own


def _kind(dtype: DType) -> int:
    return is_float(dtype) + (dtype != BOOL)


def _common(a: DType, b: DType) -> DType:
    if a != b and a in HALVES and b in HALVES:
        return FLOAT32
    return max(a, b, key=lambda dtype: dtype.itemsize) if is_float(a) else np.promote_types(a, b)


def promote(*operands: Array | Scalar) -> DType:
    """The highest kind wins. Within it, tensors with dims decide, then 0-d ones, then numbers."""
    tensors = [x if isinstance(x, np.ndarray) else number_tensor(x) for x in operands]
    says = [(_kind(x.dtype), x.ndim > 0, getattr(x, "value", None) is None) for x in tensors]
    loudest = max(says)
    return reduce(
        _common, {x.dtype for x, say in zip(tensors, says, strict=True) if say == loudest}
    )


def float_or_default(dtype: DType) -> DType:
    return dtype if is_float(dtype) else FLOAT32


def convert(x: Array | Scalar, dtype: DType) -> Array:
    """A new array, as `Tensor.to` would give: integers wrap and floats are cut towards zero."""
    source: Array = np.asarray(_unrounded(x))
    if dtype in _NARROW and source.dtype != dtype:
        source = source.astype(FLOAT32)
        if dtype.type.__name__ == "float8_e4m3fn":  # PyTorch saturates, where ml_dtypes gives NaN
            source = np.asarray(np.clip(source, -448, 448))
    elif dtype.kind in "iu" and is_float(source.dtype):
        # PyTorch leaves floats outside int64 undefined. Here they saturate, and NaN is 0.
        real = np.nan_to_num(source.astype(FLOAT64))
        inside = np.clip(real, -(2.0**63), np.nextafter(2.0**63, 0)).astype(INT64)
        source = np.where(real >= 2.0**63, np.iinfo(INT64).max, inside)
    return source.astype(dtype)


@contextlib.contextmanager
def keeping_digits() -> Iterator[None]:
    """Meanwhile, a computed result that would have 8 or 16 bits stays float64."""
    token = _keeps_digits.set(True)
    try:
        yield
    finally:
        _keeps_digits.reset(token)


def rounded(x: Array, dtype: DType) -> Array:
    """The last step of a computed result."""
    return convert(x, FLOAT64 if dtype in _NARROW and _keeps_digits.get() else dtype)


def widen(x: Array) -> Array:
    """The same values as float64 or int64. Bool stays, since there + is "or" and * is "and"."""
    return x.astype(FLOAT64 if is_float(x.dtype) else BOOL if x.dtype == BOOL else INT64)


def operand(x: Array | Scalar, dtype: DType) -> Array:
    """`x` as it enters arithmetic whose result is `dtype`, widened.

    Beside 16-bit floats, a number or a 0-d tensor keeps the precision of float32.
    """
    return widen(convert(x, FLOAT32 if dtype in HALVES and np.ndim(x) == 0 else dtype))


def in_common_dtype(*operands: Array | Scalar) -> list[Array]:
    dtype = promote(*operands)
    return [convert(x, dtype) for x in operands]


def working_dtype(dtype: DType) -> DType:
    """The dtype in which a kernel computes."""
    return FLOAT32 if dtype in _NARROW else dtype
