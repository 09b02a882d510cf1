"""Other values for an example's numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from opforge.core.schema import Param

from .calls import Call
from .sizes import is_integer

_EPSILON = 1e-3  # a float below this is taken for one


def other_values(example: Call, name: str, param: Param | None) -> list[Any]:
    """Floats keep their sign, their side of 1 and their order, as bounds and rates must."""
    value = example.numbers[name]
    if isinstance(value, str):
        return [word for word in (param.choices if param else ()) if word != value]
    if isinstance(value, bool):
        return [not value]
    found: list[Any]
    if is_integer(value):
        if type(value) is not int and isinstance(value, int):
            return []  # of an enum
        least = param.minimum if param and param.minimum is not None else -math.inf
        is_dim = name.endswith(("dim", "axis")) or bool(param and param.axis_of)
        found = [n for n in _integers(example, int(value), is_dim) if n >= least]
    else:
        peers = [x for n, x in example.numbers.items() if n != name and isinstance(x, float)]
        found = [x for x in _floats(float(value)) if all((x < p) == (value < p) for p in peers)]
    return [type(value)(each) for each in dict.fromkeys(found) if each != value]


def _integers(example: Call, value: int, is_dim: bool) -> Iterator[int]:
    rank = max((held.values.ndim for held in example.tensors.values()), default=0)
    if -rank <= value < rank:  # it may be a dim
        yield from range(rank)
        yield from [-1] * (value < 0 or is_dim)
    yield from (n for n in (value + 1, value - 1, 2 * value, 1) if (n > 0) == (value > 0) and n)


def _floats(value: float) -> list[float]:
    if not math.isfinite(value):
        return []
    if value == 0:
        return [0.25]
    if abs(value) < _EPSILON:
        return [math.copysign(0.01, value), value / 16]
    if abs(value) < 1:
        return [0.375 * value, (value + math.copysign(1, value)) / 2, 0.0, math.copysign(1, value)]
    return [0.375 * value, 2.5 * value, math.copysign(1, value)]
