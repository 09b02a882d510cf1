"""Error scales for a reference that states none, such as a user's.

Nothing is known of its formula, so it is measured: what moves a result when the inputs change in
their last bits also moves it when the steps are rounded.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments
from opforge.core.errors import BadInput
from opforge.core.expr import Apply, Expr, Formula, Local, Number, parts_in
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor
from opforge.runner.backends.reference import unrounded
from opforge.runner.references.error_scales import LONGEST_CHAIN, Adding, adding, leaning

from ..tensors import floats_in, is_float
from .bounds import STEP_ULPS, working_limits
from .compare import distance
from .step_rounding import Grid

PROBES = 8
NUDGE_ULPS = 8
# Covers an unlucky set of probes, and errors that pile up along a sum.
SLACK = 32
# Near a jump the measured slope is huge. This keeps an error of 0.05% in sight even there.
HIGHEST_RATIO = 256

STEP_PROBES = 16


def measured_scales(op: OpDef, arguments: Arguments, expected: Sequence[Array]) -> list[Array]:
    """For a kernel that computes in float32 or wider."""
    tensors = floats_in(arguments)
    nudge = NUDGE_ULPS * max((float(working_limits(x.dtype).eps) for x in tensors), default=1.0)
    rng = np.random.default_rng(0)
    centres = unrounded(op, arguments)
    slopes = [np.zeros(result.shape) for result in expected]
    probes: list[tuple[float, float]] = [(-1, SLACK)] * PROBES
    highest: float = HIGHEST_RATIO
    if op.schema.family != "map":
        terms = _most_terms(tensors, expected)
        lean = leaning(terms)
        if terms > LONGEST_CHAIN and all(x.dtype == np.float64 for x in floats_in(expected)):
            # The reference has no digits to spare, and its own sum may be one long chain.
            with adding(Adding.IN_ONE_CHAIN):
                lean = leaning(terms)
            highest = max(highest, 2 * lean)
        # A sum's equal terms all round one way. So does this probe, where random ones would cancel.
        probes.append((1, lean))
    with np.errstate(all="ignore"):
        for least, weight in probes:
            moved = _probed(op, arguments, functools.partial(_nudged, nudge, least, rng), centres)
            for slope, before, after in zip(slopes, centres, moved, strict=True):
                np.maximum(slope, weight * _size(after - before) / nudge, out=slope)
        # Before rounding, since a 16-bit result may overflow where the kernel's float32 does not.
        ends = [float(working_limits(x.dtype).max) if is_float(x) else np.inf for x in expected]
        sizes = [
            _largest(np.where(np.abs(x) <= end, x, 0)) for x, end in zip(centres, ends, strict=True)
        ]
        return [
            np.minimum(slope, highest * np.maximum(_reach(tensors, result), size))
            for slope, result, size in zip(slopes, expected, sizes, strict=True)
        ]


def with_hidden_cancellation(
    op: OpDef, arguments: Arguments, scales: Sequence[Array], external: bool
) -> list[Array]:
    """No nudge shows a cancellation against a constant, as in x * (1 + tanh(x)). One that log1p or
    expm1 would avoid is allowed only as far as the reference has it too."""
    tensors = _with_views(op, arguments)
    if external or not _cancels_needlessly(op.body.formula):
        return [np.maximum(scale, 4 * _reach(tensors, scale)) for scale in scales]
    costs = _rounding_costs(op, arguments, np.dtype(np.float32), unrounded(op, arguments))
    return [
        np.maximum(scale, np.fmin(cost, 4 * _reach(tensors, scale)))
        for scale, cost in zip(scales, costs, strict=True)
    ]


def _with_views(op: OpDef, arguments: Arguments) -> list[Array]:
    """The floats, and the views of them that a map reads, such as each half of a row."""
    operands = op.plan(arguments).operands.values() if op.schema.family == "map" else ()
    views = [each.data for each in operands if isinstance(each, Tensor) and each.data is not None]
    return floats_in(arguments) + floats_in(views)


def _cancels_needlessly(formula: Formula | None) -> bool:
    """Whether it has log(1 + x), exp(x) - 1 or 1 - exp(x)."""
    steps = formula.steps if formula else ()
    values = {step.name: step.value for step in steps if not step.reducer}

    def arguments_of(name: str, node: Expr) -> tuple[Expr, ...]:
        while isinstance(node, Local) and node.name in values:
            node = values[node.name]
        return node.args if isinstance(node, Apply) and node.name == name else ()

    def is_needless(node: Expr) -> bool:
        terms = arguments_of("sub", node)
        if Number(1) in terms and any(arguments_of("exp", term) for term in terms):
            return True
        return any(Number(1) in arguments_of("add", x) for x in arguments_of("log", node))

    return any(map(is_needless, parts_in(steps)))


def step_scales(op: OpDef, arguments: Arguments, dtype: np.dtype[Any]) -> list[Array]:
    """For a kernel that rounds to this 16-bit dtype."""
    centres, scales = unrounded(op, arguments), []
    for cost, centre in zip(_rounding_costs(op, arguments, dtype, centres), centres, strict=True):
        # The kernel's formula may cancel or overflow where the reference's does not.
        floor = np.minimum(_reach(floats_in(arguments), centre), _largest(centre)) / 2
        scales.append(np.maximum(cost, floor) / STEP_ULPS)
    return scales


def _rounding_costs(
    op: OpDef, arguments: Arguments, dtype: np.dtype[Any], centres: list[Array]
) -> list[Array]:
    """How far each element may move, in units of the dtype's epsilon, when the reference rounds
    each of its steps to that dtype."""
    limits = finfo(dtype)
    squares = [np.zeros(centre.shape) for centre in centres]
    with np.errstate(all="ignore"):
        for stretch in np.random.default_rng(0).uniform(1, 2, STEP_PROBES):
            grid = Grid(limits.nmant + 1, stretch, dithered=True)
            moved = _probed(op, arguments, grid.traced, centres)
            for total, before, after in zip(squares, centres, moved, strict=True):
                total += np.square(distance(after, before)) / 2  # a dither doubles the variance
        costs = []
        for total, centre in zip(squares, centres, strict=True):
            # An element's error over what 16 probes measure has the long tail of Student's t.
            deviations = 7 + 0.6 * math.log(max(centre.size, 1))
            costs.append(deviations * np.sqrt(total / STEP_PROBES) / float(limits.eps))
    return costs


def close_calls(
    op: OpDef, arguments: Arguments, expected: Sequence[Array], dtype: np.dtype[Any]
) -> list[Array | bool]:
    """The integers and bools that change when the steps round to that dtype, or nearly."""
    if all(map(is_float, expected)):
        return [False] * len(expected)
    centres = unrounded(op, arguments)
    changed = [np.zeros(centre.shape, bool) for centre in centres]
    with np.errstate(all="ignore"):
        for turn, stretch in enumerate(np.random.default_rng(0).uniform(1, 2, 2 * STEP_PROBES)):
            grid = Grid(finfo(dtype).nmant + 1 - turn % 3, stretch, dithered=True)
            moved = _probed(op, arguments, grid.traced, centres)
            for mask, before, after in zip(changed, centres, moved, strict=True):
                mask |= before != after
    return [not is_float(x) and mask for x, mask in zip(expected, changed, strict=True)]


def tipped_by_rounding(
    op: OpDef, arguments: Arguments, got: Sequence[Array], expected: Sequence[Array]
) -> list[Array | bool]:
    """The integers and bools that the reference gives too, if its inexact steps round otherwise.
    A tie between exact values, as in `round(2.5)`, keeps its one answer."""
    floats = floats_in(arguments)
    if not floats or all(map(is_float, expected)):
        return [False] * len(expected)
    digits = 50 if all(x.dtype == np.float64 for x in floats) else 23
    centres = unrounded(op, arguments)
    seen = [np.zeros(x.shape, bool) for x in got]
    for stretch in np.random.default_rng(0).uniform(1, 2, STEP_PROBES):
        grid = Grid(digits, stretch, dithered=True, spares_exact=True)
        moved = _probed(op, arguments, grid.traced, centres)
        for mask, ours, centre, other in zip(seen, got, centres, moved, strict=True):
            mask |= (ours == other) & (other != centre)
    return [not is_float(x) and mask for x, mask in zip(expected, seen, strict=True)]


def step_overflows(op: OpDef, arguments: Arguments, dtype: np.dtype[Any]) -> list[Array]:
    """Where a step that is too large for this 16-bit dtype leaves infinity or NaN."""
    limits, centres = finfo(dtype), unrounded(op, arguments)
    grid = Grid(limits.nmant + 1, 1, float(limits.max) * (1 - 4 * float(limits.eps)))
    with np.errstate(all="ignore"):
        pairs = zip(centres, _probed(op, arguments, grid.traced, centres), strict=True)
        return [np.isfinite(before) & ~np.isfinite(after) for before, after in pairs]


def _probed(
    op: OpDef, arguments: Arguments, change: Callable[[Array], Array], centres: list[Array]
) -> list[Array]:
    with contextlib.suppress(BadInput):  # the reference may refuse the changed values
        moved = unrounded(op, arguments, change)
        if [x.shape for x in moved] == [x.shape for x in centres]:
            return moved
    return centres


def _nudged(nudge: float, least: float, rng: np.random.Generator, x: Array) -> Array:
    return np.asarray(x * (1 + nudge * rng.uniform(least, 1, x.shape)))


def _most_terms(tensors: Sequence[Array], results: Sequence[Array]) -> int:
    """A guess: a whole dim, or all the elements that there are for each result."""
    fewest = max(min((result.size for result in results), default=1), 1)
    return max((max([*x.shape, x.size // fewest]) for x in tensors), default=1)


def _size(x: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0))


def _largest(x: Array) -> float:
    return float(_size(x).max(initial=0))


def _reach(tensors: Sequence[Array], result: Array) -> Array:
    """For each element of the result, the largest of 1 and the inputs at its position."""
    reach = np.ones(result.shape)
    for x in tensors:
        pairs = zip(reversed(x.shape), reversed(result.shape), strict=False)
        if x.ndim <= result.ndim and all(n in (1, m) for n, m in pairs):
            reach = np.maximum(reach, _size(x))
    return reach
