"""A call that the rules accept and that is cheap enough to run, before it gets its edge cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.checks import Plan
from opforge.core.errors import OpError, Unsupported
from opforge.core.op import OpDef, tensor_of
from opforge.core.refusals import NoData
from opforge.core.tensor import Tensor

from ..nest_work import NestWork
from ..tensors import extent, map_arguments, tensors_in
from .call_builder import MOST_ELEMENTS
from .hints import Retry
from .index_roles import roles_of

_MOST_STEPS = 5 * MOST_ELEMENTS
_STEPS_OF_A_NEST = 4  # so many are about as costly as one of the others


@dataclass(frozen=True)
class Candidate:
    arguments: Arguments
    results: Sequence[Tensor]
    ranged: Sequence[Array]  # tensors whose values are not free
    reads_data: bool = True  # the rules may; otherwise they accept any values
    # Gives the same call with better indices. That takes time, so it waits for the chosen one.
    finish: Callable[[], Candidate] | None = None


def results_from_shapes(op: OpDef, arguments: Arguments) -> list[Tensor] | None:
    """None if the rules read data, or a loop or a subscript depends on it."""

    def without_data(array: Array) -> Tensor:
        tensor = tensor_of("", array)
        tensor.data = None
        return tensor

    if has_long_loops(op, arguments):
        raise Retry(f"the call takes over {_MOST_STEPS} steps")
    try:
        plan = op.plan(map_arguments(without_data, arguments))
    except OpError as error:
        if isinstance(error.__context__, NoData):
            return None
        raise
    results = _if_affordable(op, arguments, plan)
    return None if op.body.nest and (plan.left_out_rules or roles_of(op)) else results


def planned_results(op: OpDef, arguments: Arguments) -> list[Tensor]:
    return _if_affordable(op, arguments, op.plan(arguments))


def has_long_loops(op: OpDef, arguments: Arguments) -> bool:
    """Whatever the data. Even checking such a call's subscripts could take hours."""
    if not op.body.nest:
        return False
    try:
        plan = op.run_rules(Plan(False, checks_subscripts=False), op.described(arguments))
    except (OpError, Unsupported):
        return False
    return bool(plan.operands) and _steps(op, arguments, plan) > _MOST_STEPS


def is_affordable(op: OpDef, arguments: Arguments, plan: Plan) -> bool:
    try:
        _if_affordable(op, arguments, plan)
    except Retry:
        return False
    return True


def _if_affordable(op: OpDef, arguments: Arguments, plan: Plan) -> list[Tensor]:
    if any(extent(result.shape) > MOST_ELEMENTS for result in plan.outputs):
        raise Retry(f"a result has over {MOST_ELEMENTS} elements")
    if _steps(op, arguments, plan) > _MOST_STEPS:
        raise Retry(f"the call takes over {_MOST_STEPS} steps")
    return plan.outputs


def _steps(op: OpDef, arguments: Arguments, plan: Plan) -> float:
    """Work that no argument or result shows: over an expanded view, or a slice for each index."""
    steps: list[float] = [x.numel for x in plan.operands.values() if isinstance(x, Tensor)]
    if op.body.nest and plan.operands:
        steps.append(NestWork(op.body.nest, plan).steps / _STEPS_OF_A_NEST)
    for param in op.schema.params:
        indices = arguments[param.name] if param.holes else []
        count = max((x.size for x in tensors_in(indices) if x.itemsize > 1), default=0)
        if count:
            shape = np.shape(arguments[op.schema.params[0].name])
            whole = [n for n, index in zip_longest(shape, indices[: len(shape)]) if index is None]
            steps.append(count * math.prod(whole))
    return max(steps, default=0)
