"""Gives a valid call awkward values, layouts and Python numbers, as far as the rules accept."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.core.schema import Kind, Param

from ..tensors import is_float, map_tensors, tensors_in
from .candidate import Candidate, planned_results
from .hints import Retry
from .layouts import LAYOUTS, THROUGHOUT, WRITABLE_LAYOUTS
from .rng import Rng
from .values import with_values


def without_zeros(tensor: Array) -> Array:
    """What a divisor needs."""
    return (
        np.where(tensor == 0, np.ones_like(tensor), tensor)
        if tensor.dtype.kind in "biu"
        else tensor
    )


def with_edge_cases(op: OpDef, rng: Rng, candidate: Candidate) -> Arguments:
    params = [p for p in op.schema.params if p.kind in (Kind.TENSOR, Kind.TENSORS)]
    arguments, reads_data = candidate.arguments, candidate.reads_data
    values = _changed(arguments, with_values(op, rng, candidate))
    arguments = _accepted(op, arguments, values) if reads_data else arguments | values
    moved = _with_layouts(rng, arguments, params)
    # No rule reads strides, and one that reads data may take longer than the kernel.
    unchanged = {name: x for name, x in moved.items() if _is_alike(x, arguments[name], reads_data)}
    others = {name: x for name, x in moved.items() if name not in unchanged}
    return _accepted(op, {**arguments, **unchanged}, others)


def _is_alike(moved: Any, value: Any, reads_data: bool) -> bool:
    """To the rules. Only a repeated tensor has other values, and only that is read-only."""
    alike = [tensor for tensor in tensors_in(moved) if tensor.flags.writeable or not reads_data]
    return len(alike) == len(tensors_in(value))


def _accepted(op: OpDef, arguments: Arguments, changes: Arguments) -> Arguments:
    """As many of the changes as the rules accept."""

    def accepts(changed: Arguments) -> bool:
        try:
            planned_results(op, changed)
        except (OpError, Retry):
            return False
        return True

    if not changes or accepts({**arguments, **changes}):
        return {**arguments, **changes}
    for name, value in changes.items():
        tries = ({**arguments, name: x} for x in (value, map_tensors(without_zeros, value)))
        arguments = next(filter(accepts, tries), arguments)
    return arguments


def _with_layouts(rng: Rng, arguments: Arguments, params: list[Param]) -> Arguments:
    wanted = rng.recipe.layout
    if wanted is None and rng.happens(0.4):
        wanted = "contiguous"
    tensors = tensors_in(arguments)
    surely = rng.pick(*tensors) if tensors else None

    def moved(param: Param, tensor: Array) -> Any:
        may_be_number = param.kind is Kind.TENSOR and not param.mutable and tensor.dtype.kind != "c"
        bare = rng.recipe.bare
        if tensor.ndim == 0 and may_be_number and (rng.happens(0.4) if bare is None else bare):
            return float(tensor) if is_float(tensor) else tensor.item()
        if wanted in THROUGHOUT:
            return THROUGHOUT[wanted](rng, tensor)
        layouts = WRITABLE_LAYOUTS if param.mutable else LAYOUTS
        if tensor is not surely and rng.happens(0.3):
            return tensor
        return layouts[wanted if wanted in layouts else rng.pick(*layouts)](rng, tensor)

    after = {p.name: map_tensors(functools.partial(moved, p), arguments[p.name]) for p in params}
    return _changed(arguments, after)


def _changed(before: Arguments, after: Arguments) -> Arguments:
    """Only the arguments whose tensors are others."""
    return {
        name: value
        for name, value in after.items()
        if list(map(id, tensors_in(before[name]))) != list(map(id, tensors_in(value)))
    }
