"""Comparisons, truth values, bits, and choices made by a mask."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .numbers import Array, Scalar, alone, convert, in_common_dtype
from .table import reference

Binary = Callable[[Array, Array | Scalar], Array]

# Each has a form for a tensor and one for a number.
_IN_COMMON_DTYPE: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
}
_OF_TRUTH_VALUES: dict[str, np.ufunc] = {
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
}
# NumPy, like PyTorch, shifts every bit out when the count is negative or past the width.
_SHIFTS: dict[str, np.ufunc] = {
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
}


def _promoting(function: np.ufunc) -> Binary:
    return lambda self, other: np.asarray(function(*in_common_dtype(self, other)))


for _name, _function in _IN_COMMON_DTYPE.items():
    reference(f"{_name}.Tensor", f"{_name}.Scalar")(_promoting(_function))
for _name, _function in _OF_TRUTH_VALUES.items():
    reference(_name)(_promoting(_function))
for _name, _function in _SHIFTS.items():
    reference(f"{_name}.Tensor", f"{_name}.Tensor_Scalar")(_promoting(_function))


@reference("logical_not")
def logical_not(self: Array) -> Array:
    return np.asarray(~alone(self).astype(bool))


@reference("where.self")
def where(condition: Array, self: Array, other: Array) -> Array:
    chosen, otherwise = in_common_dtype(self, other)
    return np.where(condition.astype(bool), chosen, otherwise)


@reference("masked_fill.Scalar")
def masked_fill(self: Array, mask: Array, value: Scalar) -> Array:
    return np.where(mask.astype(bool), convert(value, self.dtype), np.asarray(self))
