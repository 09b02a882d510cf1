"""Ways to change a valid call, each of which may break a rule."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.schema import MAX_RANK, Kind, Param

from ..tensors import get, map_arguments, places, put, tensors_in
from .rng import Rng

Change = Callable[[Rng, Any], Any]  # of one argument
Way = Callable[[Rng, Arguments], Arguments]

_MOST_STRETCHED = 20_000  # elements
_OVERFLOWING = (2**31, 2**32 + 1, 2**61, 2**62, 2**63 - 1, -(2**63))


def ways_to_change(op: OpDef, *, vast: bool, among: Collection[str] | None = None) -> list[Way]:
    """Without `vast`, a call that the rules still accept stays cheap enough to run. `among` names
    the parameters to change."""
    params = [param for param in op.schema.params if among is None or param.name in among]
    ways: list[Way] = [
        functools.partial(_on_argument, param, change)
        for param in params
        for change in _gentle_changes(param) + (_vast_changes(param) if vast else [])
    ]
    with_tensors = [param for param in params if param.dtypes]
    for param in with_tensors:
        if set(param.dtypes) & set(dtypes.INTEGERS):
            ways.append(functools.partial(_just_outside, op, param))
    if len(with_tensors) > 1:
        ways += [_one_dtype, _one_size, _one_rank]
    return ways


def ways_to_edges(op: OpDef) -> list[Way]:
    """More ways, which aim at the ends of dtypes and at relations between arguments."""
    by_kind: dict[Kind, list[Change]] = {
        Kind.SCALAR: [_end_of_a_dtype],
        Kind.TENSOR: [_on_array(_wrapping_element), _on_array(_emptied), _on_array(_as_number)],
        Kind.TENSORS: [_in_list(_on_array(_emptied))],
    }
    ways: list[Way] = [
        functools.partial(_on_argument, param, change)
        for param in op.schema.params
        for change in by_kind.get(param.kind, [])
    ]
    counts = [p for p in op.schema.params if p.kind in (Kind.INT, Kind.INTS) and not p.truths]
    return ways + [functools.partial(_like_a_size, param) for param in counts]


def _on_argument(param: Param, change: Change, rng: Rng, call: Arguments) -> Arguments:
    value = call[param.name]
    if value is None and param.kind is Kind.TENSOR:  # any other tensor gives a start
        value = rng.pick(np.ones(2, np.float32), *tensors_in(call)).copy()
    return {**call, param.name: change(rng, value)}


def _gentle_changes(param: Param) -> list[Change]:
    of_tensor = [_other_size, _other_rank, _other_dtype]
    if set(param.dtypes) & set(dtypes.INTEGERS):
        of_tensor += [_other_element, _like_another_element]
    by_kind: dict[Kind, list[Change]] = {
        Kind.BOOL: [_opposite],
        Kind.INT: [_nearby, _negative],
        Kind.FLOAT: [_other_float],
        Kind.SCALAR: [_nearby, _negative, _other_number],
        Kind.STR: [_other_word],
        Kind.DTYPE: [lambda rng, value: NUMPY_DTYPES[rng.pick(*rng.recipe.dtypes)]],
        Kind.INTS: [_other_length, _inferred, _in_list(_nearby), _in_list(_negative)],
        Kind.FLOATS: [_other_length, _in_list(_other_float)],
        Kind.TENSOR: [*map(_on_array, of_tensor)],
        Kind.TENSORS: [_other_length, *(_in_list(_on_array(change)) for change in of_tensor)],
    }
    changes = by_kind[param.kind]
    if param.truths:
        changes = [_other_length, _in_list(_opposite)]
    if param.holes:
        changes.append(_with_hole)
    if param.choices:
        changes.append(lambda rng, value: rng.pick(*param.choices))
    if param.optional and not param.is_seed:
        changes.append(lambda rng, value: None)
    return changes


def _vast_changes(param: Param) -> list[Change]:
    by_kind: dict[Kind, list[Change]] = {
        Kind.INT: [_overflowing],
        Kind.FLOAT: [_not_finite],
        Kind.SCALAR: [_overflowing, _not_finite],
        Kind.INTS: [_too_long, _all_overflowing, _in_list(_overflowing)],
        Kind.FLOATS: [_in_list(_not_finite)],
        Kind.TENSOR: [_on_array(_vast_but_empty)],
        Kind.TENSORS: [_in_list(_on_array(_vast_but_empty))],
    }
    return [] if param.truths else by_kind.get(param.kind, [])


# Whole calls


def _one_dtype(rng: Rng, call: Arguments) -> Arguments:
    """The tensors that share a dtype all take another."""
    old = rng.pick(None, *(tensor.dtype.name for tensor in tensors_in(call)))
    new = rng.pick(*rng.recipe.dtypes)
    return map_arguments(lambda t: _converted(t, new) if old in (None, t.dtype.name) else t, call)


def _one_size(rng: Rng, call: Arguments) -> Arguments:
    """Dims that agreed still agree."""
    old = rng.pick(1, *(n for tensor in tensors_in(call) for n in tensor.shape))
    new = rng.pick(0, 0, 1, old + 1)
    return map_arguments(lambda t: _resized(t, [new if n == old else n for n in t.shape]), call)


def stretched(rng: Rng, call: Arguments) -> Arguments:
    """One size, wherever it occurs, becomes long. Hints keep some short, such as the channels."""
    shapes = [tensor.shape for tensor in tensors_in(call)]
    old = rng.pick(*[n for shape in shapes for n in shape if n] or [1])
    new = rng.pick(67, 200, 300, 600)

    def stretch(tensor: Array) -> Array:
        shape = [new if n == old else n for n in tensor.shape]
        return _resized(tensor, shape) if math.prod(shape) <= _MOST_STRETCHED else tensor

    return map_arguments(stretch, call)


def _one_rank(rng: Rng, call: Arguments) -> Arguments:
    kept = rng.pick(slice(1, None), slice(-1), slice(0), None)
    return map_arguments(lambda t: _resized(t, [*t.shape[kept]] if kept else [*t.shape, 1]), call)


def _just_outside(op: OpDef, param: Param, rng: Rng, call: Arguments) -> Arguments:
    """One element takes a value next to a bound that the rules set, on either side of it."""
    if not any(tensor.dtype.kind in "biu" for tensor in tensors_in(call[param.name])):
        return call
    place = rng.pick(*(at for at, x in places(call) if at[0] == param.name and tensors_in(x)))
    low, high = op.index_bounds(call).get(place, (0, 1))
    value = min(max(rng.pick(low - 1, high, high, low, high - 1), -(2**63)), 2**63 - 1)
    return put(call, place, _with_element(rng, get(call, place), value))


def _like_a_size(param: Param, rng: Rng, call: Arguments) -> Arguments:
    """An integer comes next to one of the call's sizes or ranks."""
    tensors = tensors_in(call)
    size = rng.pick(1, *(n for tensor in tensors for n in (*tensor.shape, tensor.ndim)))
    number = rng.pick(size, size, -size) + rng.pick(-1, 0, 0, 1)

    def change(rng: Rng, old: object) -> int:
        return number

    return _on_argument(param, change if param.kind is Kind.INT else _in_list(change), rng, call)


def _in_list(change: Change) -> Change:
    def change_one(rng: Rng, items: list[Any] | None) -> list[Any]:
        changed = list(items or [])
        if changed:
            position = rng.between(0, len(changed) - 1)
            changed[position] = change(rng, changed[position])
        return changed

    return change_one


def _on_array(change: Change) -> Change:
    """Leaves alone a Python number that stands for a tensor."""
    return lambda rng, value: change(rng, value) if tensors_in(value) else value


# Tensors


def _resized(tensor: Array, shape: list[int]) -> Array:
    if list(tensor.shape) == shape:
        return tensor
    return np.resize(tensor, math.prod(shape)).reshape(shape)


def _other_size(rng: Rng, tensor: Array) -> Array:
    shape = list(tensor.shape) or [1]
    dim = rng.between(0, len(shape) - 1)
    shape[dim] = rng.pick(0, 1, max(shape[dim] - 1, 0), shape[dim] + 1, shape[dim] + 2)
    return _resized(tensor, shape)


def _other_rank(rng: Rng, tensor: Array) -> Array:
    shape = list(tensor.shape)
    return _resized(tensor, rng.pick([], shape[1:], shape[:-1], [1, *shape], [*shape, 2]))


def _emptied(rng: Rng, tensor: Array) -> Array:
    shape = list(tensor.shape) or [1]
    shape[rng.between(0, len(shape) - 1)] = 0
    return _resized(tensor, shape)


def _as_number(rng: Rng, tensor: Array) -> Any:
    if tensor.size == 0 or tensor.dtype.kind == "c":
        return tensor
    first = tensor.flat[0]
    return first.item() if tensor.dtype.kind in "biu" else float(first)


def _wrapping_element(rng: Rng, tensor: Array) -> Array:
    """Zero in a narrower dtype."""
    return _with_element(rng, tensor, rng.pick(0, 2**8, 2**16, 2**32))


def _vast_but_empty(rng: Rng, tensor: Array) -> Array:
    """So large that the size of any wider or longer result overflows."""
    shape = [0, (2**63 - 1) // tensor.itemsize] + [1] * (tensor.ndim - 2)
    return np.empty(rng.shuffled(shape), tensor.dtype)


def _converted(tensor: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        real = tensor.real if tensor.dtype.kind == "c" else tensor
        return real.astype(NUMPY_DTYPES[dtype])


def _other_dtype(rng: Rng, tensor: Array) -> Array:
    others = rng.recipe.dtypes
    # Many ops take every dtype but bool.
    return _converted(tensor, rng.pick(others[0], rng.pick(*others), rng.pick(*others)))


def _other_element(rng: Rng, tensor: Array) -> Array:
    if tensor.size == 0 or tensor.dtype.kind not in "biu":
        return tensor
    highest = min(int(tensor.max()), 2**62)
    beyond = rng.pick(-1, 0, highest + 1, highest + 2, -highest - 2, *_OVERFLOWING[:2])
    return _with_element(rng, tensor, beyond)


def _like_another_element(rng: Rng, tensor: Array) -> Array:
    """Which makes indices repeat, offsets fall, and ranges overlap."""
    if tensor.size == 0 or tensor.dtype.kind not in "biu":
        return tensor
    other = int(tensor.flat[rng.between(0, tensor.size - 1)])
    return _with_element(rng, tensor, int(_within_int64(other + rng.pick(-1, -1, 0, 1))))


def _with_element(rng: Rng, tensor: Array, value: int) -> Array:
    if tensor.size == 0 or tensor.dtype.kind not in "biu":
        return tensor
    changed = tensor.copy()
    position = rng.pick(0, tensor.size - 1, rng.between(0, tensor.size - 1))
    changed.flat[position] = np.array(value).astype(tensor.dtype)
    return changed


def _with_hole(rng: Rng, items: list[Any]) -> list[Any]:
    at = rng.between(0, len(items))
    return [*items[:at], None, *items[at + rng.pick(0, 1) :]]


# Numbers, words and lists


def _within_int64(number: float) -> float:
    return number if isinstance(number, float) else min(max(number, -(2**63)), 2**63 - 1)


def _opposite(rng: Rng, truth: bool | None) -> bool:
    return not truth


def _other_float(rng: Rng, number: float | None) -> float:
    return rng.pick(0.0, -1.0, 1.0, 1.5, -(number or 0.5))


def _not_finite(rng: Rng, number: float | None) -> float:
    return rng.pick(1e39, -1e300, math.inf, -math.inf, math.nan)


def _nearby(rng: Rng, number: float | None) -> float:
    return _within_int64((number or 0) + rng.pick(1, 1, -1, -1, 2, -2, 7))


def _negative(rng: Rng, number: float | None) -> float:
    return _within_int64(rng.pick(0, -1, -2, -abs(number or 0) - 1, -MAX_RANK - 1))


def _overflowing(rng: Rng, number: float | None) -> int:
    return rng.pick(*_OVERFLOWING)


def _other_number(rng: Rng, number: float | None) -> float:
    return rng.pick(True, 0.5, 256, -129, 70000.0)


def _end_of_a_dtype(rng: Rng, number: float | None) -> float:
    end = rng.pick(0, 0, 2**7, 2**8, 2**15, 65504, 2**31) + rng.pick(-1, 0, 1, -0.5, 0.0)
    return rng.pick(end, -end)


def _other_word(rng: Rng, word: str | None) -> str:
    return rng.pick("", "unheard_of", f"{word}s", str(word).upper())


def _other_length(rng: Rng, items: list[Any] | None) -> list[Any]:
    items = items or []
    extra = [copy.copy(item) for item in items[-1:] * rng.pick(1, 2)]
    return rng.pick([], items[1:], items[:-1], items + extra, extra + items)


def _too_long(rng: Rng, items: list[int] | None) -> list[int]:
    return [1] * (MAX_RANK + 1 - len(items or [])) + (items or [])


def _all_overflowing(rng: Rng, items: list[int] | None) -> list[int]:
    """Each fits 64 bits, but their sum or their product does not."""
    return [rng.pick(2**32, 2**62)] * max(len(items or []), rng.pick(1, 2, 4))


def _inferred(rng: Rng, items: list[int] | None) -> list[int]:
    """A size of -1 that nothing decides."""
    return [-1, *(items or [])[2:], rng.pick(-1, 0)]
