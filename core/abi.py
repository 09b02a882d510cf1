"""The calling convention of templates/c/runtime/opforge.h, in ctypes."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from . import dtypes
from .schema import MAX_RANK, Kind

SCRATCH_ALIGNMENT = 64
MESSAGE_BYTES = 512
_STORED, _NUMBER, _ABSENT = 0, 1, 3  # of_origin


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
        self.dtype, self.origin, self.rank = dtypes.CODES[dtype], _STORED, len(shape)
        self.shape[: len(shape)], self.strides[: len(shape)] = shape, strides


class CList(c.Structure):
    _fields_ = (("items", c.c_void_p), ("count", c.c_int64))


class _Scalar(c.Structure):
    _fields_ = (("dtype", c.c_int), ("integer", c.c_int64), ("real", c.c_double))


class _Member(c.Union):
    _fields_ = (
        ("flag", c.c_bool),
        ("integer", c.c_int64),
        ("real", c.c_double),
        ("scalar", _Scalar),
        ("text", c.c_char_p),
        ("dtype", c.c_int),
        ("list", CList),
        ("tensor", c.c_void_p),
    )


class CValue(c.Structure):
    _fields_ = (("none", c.c_bool), ("member", _Member))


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
        ("message", c.c_char * MESSAGE_BYTES),
        ("kernels_own", c.c_int64 * 5),
    )


class Packer:
    """Turns arguments into C structures, and keeps alive all that they point to."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def array(self, element: Any, items: Sequence[Any]) -> CList:
        self._kept.append((element * len(items))(*items))
        return CList(c.addressof(self._kept[-1]), len(items))

    def values(self, arguments: Iterable[tuple[Kind, Any]]) -> int:
        """The address of an array of `of_value`."""
        values = [
            CValue(True) if value is None else CValue(False, self._member(kind, value))
            for kind, value in arguments
        ]
        return int(self.array(CValue, values).items)

    def tensors(self, values: Sequence[Any]) -> CList:
        tensors = (CTensor * len(values))()
        self._kept.append(tensors)
        for tensor, value in zip(tensors, values, strict=True):
            if value is None:  # a hole in a list
                tensor.origin, tensor.rank = _ABSENT, 1
            else:
                self.describe(tensor, value)
        return CList(c.addressof(tensors), len(values))

    def describe(self, tensor: CTensor, value: Any) -> None:
        """From an array or a number. A subclass may know other kinds of tensor."""
        array = np.asarray(value)
        self._kept.append(array)
        strides = [step // array.itemsize for step in array.strides]
        tensor.describe(array.dtype.name, array.shape, strides)
        tensor.data = array.ctypes.data
        tensor.origin = _STORED if isinstance(value, np.ndarray) else _NUMBER

    def _member(self, kind: Kind, value: Any) -> _Member:
        match kind:
            case Kind.TENSOR:
                return _Member(tensor=self.tensors([value]).items)
            case Kind.TENSORS:
                return _Member(list=self.tensors(value))
            case Kind.INTS | Kind.FLOATS:
                element = c.c_int64 if kind is Kind.INTS else c.c_double
                return _Member(list=self.array(element, value))
            case Kind.SCALAR:
                parts = (0, value) if isinstance(value, float) else (value, 0.0)
                return _Member(scalar=_Scalar(dtypes.CODES[np.array(value).dtype.name], *parts))
            case Kind.STR:
                self._kept.append(value.encode())
                return _Member(text=self._kept[-1])
            case Kind.DTYPE:
                return _Member(dtype=dtypes.CODES[value.name])
        name = {Kind.BOOL: "flag", Kind.INT: "integer", Kind.FLOAT: "real"}[kind]
        return _Member(**{name: value})
