"""Gives a valid call awkward values, layouts and Python numbers, as far as the rules accept."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.checks import Plan
from opforge.core.errors import OpError
from opforge.core.op import OpDef, tensor_of
from opforge.core.refusals import NoData
from opforge.core.schema import Kind, Param
from opforge.core.tensor import Tensor

from ..tensors import map_tensors, tensors_in
from . import contents
from .call_builder import MOST_ELEMENTS
from .hints import Retry
from .layouts import LAYOUTS, WRITABLE_LAYOUTS
from .rng import Rng
from .values import with_values

_MOST_STEPS = 5 * MOST_ELEMENTS


@dataclass(frozen=True)
class Candidate:
    arguments: Arguments
    results: Sequence[Tensor]
    ranged: Sequence[Array]  # tensors whose values are not free
    reads_data: bool = True  # the rules may; otherwise they accept any values


def results_from_shapes(op: OpDef, arguments: Arguments) -> list[Tensor] | None:
    """None if the rules read data."""

    def without_data(array: Array) -> Tensor:
        tensor = tensor_of("", array)
        tensor.data = None
        return tensor

    try:
        plan = op.plan({name: map_tensors(without_data, x) for name, x in arguments.items()})
    except OpError as error:
        if isinstance(error.__context__, NoData):
            return None
        raise
    return _if_affordable(op, arguments, plan)


def planned_results(op: OpDef, arguments: Arguments) -> list[Tensor]:
    return _if_affordable(op, arguments, op.plan(arguments))


def _if_affordable(op: OpDef, arguments: Arguments, plan: Plan) -> list[Tensor]:
    if any(math.prod(max(n, 1) for n in result.shape) > MOST_ELEMENTS for result in plan.outputs):
        raise Retry(f"a result has over {MOST_ELEMENTS} elements")
    if _steps(op, arguments, plan) > _MOST_STEPS:
        raise Retry(f"the call takes over {_MOST_STEPS} steps")
    return plan.outputs


def _steps(op: OpDef, arguments: Arguments, plan: Plan) -> int:
    """Work that no argument or result shows: over an expanded view, or a slice for each index."""
    steps = [x.numel for x in plan.operands.values() if isinstance(x, Tensor)]
    for param in op.schema.params:
        indices = arguments[param.name] if param.holes else []
        count = max((x.size for x in tensors_in(indices) if x.itemsize > 1), default=0)
        if count:
            shape = np.shape(arguments[op.schema.params[0].name])
            whole = [n for n, index in zip_longest(shape, indices[: len(shape)]) if index is None]
            steps.append(count * math.prod(whole))
    return max(steps, default=0)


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
    tensors = tensors_in(list(arguments.values()))
    surely = rng.pick(*tensors) if tensors else None

    def moved(param: Param, tensor: Array) -> Any:
        may_be_number = param.kind is Kind.TENSOR and not param.mutable and tensor.dtype.kind != "c"
        bare = rng.recipe.bare
        if tensor.ndim == 0 and may_be_number and (rng.happens(0.4) if bare is None else bare):
            return float(tensor) if contents.is_float(tensor) else tensor.item()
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
