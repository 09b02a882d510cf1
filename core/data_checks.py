"""The checks that read a tensor's data. templates/c/runtime/rules_data.c is their twin."""

from __future__ import annotations

import functools
from typing import Any

from . import dtypes
from .refusals import NoData, checked, position, refusal
from .tensor import Tensor


def _values(tensor: Tensor) -> Any:
    if tensor.dtype not in ("bool", *dtypes.INTEGERS):
        raise refusal("rules read only the data of integer arguments, not of %t", tensor)
    return _any_values(tensor)


def _any_values(tensor: Tensor) -> Any:
    if tensor.data is None:
        raise NoData(f"rules read only the data of integer arguments, not of {tensor}")
    return tensor.data


def count_nonzero(tensor: Tensor) -> int:
    if not tensor.numel:
        return 0
    distinct = _distinct(_any_values(tensor))
    return int((distinct != 0).sum()) * (tensor.numel // int(distinct.size))


def count_within(tensor: Tensor, low: float, high: float) -> int:
    if not tensor.numel:
        return 0
    distinct = _distinct(_any_values(tensor)).astype("float64")
    inside = (low <= distinct) & (distinct <= high)
    return int(inside.sum()) * (tensor.numel // int(distinct.size))


def _distinct(values: Any) -> Any:
    """Without the repeats of a broadcast, which may be far too many to visit."""
    for dim, step in enumerate(values.strides):
        values = values if step else values.swapaxes(0, dim)[:1].swapaxes(0, dim)
    return values


def item(tensor: Tensor, index: int) -> int:
    values = _values(tensor)
    return int(values.item(position(index, values.size)))


def ascends(tensor: Tensor) -> bool:
    if not tensor.numel:
        return True
    values = _values(tensor).ravel()
    return bool((values[:-1] <= values[1:]).all())


def data_total(tensor: Tensor, start: int, stop: int) -> int:
    if start >= stop:
        return 0
    values = _values(tensor)
    return _total(values if stop - start == values.size else values.reshape(-1)[start:stop])


def taken_total(table: Tensor, indices: Tensor) -> int:
    return _total(_taken(table, 0, table.numel, indices, 0, indices.numel)) if indices.numel else 0


def _total(values: Any) -> int:
    if max(-int(values.min()), int(values.max())) * values.size < 2**63:
        return int(values.sum(dtype="int64"))
    return functools.reduce(lambda a, b: checked(a + b), values.reshape(-1).tolist(), 0)


def _first_outside(values: Any, low: int, high: int) -> int:
    if values.size == 0 or low <= int(values.min()) <= int(values.max()) <= high:
        return -1
    wide = values.astype("int64")
    return int(((wide < low) | (wide > high)).argmax())


def first_outside(tensor: Tensor, start: int, stop: int, low: int, high: int) -> int:
    """Counted from `start`; -1 when all of the elements are within [low, high]."""
    if start >= stop:
        return -1
    tensor.root.bounds.append((low, high))
    values = _values(tensor)
    if stop - start == values.size and _first_outside(_distinct(values), low, high) < 0:
        return -1
    return _first_outside(values.reshape(-1)[start:stop], low, high)


def first_taken_outside(
    table: Tensor, table_start: int, table_stop: int, indices: Tensor, *span_and_range: int
) -> int:
    start, stop, low, high = span_and_range
    if start >= stop:
        return -1
    return _first_outside(_taken(table, table_start, table_stop, indices, start, stop), low, high)


def _taken(
    table: Tensor, table_start: int, table_stop: int, indices: Tensor, start: int, stop: int
) -> Any:
    length = table_stop - table_start
    if (stray := first_outside(indices, start, stop, -length, length - 1)) >= 0:
        position(item(indices, start + stray), length)
    picks = _values(indices).reshape(-1)[start:stop].astype("int64")
    return _values(table).reshape(-1)[table_start:table_stop][picks]


def highest(tensor: Tensor) -> int:
    return int(_distinct(_values(tensor)).max()) if tensor.numel else -(2**63)


def all_distinct(tensor: Tensor) -> bool:
    if not tensor.numel:
        return True
    values = _distinct(_values(tensor)).flatten()
    values.sort()
    return bool(values.size == tensor.numel and (values[:-1] != values[1:]).all())


def first_shared(starts: Tensor, counts: Tensor) -> int:
    """The lowest position that lies in two of the spans; -1 if none does. A span with a negative
    start is left out."""
    pairs = zip(
        _values(starts).reshape(-1).tolist(), _values(counts).reshape(-1).tolist(), strict=False
    )
    reach = 0
    for start, count in sorted(pair for pair in pairs if pair[0] >= 0 and pair[1] > 0):
        if start < reach:
            return int(start)
        reach = start + count
    return -1
