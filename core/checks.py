"""What the generated Python checks call. templates/c/runtime/rules.c does the same, in the same
words, for the generated C; a change here needs its twin there."""

from __future__ import annotations

import math
import struct
from typing import TypeVar

from . import dtypes as dtypes
from .data_checks import all_distinct as all_distinct
from .data_checks import ascends as ascends
from .data_checks import count_nonzero as count_nonzero
from .data_checks import count_within as count_within
from .data_checks import data_total as data_total
from .data_checks import first_outside as first_outside
from .data_checks import first_shared as first_shared
from .data_checks import first_taken_outside as first_taken_outside
from .data_checks import highest as highest
from .data_checks import item as item
from .data_checks import taken_total as taken_total
from .dtypes import can_cast as can_cast
from .dtypes import is_float as is_float
from .dtypes import is_float8 as is_float8
from .plan import MadeBy as MadeBy
from .plan import Plan as Plan
from .plan import Rewrite as Rewrite
from .plan import Window as Window
from .plan import reduced_count as reduced_count
from .plan import require_gather as require_gather
from .plan import require_row_result as require_row_result
from .plan import require_scatter as require_scatter
from .refusals import ABSENT as ABSENT
from .refusals import OVERFLOW, TOO_MANY_DIMS
from .refusals import Refusal as Refusal
from .refusals import checked as checked
from .refusals import position as position
from .refusals import refusal as refusal
from .schema import MAX_RANK
from .sizes import as_float as as_float
from .sizes import is_symbolic
from .tensor import Tensor as Tensor
from .views import at_most as at_most
from .views import box as box
from .views import constant as constant
from .views import expand as expand
from .views import flat as flat
from .views import flip as flip
from .views import noise as noise
from .views import parts as parts
from .views import permute as permute
from .views import positions as positions
from .views import require_broadcast as require_broadcast
from .views import reshape as reshape
from .views import slice as slice
from .views import strided as strided

Item = TypeVar("Item")


# Numbers


def _divisor(value: int) -> int:
    if value == 0:
        raise Refusal("a rule divides by zero")
    return value


def floor_divide(a: int, b: int) -> int:
    return checked(a // _divisor(b))


def modulo(a: int, b: int) -> int:
    return a % _divisor(b)


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def truncate(value: float) -> int:
    if isinstance(value, int) and is_symbolic(value):
        return checked(value)
    if not math.isfinite(value):
        raise Refusal(OVERFLOW)
    return checked(int(value))


def ceil(value: float) -> int:
    return truncate(value) + (truncate(value) < value)


def floor(value: float) -> int:
    return truncate(value) - (truncate(value) > value)


def single(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def scalar(value: float) -> float:
    return value


def negate_scalar(value: float) -> float:
    """The lowest int64 is its own negative, as in PyTorch."""
    return -value if isinstance(value, float) or value != -(2**63) else value


# dtypes


def fits(value: float, dtype: str) -> bool:
    if dtype == "bool":
        return True
    if is_float(dtype):
        return not math.isfinite(value) or abs(float(value)) <= dtypes.DTYPES[dtype].largest
    low, high = dtypes.integer_range(dtype)
    if isinstance(value, float):
        return low <= value <= high
    # PyTorch lets a negative integer wrap into uint8.
    return (low or -high) <= value <= high


# A vote for the promoted dtype. The highest category wins; within it, tensors with dims, then 0-d
# tensors, then numbers; equal votes promote their dtypes. A float8 votes for float32.
def _vote(dtype: str, standing: int) -> int:
    dtype = "float32" if is_float8(dtype) else dtype
    return (dtypes.category(dtype) * 3 + standing) * 16 + dtypes.CODES[dtype]


def dtype_vote(dtype: str) -> int:
    return _vote(dtype, 2)


def tensor_vote(tensor: Tensor) -> int:
    return _vote(tensor.dtype, 0 if tensor.number is not None else 2 if tensor.rank else 1)


def scalar_vote(value: float) -> int:
    return tensor_vote(Tensor.of_number(value))


def elected(vote: int) -> str:
    return dtypes.NAMES[vote % 16]


def join_votes(a: int, b: int) -> int:
    if a // 16 != b // 16:
        return max(a, b)
    return a // 16 * 16 + dtypes.CODES[dtypes.promote_pair(elected(a), elected(b))]


# Lists


def at(items: list[Item], index: int) -> Item:
    return items[position(index, len(items))]


def bound(index: int, length: int) -> int:
    return min(max(index + length if index < 0 else index, 0), length)


def push(dims: list[int], value: int) -> None:
    if len(dims) == MAX_RANK:
        raise Refusal(TOO_MANY_DIMS)
    dims.append(value)


def extend(dims: list[int], values: list[int]) -> None:
    for value in values:
        push(dims, value)


def axis(name: str, dim: int, rank: int) -> int:
    """A 0-d tensor counts as having one dim."""
    count = max(rank, 1)
    if not -count <= dim < count:
        raise refusal(
            "%s %i is out of range: it must be from %i to %i", name, dim, -count, count - 1
        )
    return dim % count


def axes(name: str, dims: list[int], rank: int) -> list[int]:
    result: list[int] = []
    for dim in dims:
        wrapped = axis(name, dim, rank)
        if wrapped in result:
            raise refusal("%s %l names dim %i twice", name, dims, wrapped)
        push(result, wrapped)
    return result
