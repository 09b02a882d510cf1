"""Invalid calls: valid ones with one argument changed, so that the rules refuse them."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...generator import dtypes
from ...generator.errors import OpError
from ...generator.schema import MAX_RANK, Kind, Param
from ..arrays import NUMPY_DTYPES, Array
from ..binding import Arguments
from ..op import Op
from .chance import Chance
from .contents import is_float
from .draw import draw_valid, tensors_in

Change = Callable[[Chance, Any], Any]

_CALLS_PER_CHANGE = 3
_TRIES_PER_CALL = 4
_MOST_RESULT_ELEMENTS = 10**7
_OVERFLOWING = (2**31, 2**32 + 1, 2**61, 2**62, 2**63 - 1, -(2**63))


@dataclass(frozen=True)
class InvalidCall:
    arguments: Arguments
    refusal: str  # the words of `op.plan`


def draw_invalid(op: Op, rng: np.random.Generator, turn: int = 0) -> InvalidCall | None:
    """Successive turns take each way of changing each argument. None if nothing is refused."""
    chance = Chance(rng)
    ways = [(param, change) for param in op.schema.params for change in _changes_for(param)]
    if not ways:
        return None
    valid_call = functools.cache(lambda number: draw_valid(op, rng))
    for param, change in [ways[turn % len(ways)], *chance.shuffled(ways)]:
        for attempt in range(_CALLS_PER_CHANGE * _TRIES_PER_CALL):
            valid = valid_call(attempt // _TRIES_PER_CALL)
            value = valid[param.name]
            if value is None and param.kind in (Kind.TENSOR, Kind.TENSORS):
                continue
            arguments = {**valid, param.name: change(chance, value)}
            try:
                op.plan(arguments)
            except OpError as error:
                if not _may_exhaust_memory(op, arguments):
                    return InvalidCall(arguments, str(error))
    return None


def _may_exhaust_memory(op: Op, arguments: Arguments) -> bool:
    """Results are allocated before data is read, so such a call has two right refusals."""
    try:
        outputs = op.plan(arguments, has_data=False).outputs
    except OpError:
        return False
    return sum(output.numel for output in outputs) > _MOST_RESULT_ELEMENTS


def _changes_for(param: Param) -> list[Change]:
    of_tensor = [_other_size, _other_rank, _vast_but_empty, _other_dtype, _other_element]
    of_int = [_nearby, _negative, _overflowing]
    by_kind: dict[Kind, list[Change]] = {
        Kind.BOOL: [lambda chance, value: not value],
        Kind.INT: [*of_int],
        Kind.FLOAT: [lambda chance, value: chance.pick(0.0, -1.0, math.inf, math.nan)],
        Kind.SCALAR: [_nearby, _negative, _overflowing, _other_number],
        Kind.STR: [_other_word],
        Kind.DTYPE: [lambda chance, value: NUMPY_DTYPES[chance.pick(*dtypes.ALL)]],
        Kind.INTS: [_other_length, _too_long, _all_overflowing, _inferred, *map(_in_list, of_int)],
        Kind.TENSOR: [*map(_on_array, of_tensor)],
        Kind.TENSORS: [_other_length, *(_in_list(_on_array(change)) for change in of_tensor)],
    }
    changes = by_kind[param.kind]
    if param.choices:
        changes.append(lambda chance, value: chance.pick(*param.choices))
    return changes


def _in_list(change: Change) -> Change:
    def change_one(chance: Chance, items: list[Any] | None) -> list[Any]:
        changed = list(items or [])
        if changed:
            position = chance.between(0, len(changed) - 1)
            changed[position] = change(chance, changed[position])
        return changed

    return change_one


def _on_array(change: Change) -> Change:
    """Leaves alone a Python number that stands for a tensor."""
    return lambda chance, value: change(chance, value) if tensors_in(value) else value


# Tensors


def _resized(tensor: Array, shape: list[int]) -> Array:
    return np.resize(tensor, math.prod(shape)).reshape(shape)


def _other_size(chance: Chance, tensor: Array) -> Array:
    shape = list(tensor.shape) or [1]
    dim = chance.between(0, len(shape) - 1)
    shape[dim] = chance.pick(0, 1, max(shape[dim] - 1, 0), shape[dim] + 1, shape[dim] + 2)
    return _resized(tensor, shape)


def _other_rank(chance: Chance, tensor: Array) -> Array:
    shape = list(tensor.shape)
    return _resized(tensor, chance.pick([], shape[1:], shape[:-1], [1, *shape], [*shape, 2]))


def _vast_but_empty(chance: Chance, tensor: Array) -> Array:
    """So large that the size of any wider or longer result overflows."""
    shape = [0, (2**63 - 1) // tensor.itemsize] + [1] * (tensor.ndim - 2)
    return np.empty(chance.shuffled(shape), tensor.dtype)


def _other_dtype(chance: Chance, tensor: Array) -> Array:
    with np.errstate(all="ignore"):
        # Many ops take every dtype but bool.
        return tensor.astype(NUMPY_DTYPES[chance.pick("bool", chance.pick(*dtypes.ALL))])


def _other_element(chance: Chance, tensor: Array) -> Array:
    """One index out of range, often only just."""
    if tensor.size == 0 or is_float(tensor):
        return tensor
    beyond = chance.pick(-1, int(tensor.max()) + 1, int(tensor.max()) + 2, *_OVERFLOWING[:2])
    changed = tensor.copy()
    position = chance.pick(0, tensor.size - 1, chance.between(0, tensor.size - 1))
    changed.flat[position] = np.array(beyond).astype(tensor.dtype)
    return changed


# Numbers, words and lists


def _within_int64(number: float) -> float:
    return number if isinstance(number, float) else min(max(number, -(2**63)), 2**63 - 1)


def _nearby(chance: Chance, number: float | None) -> float:
    return _within_int64((number or 0) + chance.pick(1, 1, -1, -1, 2, -2, 7))


def _negative(chance: Chance, number: float | None) -> float:
    return _within_int64(chance.pick(0, -1, -2, -abs(number or 0) - 1, -MAX_RANK - 1))


def _overflowing(chance: Chance, number: float | None) -> int:
    return chance.pick(*_OVERFLOWING)


def _other_number(chance: Chance, number: float | None) -> float:
    return chance.pick(True, 0.5, 256, -129, 1e39, -1e300, math.inf, math.nan)


def _other_word(chance: Chance, word: str | None) -> str:
    return chance.pick("", "unheard_of", f"{word}s", str(word).upper())


def _other_length(chance: Chance, items: list[Any] | None) -> list[Any]:
    items = items or []
    extra = [copy.copy(item) for item in items[-1:] * chance.pick(1, 2)]
    return chance.pick([], items[1:], items[:-1], items + extra, extra + items)


def _too_long(chance: Chance, items: list[int] | None) -> list[int]:
    return [1] * (MAX_RANK + 1 - len(items or [])) + (items or [])


def _all_overflowing(chance: Chance, items: list[int] | None) -> list[int]:
    """Each fits 64 bits, but their sum or their product does not."""
    return [chance.pick(2**32, 2**62)] * max(len(items or []), chance.pick(1, 2, 4))


def _inferred(chance: Chance, items: list[int] | None) -> list[int]:
    """A size of -1 that nothing decides."""
    return [-1, *(items or [])[2:], chance.pick(-1, 0)]
