"""The arrays in an argument, which may be one array, a list, or something else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments, Place


def tensors_in(value: Any) -> list[Array]:
    """The arrays in an argument, in a list of arguments, or in a call."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def named_tensors(name: str, value: Any) -> list[tuple[str, Array]]:
    if isinstance(value, list):
        return [pair for i, x in enumerate(value) for pair in named_tensors(f"{name}[{i}]", x)]
    return [(name, value)] if isinstance(value, np.ndarray) else []


def map_tensors(function: Callable[[Array], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, np.ndarray) else value


def map_arguments(function: Callable[[Array], Any], arguments: Arguments) -> Arguments:
    return {name: map_tensors(function, value) for name, value in arguments.items()}


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biuc"  # bfloat16 is of kind V


def as_real(array: Array) -> Array:
    """A complex number's two parts are compared apart, along a last dim."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def floats_in(value: Any) -> list[Array]:
    return list(filter(is_float, tensors_in(value)))


def equal(a: Array, b: Array) -> Array:
    """By element, with NaN equal to NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def extent(shape: Sequence[int]) -> int:
    """The count of elements, with 0 taken as 1: an empty tensor's other dims can still cost."""
    return math.prod(max(n, 1) for n in shape)


def is_among(tensor: object, tensors: Sequence[Array]) -> bool:
    return any(tensor is other for other in tensors)


def places(arguments: Arguments) -> Iterator[tuple[Place, Any]]:
    for name, value in arguments.items():
        if isinstance(value, list):
            yield from (((name, position), item) for position, item in enumerate(value))
        else:
            yield (name, None), value


def get(arguments: Arguments, place: Place) -> Any:
    name, position = place
    return arguments[name] if position is None else arguments[name][position]


def put(arguments: Arguments, place: Place, value: Any) -> Arguments:
    name, position = place
    if position is not None:
        value = [*arguments[name][:position], value, *arguments[name][position + 1 :]]
    return {**arguments, name: value}
