"""NumPy's side of dtypes and planned tensors, and arrays in messages."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..generator import dtypes
from ..generator.tensor import Tensor

Array = NDArray[Any]
Result = Array | tuple[Array, ...] | list[Array]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in dtypes.ITEM_SIZE
}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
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
