"""Smaller shapes for a call. Which sizes belong together is guessed, and the rules have the say."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments, Place
from opforge.core.op import OpDef
from opforge.core.schema import Kind

from ..tensors import get, places, put

_MOST_FOR_ALL_SUBSETS = 4
_MOST_MENDED = 3  # ways of changing a second size that are tried for one change of a first


class _Slot(NamedTuple):
    """A tensor's dim, or an integer that may be a size."""

    place: Place
    dim: int | None
    from_end: int  # sizes that broadcast together agree in this


def _slots(op: OpDef, arguments: Arguments) -> dict[int, list[_Slot]]:
    """By size, the largest first."""
    sizing = {
        param.name
        for param in op.schema.params
        if param.kind in (Kind.INT, Kind.INTS, Kind.SCALAR) and not (param.axis_of or param.is_seed)
    }
    found: dict[int, list[_Slot]] = {}
    for place, value in places(arguments):
        name, position = place
        if isinstance(value, np.ndarray):
            for dim, size in enumerate(value.shape):
                found.setdefault(size, []).append(_Slot(place, dim, value.ndim - dim))
        elif type(value) is int and name in sizing:
            from_end = 0 if position is None else len(arguments[name]) - position
            found.setdefault(value, []).append(_Slot(place, None, from_end))
    return dict(sorted(found.items(), key=lambda pair: -abs(pair[0])))


def _groups(slots: list[_Slot]) -> list[tuple[_Slot, ...]]:
    """Those of one size that may have to change together, the likeliest first."""
    groups = [tuple(slots), tuple(slot for slot in slots if slot.dim is not None)]
    for from_end in sorted({slot.from_end for slot in slots}):
        groups.append(tuple(slot for slot in slots if slot.from_end == from_end))
    many = len(slots) > _MOST_FOR_ALL_SUBSETS
    for count in (3, 2, 1) if not many else (2, 1) if len(slots) <= 8 else (1,):
        groups += itertools.combinations(slots, count)
    return [group for group in dict.fromkeys(groups) if group]


def _resized(arguments: Arguments, group: Sequence[_Slot], size: int, tail: bool) -> Arguments:
    """Tensors are sliced, which keeps their layout and the values that remain."""
    for place, dim, _ in group:
        value: Any = size
        if dim is not None:
            tensor = get(arguments, place)
            start = tensor.shape[dim] - size if tail else 0
            value = tensor[(*[slice(None)] * dim, slice(start, start + size))]
        arguments = put(arguments, place, value)
    return arguments


def _lesser(size: int) -> list[int]:
    """One, then ever smaller cuts. Some keep a size's remainder by a vector's width."""
    cuts = [size >> shift for shift in range(1, size.bit_length())]
    sizes = {1, 2, size % 16, size % 16 + 16, *(size - cut for cut in cuts)}
    return sorted(each for each in sizes if 0 < each < size)


def smaller_sizes(
    op: OpDef, arguments: Arguments, fitted: Callable[[Arguments], Arguments | None]
) -> Iterator[Arguments]:
    slots = _slots(op, arguments)
    changes = [
        (size, group, smaller)
        for size, equal in slots.items()
        for group in _groups(equal)
        for smaller in _lesser(max(size, 0))
    ]
    # Bold cuts come first, so that the many timid ones are tried on a call that is small by then.
    changes.sort(key=lambda change: change[2] > (change[0] + 1) // 2)
    refused = []
    for size, group, smaller in changes:
        if fitted(head := _resized(arguments, group, smaller, False)) is None:
            refused.append((size, group, smaller))
            continue
        yield head
        yield _resized(arguments, group, smaller, True)
    for size, group, smaller in refused:
        for tail in (False, True):
            cut = _resized(arguments, group, smaller, tail)
            mended = filter(None, map(fitted, _mends(cut, slots, group, size, smaller, tail)))
            found = list(itertools.islice(mended, _MOST_MENDED))
            yield from found
            if not found:
                break


def _mends(
    cut: Arguments,
    slots: dict[int, list[_Slot]],
    changed: Sequence[_Slot],
    size: int,
    smaller: int,
    tail: bool,
) -> Iterator[Arguments]:
    """Other sizes follow the changed one: as a sum, as a product, or as a bound."""
    for other, equal in slots.items():
        rest = [slot for slot in equal if slot not in changed]
        followers = [other - (size - smaller), other * smaller // size, smaller, smaller - 1]
        for follower in dict.fromkeys(followers) if other > 0 else [-1]:
            if (0 <= follower < other or other < follower < 0) and rest:
                for group in _groups(rest):
                    if follower > 0 or all(slot.dim is None for slot in group):
                        yield _resized(cut, group, follower, tail)


def shorter_lists(op: OpDef, arguments: Arguments) -> Iterator[Arguments]:
    """Lists of one length may run side by side, so they lose an entry together as well."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list)}
    for name, items in lists.items():
        alike = [other for other, value in lists.items() if len(value) == len(items)]
        half = len(items) // 2
        kept = [items_at for items_at in (range(half), range(half, len(items))) if half > 1]
        for positions in (*kept, *(_all_but(i, len(items)) for i in range(len(items)))):
            for names in (alike, [name]):
                yield arguments | {each: [lists[each][i] for i in positions] for each in names}
        for first in range(len(items) - 1):  # parts of a whole
            if all(type(item) is int for item in items):
                for merged in (items[first] + items[first + 1], items[first] * items[first + 1]):
                    if abs(merged) < 2**63:
                        yield {**arguments, name: [*items[:first], merged, *items[first + 2 :]]}


def _all_but(position: int, length: int) -> list[int]:
    return [each for each in range(length) if each != position]


def fewer_dims(op: OpDef, arguments: Arguments) -> Iterator[Arguments]:
    """Drops a dim of size 1 or 0, from all tensors that seem to share it or from one."""
    tensors = [(place, t) for place, t in places(arguments) if isinstance(t, np.ndarray)]
    for place, tensor in tensors:
        for dim in (dim for dim, size in enumerate(tensor.shape) if size <= 1):
            from_end = {p: t.ndim - tensor.ndim + dim for p, t in tensors}
            for dims in (from_end, dict.fromkeys(from_end, dim), {place: dim}):
                dropped = arguments
                for other, array in tensors:
                    at = dims.get(other, -1)
                    if 0 <= at < array.ndim and array.shape[at] <= 1:
                        dropped = put(dropped, other, _without_dim(array, at))
                yield from _with_dims_renumbered(op, dropped, dim, tensor.ndim)
                yield dropped


def merged_dims(op: OpDef, arguments: Arguments) -> Iterator[Arguments]:
    """Makes one dim of two, in all tensors of one shape, so that any count can be reached."""
    tensors = [(place, t) for place, t in places(arguments) if isinstance(t, np.ndarray) and t.size]
    for shape in dict.fromkeys(tensor.shape for _, tensor in tensors):
        for dim in range(1, len(shape)):
            merged = arguments
            for place, tensor in tensors:
                if tensor.shape == shape:
                    merged = put(
                        merged, place, tensor.reshape(*shape[: dim - 1], -1, *shape[dim + 1 :])
                    )
            yield from _with_dims_renumbered(op, merged, dim, len(shape))


def _without_dim(tensor: Array, dim: int) -> Array:
    if tensor.size:
        return tensor.squeeze(dim)
    shape = [*tensor.shape[:dim], *tensor.shape[dim + 1 :]]
    return np.zeros(shape, tensor.dtype) if 0 in shape else tensor


def _with_dims_renumbered(
    op: OpDef, arguments: Arguments, dim: int, rank: int
) -> Iterator[Arguments]:
    """Arguments that name dims follow the loss of one. Lists may have had an entry for it."""

    def renumbered(axis: int) -> int:
        return axis - (axis > dim) if axis >= 0 else axis + (axis < dim - rank)

    changed, per_dim = dict(arguments), {}
    for param in op.schema.params:
        value = arguments[param.name]
        names_dims = param.axis_of is not None or param.name in ("dim", "dims")
        if param.kind is Kind.INT and names_dims and value is not None:
            changed[param.name] = renumbered(value)
        elif param.kind is Kind.INTS and names_dims and value:
            changed[param.name] = [renumbered(a) for a in value if a not in (dim, dim - rank)]
        elif param.kind is Kind.INTS and value and (at := len(value) - rank + dim) >= 0:
            per_dim[param.name] = [*value[:at], *value[at + 1 :]]
    yield changed | per_dim
    yield changed
