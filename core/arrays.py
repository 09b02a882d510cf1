"""NumPy's side of dtypes and planned tensors, and arrays in messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import dtypes
from .bfloat16 import bfloat16, is_bfloat16
from .tensor import Tensor

Array = NDArray[Any]
Result = Array | tuple[Array, ...] | list[Array]

_BUILT_IN = {name: np.dtype(name) for name in dtypes.ITEM_SIZE if name != "bfloat16"}
_BUILT_IN_NAMES = {dtype: name for name, dtype in _BUILT_IN.items()}


class _DtypesByName(Mapping[str, np.dtype[Any]]):
    """Loads bfloat16 only when it is looked up."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        return bfloat16() if name == "bfloat16" else _BUILT_IN[name]

    def __contains__(self, name: object) -> bool:
        return name in dtypes.ITEM_SIZE

    def __iter__(self) -> Iterator[str]:
        return iter(dtypes.ITEM_SIZE)

    def __len__(self) -> int:
        return len(dtypes.ITEM_SIZE)


class _NamesByDtype(Mapping[np.dtype[Any], str]):
    """Much faster than `dtype.name`."""

    def __getitem__(self, dtype: np.dtype[Any]) -> str:
        return "bfloat16" if is_bfloat16(dtype) and dtype.isnative else _BUILT_IN_NAMES[dtype]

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
