"""Gives a valid call awkward values, layouts and Python numbers, as far as the rules accept."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from ...generator import dtypes
from ...generator.checks import Plan
from ...generator.errors import OpError
from ...generator.refusals import NoData
from ...generator.schema import Kind, Param
from ...generator.tensor import Tensor
from ..arrays import Array
from ..binding import Arguments
from ..op import Op, tensor_of
from . import contents
from .chance import Chance
from .draft import MOST_ELEMENTS
from .hints import Redraw
from .layouts import LAYOUTS, WRITABLE_LAYOUTS
from .tensors import is_among, map_tensors, tensors_in
from .traits import MOVING_FAMILIES, has_free_order

_MOST_STEPS = 5 * MOST_ELEMENTS
# Their references say where a step may overflow. In the others, no square of a value may.
_FAMILIES_THAT_BOUND_OVERFLOW = ("reduce", "matmul")


@dataclass(frozen=True)
class Candidate:
    arguments: Arguments
    results: Sequence[Tensor]
    ranged: Sequence[Array]  # tensors whose values are not free
    reads_data: bool = True  # the rules may; otherwise they accept any values


def results_from_shapes(op: Op, arguments: Arguments) -> list[Tensor] | None:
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


def planned_results(op: Op, arguments: Arguments) -> list[Tensor]:
    return _if_affordable(op, arguments, op.plan(arguments))


def _if_affordable(op: Op, arguments: Arguments, plan: Plan) -> list[Tensor]:
    if any(math.prod(max(n, 1) for n in result.shape) > MOST_ELEMENTS for result in plan.outputs):
        raise Redraw(f"a result has over {MOST_ELEMENTS} elements")
    if _steps(op, arguments, plan) > _MOST_STEPS:
        raise Redraw(f"the call takes over {_MOST_STEPS} steps")
    return plan.outputs


def _steps(op: Op, arguments: Arguments, plan: Plan) -> int:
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


def harden(op: Op, chance: Chance, candidate: Candidate) -> Arguments:
    params = [p for p in op.schema.params if p.kind in (Kind.TENSOR, Kind.TENSORS)]
    values, reads_data = _with_values(op, chance, candidate, params), candidate.reads_data
    arguments = candidate.arguments
    arguments = _accepted(op, arguments, values) if reads_data else arguments | values
    moved = _with_layouts(chance, arguments, params)
    # No rule reads strides, and one that reads data may take longer than the kernel.
    unchanged = {name: x for name, x in moved.items() if _is_alike(x, arguments[name], reads_data)}
    others = {name: x for name, x in moved.items() if name not in unchanged}
    return _accepted(op, {**arguments, **unchanged}, others)


def _is_alike(moved: Any, value: Any, reads_data: bool) -> bool:
    """To the rules. Only a repeated tensor has other values, and only that is read-only."""
    alike = [tensor for tensor in tensors_in(moved) if tensor.flags.writeable or not reads_data]
    return len(alike) == len(tensors_in(value))


def _accepted(op: Op, arguments: Arguments, changes: Arguments) -> Arguments:
    """As many of the changes as the rules accept."""

    def accepts(changed: Arguments) -> bool:
        try:
            planned_results(op, changed)
        except (OpError, Redraw):
            return False
        return True

    if not changes or accepts({**arguments, **changes}):
        return {**arguments, **changes}
    for name, value in changes.items():
        tries = ({**arguments, name: x} for x in (value, map_tensors(without_zeros, value)))
        arguments = next(filter(accepts, tries), arguments)
    return arguments


def _with_values(op: Op, chance: Chance, call: Candidate, params: list[Param]) -> Arguments:
    wanted = chance.recipe.values
    if wanted == "everyday" or (wanted is None and chance.happens(0.5)):
        return {}
    free = [t for t in tensors_in(list(call.arguments.values())) if not is_among(t, call.ranged)]
    surely = chance.pick(*free) if free else None
    floats = [t for t in free if contents.is_float(t)]
    only_integers = not floats and all(result.dtype not in dtypes.FLOATS for result in call.results)

    def restyled(tensor: Array) -> Array:
        if not is_among(tensor, free):
            return tensor
        if wanted == "edges" and (only_integers or not has_free_order(op)):
            operand = next(i for i, other in enumerate(free) if other is tensor)
            return contents.restyled(
                functools.partial(contents.edges, operand=operand), chance, tensor
            )
        name = wanted or chance.pick(*_styles_with_one_answer(op, call, tensor))
        if name == "edges":
            name = chance.pick("specials", "extremes")
        # A routine may multiply its padding by an infinite weight, or skip it.
        is_weight = op.schema.family == "own" and is_among(tensor, floats[1:])
        if name == "specials" and has_free_order(op) and is_weight:
            return tensor
        if tensor is not surely and not is_among(tensor, floats[:1]) and chance.happens(0.4):
            return tensor
        return contents.restyled(_style(op, name, tensor), chance, tensor)

    return _changed(call.arguments, {p.name: restyled for p in params})


def _style(op: Op, name: str, tensor: Array) -> contents.Style:
    if has_free_order(op) and contents.is_float(tensor):
        # The reference works in float64, and must not overflow itself.
        bounded = op.schema.family in _FAMILIES_THAT_BOUND_OVERFLOW
        largest = dtypes.LARGEST_FLOAT["float32"] if bounded else 1e9
        is_users = bool(op.schema.reference)  # nothing says where it overflows
        if name == "any bits" or (name == "extremes" and is_users):
            return contents.spread
        if name == "extremes":
            return functools.partial(contents.with_extremes, largest=largest)
        if name == "constant":
            return functools.partial(contents.constant, largest=300 if is_users else largest)
    return contents.STYLES[name]


def _styles_with_one_answer(op: Op, call: Candidate, tensor: Array) -> list[str]:
    styles = ["ties", "mostly zero"]
    if op.schema.family in MOVING_FAMILIES:
        styles += ["extremes"] * 2
    tensors = tensors_in(list(call.arguments.values()))
    results = {result.dtype for result in call.results}
    if contents.is_float(tensor):
        # NaN and infinity have no integer value.
        if op.schema.family != "own" and results.isdisjoint(dtypes.INTEGERS):
            styles += ["specials"] * 3
    elif results.isdisjoint(dtypes.FLOATS) and not any(map(contents.is_float, tensors)):
        # Integers wrap alike in any order, whereas floats may or may not overflow on the way.
        styles += ["extremes"] * 3
    return styles


def _with_layouts(chance: Chance, arguments: Arguments, params: list[Param]) -> Arguments:
    wanted = chance.recipe.layout
    if wanted is None and chance.happens(0.4):
        wanted = "contiguous"
    tensors = tensors_in(list(arguments.values()))
    surely = chance.pick(*tensors) if tensors else None

    def moved(param: Param, tensor: Array) -> Any:
        may_be_number = param.kind is Kind.TENSOR and not param.mutable and tensor.dtype.kind != "c"
        if tensor.ndim == 0 and may_be_number and chance.happens(0.4):
            return float(tensor) if contents.is_float(tensor) else tensor.item()
        layouts = WRITABLE_LAYOUTS if param.mutable else LAYOUTS
        if tensor is not surely and chance.happens(0.3):
            return tensor
        return layouts[wanted if wanted in layouts else chance.pick(*layouts)](chance, tensor)

    return _changed(arguments, {p.name: functools.partial(moved, p) for p in params})


def _changed(arguments: Arguments, changes: dict[str, Callable[[Array], Any]]) -> Arguments:
    """Only the arguments that differ afterwards."""
    changed = {}
    for name, change in changes.items():
        value = map_tensors(change, arguments[name])
        before, after = tensors_in(arguments[name]), tensors_in(value)
        if list(map(id, before)) != list(map(id, after)):
            changed[name] = value
    return changed
