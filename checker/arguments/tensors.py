"""Reads words that stand for tensors. Random and stored ones take no memory at this stage."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from opforge.core.schema import MAX_RANK, MAX_TENSORS, Param
from opforge.core.tensor_files import TensorFile, shape_problem

from .values import (
    TIMES,
    Misread,
    Number,
    is_bracketed,
    is_none,
    is_number,
    list_items,
    quoted,
    read_dtype,
    read_element,
    read_int,
    without_size_class,
)

_FORMS = "write a tensor as 2x3, f16:2x3, 'f32[]', @1,2,3, x.npy, d.npz:name or w.safetensors:name"
# With no dtype in its word, a tensor gets the first of these that its parameter allows.
_NATURAL_DTYPES = ("float32", "float64", "int64", "bool", "int32", *dtypes.ITEM_SIZE)


@dataclass(frozen=True)
class RandomTensor:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def hollow(self) -> Array:
        """The same shape and dtype, over a single element."""
        return np.ndarray(self.shape, self.dtype, bytearray(16), strides=[0] * len(self.shape))


TensorWord = RandomTensor | TensorFile | Array | Number


def read_tensor(word: str, param: Param) -> TensorWord:
    if file := TensorFile.named(word):
        return file
    head, typed, values = (part.strip() for part in word.partition("@"))
    if typed:
        return _typed_in(head, values, param)
    if is_number(word) and not word.isdigit():
        raise Misread(f"a tensor's sizes are whole and not negative; for the number, write @{word}")
    dtype, shape = _dtype_and_shape(word)
    if shape is None:
        raise Misread(f"it has no shape; {_FORMS}")
    return RandomTensor(shape, _checked(shape, dtype or _natural_dtype(param)))


def read_tensors(word: str, param: Param) -> list[TensorWord | None]:
    items = list_items(word)
    if len(items) > MAX_TENSORS:
        raise Misread(f"it lists {len(items):,} tensors, but the limit is {MAX_TENSORS:,}")
    for item, following in pairwise(items):
        if "@" in item and not item.endswith(("]", ")")) and is_number(following):
            raise Misread("in a list, typed-in values need brackets, as in 'i64@[0,2],i64@[1]'")
    if not param.holes and any(map(is_none, items)):
        raise Misread("this list cannot hold none")
    return [None if is_none(item) else read_tensor(item, param) for item in items]


def _natural_dtype(param: Param) -> np.dtype[Any]:
    allowed = param.dtypes or dtypes.ALL
    return NUMPY_DTYPES[next(name for name in _NATURAL_DTYPES if name in allowed)]


def _checked(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.dtype[Any]:
    if problem := shape_problem(shape, dtype):
        raise Misread(f"it {problem}")
    return dtype


def _dtype_and_shape(word: str) -> tuple[np.dtype[Any] | None, tuple[int, ...] | None]:
    """Reads `2x3`, `f16:2x3`, `f16[2,3]` or `f16`."""
    word = without_size_class(word)
    match = re.fullmatch(r"((?:torch\.)?[A-Za-z]\w*+)?\s*+(:)?\s*+([-0-9[(].*)?", word)
    if not match or (match[2] and not match[1]):
        raise Misread(_FORMS)
    name, _, sizes = match.groups()
    try:
        dtype = read_dtype(name) if name else None
    except Misread as error:
        if sizes:
            raise
        raise Misread(f"{error}" if "did you mean" in str(error) else _FORMS) from None
    if sizes is None:
        return dtype, None
    items = list_items(sizes) if is_bracketed(sizes) else re.split(TIMES, sizes)
    if not all(re.fullmatch(r"-?[0-9][0-9_]*", item.strip()) for item in items):
        raise Misread(_FORMS)
    return dtype, tuple(read_int(item.strip()) for item in items)


def _typed_in(head: str, text: str, param: Param) -> Array | Number:
    if not text:
        raise Misread("no values follow the @")
    dtype, shape = _dtype_and_shape(head)
    nested_shape, values = _nested_values(text, 1)
    is_one_number = len(values) == 1 and "," not in text and not is_bracketed(text)
    if is_one_number and not head and not isinstance(values[0], complex):
        number: Number = values[0]
        return number
    if dtype is None and any(isinstance(value, complex) for value in values):
        dtype = NUMPY_DTYPES["complex64"]
    if shape is None:
        shape = () if is_one_number and param.pattern == () else nested_shape
    if dtype is None:
        are_bools = bool(values) and all(isinstance(value, bool) for value in values)
        takes_bools = "bool" in (param.dtypes or dtypes.ALL)
        dtype = NUMPY_DTYPES["bool"] if are_bools and takes_bools else _natural_dtype(param)
    _checked(shape, dtype)
    if math.prod(shape) != len(values):
        raise Misread(f"shape {list(shape)} holds {math.prod(shape)} values, not {len(values)}")
    return _to_array(values, dtype).reshape(shape)


def _nested_values(text: str, depth: int) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of a list of lists, and its values in row-major order."""
    if depth > MAX_RANK:
        raise Misread(f"its brackets nest too deep: the limit on rank is {MAX_RANK}")
    items = list_items(text)
    if not any(map(is_bracketed, items)):
        return (len(items),), [read_element(item) for item in items]
    if not all(map(is_bracketed, items)):
        raise Misread(f"{quoted(text)} mixes numbers and lists")
    rows = [_nested_values(item, depth + 1) for item in items]
    for shape, _ in rows:
        if shape != rows[0][0]:
            raise Misread(f"its rows differ in shape: {list(rows[0][0])} and {list(shape)}")
    return (len(rows), *rows[0][0]), [value for _, values in rows for value in values]


def _to_array(values: list[Any], dtype: np.dtype[Any]) -> Array:
    """Rounds to a float dtype, but never wraps, truncates or overflows."""
    name = DTYPE_NAMES[dtype]
    if name not in dtypes.COMPLEX and (odd := [v for v in values if isinstance(v, complex)]):
        misfits = odd
    elif dtypes.is_float(name) or name in dtypes.COMPLEX:
        exact = np.array(values, np.complex128 if name in dtypes.COMPLEX else np.float64)
        with np.errstate(over="ignore"):
            array = exact.astype(dtype)
        is_lost = ~np.isfinite(array) & np.isfinite(exact) | np.isnan(array) & ~np.isnan(exact)
        misfits = exact[is_lost].tolist()
        if not misfits:
            return array
    else:
        low, high = dtypes.integer_range(name)
        misfits = [value for value in values if not low <= value <= high or value != int(value)]
        if not misfits:
            return np.array([int(value) for value in values], dtype)
    raise Misread(f"{misfits[0]} does not fit {name}")
