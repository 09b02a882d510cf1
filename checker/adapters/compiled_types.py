"""The calling convention of templates/c/runtime/opforge.h, in ctypes."""

from __future__ import annotations

import ctypes as c
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.schema import MAX_RANK, Kind, Param

DTYPES = tuple(dtypes.ITEM_SIZE)
SCRATCH_ALIGNMENT = 64
_STORED, _NUMBER, _ABSENT = 0, 1, 3


class Status(IntEnum):
    OK = 0
    INVALID = 1
    NEED_ROOM = 2
    WRONG_BUILD = 3
    UNSUPPORTED = 4


class CTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("dtype", c.c_int),
        ("origin", c.c_int),
        ("rank", c.c_int64),
        ("shape", c.c_int64 * MAX_RANK),
        ("strides", c.c_int64 * MAX_RANK),
        ("key", c.c_int64),
        ("word", c.c_int64),
    )

    def describe(self, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.dtype, self.origin, self.rank = DTYPES.index(dtype), _STORED, len(shape)
        self.shape[: len(shape)], self.strides[: len(shape)] = shape, strides


class _List(c.Structure):
    _fields_ = (("items", c.c_void_p), ("count", c.c_int64))


class _Scalar(c.Structure):
    _fields_ = (("dtype", c.c_int), ("integer", c.c_int64), ("real", c.c_double))


class _Members(c.Union):
    _fields_ = (
        ("flag", c.c_bool),
        ("integer", c.c_int64),
        ("real", c.c_double),
        ("scalar", _Scalar),
        ("text", c.c_char_p),
        ("dtype", c.c_int),
        ("list", _List),
        ("tensor", c.c_void_p),
    )


class CValue(c.Structure):
    _fields_ = (("none", c.c_bool), ("held", _Members))


class CCall(c.Structure):
    _fields_ = (
        ("threads", c.c_int),
        ("parallel", c.c_void_p),
        ("pool", c.c_void_p),
        ("scratch", c.c_void_p),
        ("outputs", c.POINTER(CTensor)),
        ("output_capacity", c.c_int64),
        ("output_count", c.c_int64),
        ("scratch_bytes", c.c_int64),
        ("scratch_capacity", c.c_int64),
        ("compute", c.c_int),
        ("running", c.c_bool),
        ("status", c.c_int),
        ("message", c.c_char * 512),
        ("kernels_own", c.c_int64 * 5),
    )


class CArguments:
    """An array of `of_value`, with all that it points to."""

    def __init__(self, params: Sequence[Param], arguments: dict[str, Any]) -> None:
        self.values = (CValue * max(len(params), 1))()
        self._kept: list[object] = []
        for slot, param in zip(self.values, params, strict=False):
            slot.none = arguments[param.name] is None
            if not slot.none:
                self._fill(slot.held, param.kind, arguments[param.name])

    def _fill(self, held: _Members, kind: Kind, value: Any) -> None:
        match kind:
            case Kind.BOOL:
                held.flag = value
            case Kind.INT:
                held.integer = value
            case Kind.FLOAT:
                held.real = value
            case Kind.SCALAR:
                integer, real = (0, value) if isinstance(value, float) else (value, 0.0)
                held.scalar = _Scalar(DTYPES.index(np.array(value).dtype.name), integer, real)
            case Kind.STR:
                held.text = value.encode()
            case Kind.DTYPE:
                held.dtype = DTYPES.index(value.name)
            case Kind.INTS | Kind.FLOATS:
                items = np.array(value, np.int64 if kind is Kind.INTS else np.float64)
                self._kept.append(items)
                held.list = _List(items.ctypes.data, len(value))
            case Kind.TENSOR:
                held.tensor = self._tensors([value])
            case Kind.TENSORS:
                held.list = _List(self._tensors(value), len(value))

    def _tensors(self, values: Sequence[Any]) -> int:
        tensors = (CTensor * len(values))()
        self._kept.append(tensors)
        for tensor, value in zip(tensors, values, strict=True):
            if value is None:
                tensor.origin, tensor.rank = _ABSENT, 1
                continue
            array: Array = np.asarray(value)
            self._kept.append(array)
            strides = [step // array.itemsize for step in array.strides]
            tensor.describe(array.dtype.name, array.shape, strides)
            tensor.data = array.ctypes.data
            tensor.origin = _STORED if isinstance(value, np.ndarray) else _NUMBER
        return c.addressof(tensors)
