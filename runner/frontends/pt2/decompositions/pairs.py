"""How a model's complex values are held: as real tensors, which every backend and pass knows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES
from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .table import Call


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imaginary: Tensor  # of the same shape and dtype

    @property
    def shape(self) -> list[int]:
        return self.real.shape

    @property
    def numel(self) -> int:
        return self.real.numel


@dataclass(frozen=True)
class Stacked:
    parts: Tensor  # with a last dim of 2

    @property
    def shape(self) -> list[int]:
        return self.parts.shape[:-1]

    @property
    def numel(self) -> int:
        return self.parts.numel // 2


def is_complex(value: Any) -> bool:
    """Of any argument: a tensor, a list of them, a number or a dtype."""
    if isinstance(value, list):
        return any(map(is_complex, value))
    if isinstance(value, Tensor):
        return value.dtype in dtypes.COMPLEX
    return isinstance(value, Pair | Stacked | complex) or getattr(value, "kind", "") == "c"


def part_dtype(dtype: Any) -> Any:
    return dtypes.PART_OF[DTYPE_NAMES[dtype]] if is_complex(dtype) else dtype


def stacked(call: Call, value: Pair | Stacked | Tensor) -> Any:
    if isinstance(value, Pair):
        return call("stack", [value.real, value.imaginary], -1)
    return value.parts if isinstance(value, Stacked) else call("view_as_real_copy", value)


def split(call: Call, value: Any) -> tuple[Any, Any]:
    """The parts of a tensor or a number, which may be real."""
    if isinstance(value, Pair):
        return value.real, value.imaginary
    if not isinstance(value, Tensor | Stacked):
        return (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    if isinstance(value, Tensor) and not is_complex(value):
        return value, call("zeros", value.shape, dtype=value.dtype)
    parts = stacked(call, value)
    return call("select_copy.int", parts, -1, 0), call("select_copy.int", parts, -1, 1)


def joined(call: Call, value: Pair | Stacked) -> Any:
    return call("view_as_complex_copy", stacked(call, value))


def require_form(value: Pair | Stacked, recorded: Tensor | None) -> None:
    shape, part = value.shape, value.real if isinstance(value, Pair) else value.parts
    if recorded and (shape, part.dtype) != (recorded.shape, dtypes.PART_OF.get(recorded.dtype)):
        raise Unsupported(f"it gives {shape} pairs of {part.dtype}, but gave {recorded} in PyTorch")
