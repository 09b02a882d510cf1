"""Cuts a space of work into equal boxes, each of which is within the device's limits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..host.errors import past_limit
from .indexing import MAX_COUNT, ceil_div
from .kernels import Kernels
from .tensors import DeviceTensor

Extents = Sequence[int]
Box = tuple[range, ...]

_FEWEST_TERMS = 16  # one step of a tile
_MOST_TERMS = 1 << 16  # so that no dispatch runs for long enough to wake a driver's watchdog


@dataclass(frozen=True)
class Budget:
    """`need` is of a box with the given extents, wherever it lies, and never falls as they grow."""

    need: Callable[[Extents], int]
    most: int
    unit: str
    limit: str  # its name, for when even one element is too much


def binding_budget(
    kernels: Kernels, tensor: DeviceTensor, shape: Callable[[Extents], Extents]
) -> Budget:
    """`shape` gives the part of the tensor that a box touches."""

    def need(extents: Extents) -> int:
        steps = zip(shape(extents), tensor.strides, strict=True)
        return sum(max(n - 1, 0) * abs(stride) for n, stride in steps)

    limit = "binding size limit (maxStorageBufferRange), in elements past the first,"
    return Budget(need, kernels.reach(tensor), "more", limit)


def workgroup_budget(kernels: Kernels, groups: Callable[[Extents], int], each: int) -> Budget:
    """A workgroup makes up to `each` elements."""
    x, y, _ = kernels.device.limits.workgroup_count
    limit = "workgroup count limit (maxComputeWorkGroupCount)"
    return Budget(groups, min(x * y, MAX_COUNT // each), "workgroups", limit)


def most_terms(kernels: Kernels, steps_each: int, other_steps: int) -> int:
    """How many terms an invocation may sum, given its loop steps if the driver unrolls nothing."""
    cap = kernels.device.limits.loop_iterations
    if cap is None:
        return _MOST_TERMS
    if (least := other_steps + _FEWEST_TERMS * steps_each) > cap:
        raise past_limit(f"a sum of products needs {least} loop steps", "loop cap", cap)
    return (cap - other_steps) // steps_each // _FEWEST_TERMS * _FEWEST_TERMS


def fitting_extents(whole: Extents, budgets: Sequence[Budget]) -> list[int]:
    """Halves whichever axis helps most, until every budget is met."""
    extents = list(whole)
    for budget in budgets:
        while (need := budget.need(extents)) > budget.most:
            halvings = [
                (-n, [*extents[:axis], ceil_div(n, 2), *extents[axis + 1 :]])
                for axis, n in enumerate(extents)
                if n > 1
            ]
            if not halvings:
                raise past_limit(
                    f"one element needs {need} {budget.unit}", budget.limit, budget.most
                )
            extents = min(halvings, key=lambda each: (budget.need(each[1]), each[0]))[1]
    return extents


def boxes(whole: Extents, extents: Extents) -> Iterator[Box]:
    """An axis of length 0 gives one empty range, since an empty sum still has a result."""
    return itertools.product(
        *(
            [range(start, min(start + step, n)) for start in range(0, n, step)] if n else [range(0)]
            for n, step in zip(whole, extents, strict=True)
        )
    )
