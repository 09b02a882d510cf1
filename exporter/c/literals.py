"""Arguments and arrays as the initializers of static C data."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.schema import Kind
from opforge.generator.rules.printing import c_number, c_string
from opforge.generator.rules.spellings import SPELLINGS

_WIDTH = 84
_STORED_AS = {"float": "float32", "double": "float64"}  # the other C types are NumPy's with _t


def elements(array: Array, qualifier: str = "const ") -> str:
    """A compound literal of the elements in row-major order."""
    if array.size == 0:
        return "NULL"
    flat = np.ascontiguousarray(array).ravel()
    c_type = dtypes.DTYPES[array.dtype.name].c_type
    flat = flat.view(_STORED_AS.get(c_type, c_type.removesuffix("_t")))
    if flat.dtype == np.float32:
        words = [f"{item!s}f" if np.isfinite(item) else c_number(float(item)) for item in flat]
    else:
        words = [c_number(item) for item in flat.tolist()]
    lines = textwrap.wrap(", ".join(words), _WIDTH, break_on_hyphens=False)
    inside = lines[0] if len(words) == 1 else "".join(f"\n    {line}" for line in lines)
    return f"({qualifier}{c_type}[]){{{inside}}}"


def braced(numbers: Any) -> str:
    return f"{{{', '.join(map(c_number, numbers)) or 0}}}"


def argument(kind: Kind, value: Any, is_written: bool = False) -> str:
    if value is None:
        return "{.none = true}"
    return f"{{.as.{SPELLINGS[kind].c_member} = {_member(kind, value, is_written)}}}"


def _member(kind: Kind, value: Any, is_written: bool) -> str:
    match kind:
        case Kind.TENSOR:
            return f"&(const of_tensor){_tensor(value, is_written)}"
        case Kind.TENSORS:
            tensors = ",\n".join(_tensor(item, is_written) for item in value)
            return f"{{(const of_tensor[]){{\n{tensors}}}, {len(value)}}}" if value else "{NULL, 0}"
        case Kind.INTS | Kind.FLOATS:
            items = np.array(value, np.int64 if kind is Kind.INTS else np.float64)
            return f"{{{elements(items)}, {len(value)}}}"
        case Kind.SCALAR:
            integer, real = (0, value) if isinstance(value, float) else (int(value), 0)
            dtype = dtypes.macro(np.array(value).dtype.name)
            return f"{{{dtype}, {c_number(integer)}, {c_number(real)}}}"
        case Kind.STR:
            return c_string(value)
        case Kind.DTYPE:
            return dtypes.macro(value.name)
        case Kind.BOOL:
            return "true" if value else "false"
    return c_number(value)


def _tensor(value: Any, is_written: bool) -> str:
    """Keeps its strides, with zeros in any gaps."""
    if value is None:
        return "{.dtype = OF_BOOL, .origin = OF_ABSENT, .rank = 1}"
    array = np.asarray(value)
    data = "NULL"
    if array.size:
        low, high = byte_bounds(array)
        span = np.zeros((high - low) // array.itemsize, array.dtype)
        start = array.ctypes.data - low
        np.ndarray(array.shape, array.dtype, span, start, array.strides)[...] = array
        data = f"(char *){elements(span, '' if is_written else 'const ')}"
        data += f" + {start}" if start else ""
    strides = (step // array.itemsize for step in array.strides)
    origin = "" if isinstance(value, np.ndarray) else " .origin = OF_NUMBER,"
    return (
        f"{{.dtype = {dtypes.macro(array.dtype.name)},{origin} .rank = {array.ndim}, "
        f".shape = {braced(array.shape)}, .strides = {braced(strides)}, .data = {data}}}"
    )
