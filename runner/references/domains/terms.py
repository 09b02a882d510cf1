"""The table of domains, and the terms in which they are written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from opforge.core.arrays import finfo

from ..numbers import BOOL, Array, DType, Scalar, is_float

Domain = TypeVar("Domain", bound=Callable[..., object])
Shape = tuple[int, ...]

DOMAINS: dict[str, Callable[..., object]] = {}


class Outside(Exception):
    """The call is not in the op's domain."""


def domain(*names: str) -> Callable[[Domain], Domain]:
    """Each string holds names of ops, apart by spaces. The default namespace is aten."""

    def register(function: Domain) -> Domain:
        for name in " ".join(names).split():
            qualified = name if "::" in name else f"aten::{name}"
            if DOMAINS.setdefault(qualified, function) is not function:
                raise ValueError(f"{qualified} has two domains")
        return function

    return register


def need(condition: object) -> None:
    if not condition:
        raise Outside


def floats(*tensors: Array | None) -> None:
    need(all(tensor is None or is_float(tensor.dtype) for tensor in tensors))


def not_bool(*tensors: Array) -> None:
    need(all(tensor.dtype != BOOL for tensor in tensors))


def one_dtype(*tensors: Array | None) -> None:
    need(len({tensor.dtype for tensor in tensors if tensor is not None}) == 1)


def is_index(tensor: Array) -> bool:
    return tensor.dtype in (np.int32, np.int64)


def within(indices: Array, low: int, end: int) -> None:
    need(is_index(indices))
    need(indices.size == 0 or low <= int(indices.min()) <= int(indices.max()) < end)


def holds(dtype: DType, number: Scalar) -> None:
    """As PyTorch checks a Scalar: an integer may wrap into uint8 from as far below zero."""
    if is_float(dtype):
        largest = float(finfo(dtype).max)
        need(not math.isfinite(number) or abs(number) <= largest)
    elif dtype != BOOL:
        limits = np.iinfo(dtype)
        wraps = dtype.kind == "u" and isinstance(number, int)
        need((-limits.max if wraps else limits.min) <= number <= limits.max)


def common_shape(*shapes: Sequence[int]) -> Shape:
    """NumPy's own function refuses sizes that only a limit should."""
    rank = max(map(len, shapes))
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    sizes = [set(column) - {1} for column in columns]
    need(all(len(size) <= 1 for size in sizes))
    return tuple(max(size, default=1) for size in sizes)


def spreads_over(shape: Sequence[int], whole: Sequence[int]) -> None:
    need(common_shape(shape, whole) == tuple(whole))


def sizes_of(tensor: Array) -> Shape:
    """A 0-d tensor has the dims of a 1-D one."""
    return tensor.shape or (1,)


def position(index: int, count: int) -> int:
    need(-count <= index < count)
    return index % count


def dim_of(tensor: Array, dim: int) -> int:
    return position(dim, len(sizes_of(tensor)))


def dims_of(tensor: Array, dims: Sequence[int] | None) -> set[int]:
    distinct = {dim_of(tensor, dim) for dim in dims or ()}
    need(len(distinct) == len(dims or ()))
    return distinct


def at_least(least: int, *numbers: int) -> None:
    need(all(number >= least for number in numbers))


def per_axis(numbers: list[int], axes: int, least: int) -> list[int]:
    need(len(numbers) in (1, axes))
    at_least(least, *numbers)
    return numbers if len(numbers) == axes else numbers * axes


def images(tensor: Array, axes: int) -> None:
    """Channels and `axes` more dims, none of them empty, perhaps in a batch."""
    need(tensor.ndim - axes in (1, 2))
    need(0 not in tensor.shape[-axes - 1 :])


def format_for(rank: int, memory_format: str | None) -> None:
    ranks = {"channels_last": 4, "channels_last_3d": 5}
    is_plain = memory_format in (None, "contiguous_format", "preserve_format")
    need(is_plain or ranks.get(memory_format or "") == rank)


def on_the_cpu(layout: str | None, device: str | None) -> None:
    need(layout in (None, "strided") and device in (None, "cpu"))
