"""Our tensors and dtypes as Triton takes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton.language as tl

from opforge.core import dtypes
from opforge.core.arrays import number_as
from opforge.core.layout import Layout

from .device import memory_of

# With each product rounded by itself, `cast` keeps its meaning, and results are the interpreter's.
_OPTIONS = {"enable_fp_fusion": False}
_NVIDIA_OPTIONS = {"enable_reflect_ftz": False}  # or libdevice would take denormals for zero


def options_for(backend: str) -> dict[str, bool]:
    return _OPTIONS | _NVIDIA_OPTIONS if backend == "cuda" else _OPTIONS


def triton_dtype(dtype: str) -> Any:
    return tl.int1 if dtype == "bool" else getattr(tl, dtype)


def number_argument(number: float, *steps: str) -> int | float:
    """Converted to each dtype in turn, for `of.number`."""
    value = number_as(number, *steps)
    if steps[-1] == "float32":
        return float(value)
    return int(value.view("int64") if steps[-1] == "float64" else value)


@dataclass(frozen=True)
class Pointer:
    """Triton takes whatever has a `dtype` and a `data_ptr`."""

    dtype: Any
    address: int

    @staticmethod
    def to(layout: Layout) -> Pointer:
        skipped = layout.offset * dtypes.ITEM_SIZE[layout.dtype] if layout.numel else 0
        return Pointer(triton_dtype(layout.dtype), memory_of(layout).address + skipped)

    def data_ptr(self) -> int:
        return self.address


def flattened(argument: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """With a pointer and a tuple of strides for each tensor."""
    if isinstance(argument, Layout):
        return flattened((Pointer.to(argument), argument.strides), leaf)
    if isinstance(argument, tuple | list):
        return tuple(flattened(each, leaf) for each in argument)
    return leaf(argument)
