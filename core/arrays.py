"""NumPy's side of dtypes and planned tensors, and arrays in messages."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import dtypes
from .system.forking import delaying_fork
from .tensor import Tensor

Array = NDArray[Any]
Result = Array | tuple[Array, ...] | list[Array]

ALIGNMENT = 64  # OF_SCRATCH_ALIGNMENT, and a cache line
_BUILT_IN = {name: np.dtype(name) for name in dtypes.NAMES if name not in dtypes.NOT_IN_NUMPY}
_BUILT_IN_NAMES = {dtype: name for name, dtype in _BUILT_IN.items()}


@cache
def _ml_dtypes() -> Any:
    """Imported on first use, since it takes longer to load than a whole run."""
    with delaying_fork():
        import ml_dtypes

    return ml_dtypes


def is_from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in dtypes.NOT_IN_NUMPY


def finfo(dtype: Any) -> Any:
    """np.finfo, for the floats of ml_dtypes too."""
    return (_ml_dtypes() if is_from_ml_dtypes(np.dtype(dtype)) else np).finfo(dtype)


class _DtypesByName(Mapping[str, np.dtype[Any]]):
    """Loads ml_dtypes only when one of its dtypes is looked up."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in dtypes.NOT_IN_NUMPY:
            return _BUILT_IN[name]
        dtype: np.dtype[Any] = np.dtype(getattr(_ml_dtypes(), name))
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in dtypes.DTYPES

    def __iter__(self) -> Iterator[str]:
        return iter(dtypes.DTYPES)

    def __len__(self) -> int:
        return len(dtypes.DTYPES)


class _NamesByDtype(Mapping[np.dtype[Any], str]):
    """Much faster than `dtype.name`."""

    def __getitem__(self, dtype: np.dtype[Any]) -> str:
        name = dtype.type.__name__
        return name if name in dtypes.NOT_IN_NUMPY and dtype.isnative else _BUILT_IN_NAMES[dtype]

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return iter(NUMPY_DTYPES.values())

    def __len__(self) -> int:
        return len(NUMPY_DTYPES)


NUMPY_DTYPES: Mapping[str, np.dtype[Any]] = _DtypesByName()
DTYPE_NAMES: Mapping[np.dtype[Any], str] = _NamesByDtype()
_OTHER_SPELLINGS = {
    **dtypes.NAMES_IN_RULES,
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def dtype_named(word: str) -> np.dtype[Any] | None:
    """The dtype that `word` spells, in NumPy's, PyTorch's or the registry's way."""
    word = word.removeprefix("torch.")
    return NUMPY_DTYPES.get(_OTHER_SPELLINGS.get(word, word))


def converted(array: Array, dtype: str) -> Array:
    """As templates/c/runtime/convert.c does it. The references have their own."""
    source = DTYPE_NAMES[array.dtype]
    if source == dtype:
        return array
    with np.errstate(all="ignore"):
        if dtype in dtypes.INTEGERS and dtypes.is_float(source):
            real = np.nan_to_num(array.astype(np.float64))
            inside = np.clip(real, -(2.0**63), 2.0**63 - 1024).astype(np.int64)
            array = np.where(real >= 2.0**63, 2**63 - 1, inside)
        elif (row := dtypes.DTYPES[dtype]).computed_in:
            array = array.astype(row.computed_in)
            array = np.clip(array, *row.limits) if row.saturates else array
        return np.asarray(array).astype(NUMPY_DTYPES[dtype])


def number_as(number: float, *steps: str) -> Array:
    """A 0-d array of the number, converted to each dtype in turn."""
    value = np.array(number, np.float64 if isinstance(number, float) else np.int64)
    return functools.reduce(converted, steps, value)


def describe(array: Array) -> str:
    """Such as float32[2,6]."""
    return f"{array.dtype.name}[{','.join(map(str, array.shape))}]"


def flatten(result: Result) -> list[Array]:
    return list(result) if isinstance(result, list | tuple) else [result]


def dim_order(strides: Sequence[int]) -> list[int]:
    """Outermost first."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def empty_array(tensor: Tensor) -> Array:
    """Uninitialised, with the shape, dtype and layout of a dense tensor."""
    order = dim_order(tensor.strides)
    array = np.empty([tensor.shape[dim] for dim in order], NUMPY_DTYPES[tensor.dtype])
    return array.transpose([order.index(dim) for dim in range(tensor.rank)])


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in tensors)


def aligned_bytes(size: int) -> Array:
    block = np.empty(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def aligned_copy(array: Array) -> Array:
    """Row-major. Vector loads from it straddle no cache lines."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
