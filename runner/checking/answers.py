"""Where several answers are right, which elements hold one of the others.

Our own backends keep to one answer, except that a device may flush denormals and a user's formula
may lose an infinity or round to the other side of a step. All the rest is for other people's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...generator.schema import Kind
from ..arrays import Array
from ..backends.reference import in_float32
from ..binding import Arguments
from ..op import Op
from .choices import Masks, other_choices
from .compare import float_limits
from .contents import is_float
from .tensors import map_tensors, tensors_in
from .traits import MOVING_FAMILIES, has_free_order

_SQUARE_OVERFLOWS = 1e18  # in float32, near enough
_MILD = 4.0  # in float32, its erf and its tanh are not yet 1


@dataclass(frozen=True)
class Answered:
    """A call, with the answer in doubt and the judge's."""

    op: Op
    arguments: Arguments
    got: list[Array]
    expected: list[Array]
    evaluate: Callable[[Arguments], list[Array]]  # the judge
    matches: Callable[[Arguments], Masks]  # where `got` is right for these other arguments

    @property
    def floats(self) -> list[Array]:
        return list(filter(is_float, tensors_in(list(self.arguments.values()))))


def with_denormals_flushed(call: Answered) -> Iterator[Masks]:
    """A denormal input may count as zero, unless it is only moved."""

    def flushed(x: Array) -> Array:
        if not is_float(x):
            return x
        return np.where(np.abs(x) < float_limits(x.dtype).smallest_normal, x * np.zeros_like(x), x)

    dtypes = {x.dtype for x in call.floats + call.expected}
    if call.op.schema.family in MOVING_FAMILIES and len(dtypes) == 1:
        return
    if any((x[flushed(x) == 0] != 0).any() for x in call.floats):
        yield call.matches({k: map_tensors(flushed, v) for k, v in call.arguments.items()})


def lost_infinities(call: Answered) -> Iterator[Masks]:
    """Given an extreme input, a step of a user's formula may vanish or overflow where its float64
    reference does not, and then make NaN of an infinite one."""

    def is_extreme(x: Array) -> Array:
        is_mild = (x == 0) | ((np.abs(x) >= _MILD**-6) & (np.abs(x) <= _MILD))
        return np.asarray(np.isfinite(x) & ~is_mild)

    if any(np.isinf(x).any() for x in call.floats):
        masks = _depending_on(call, is_extreme, 1, np.nan)
        pairs = zip(masks, call.got, call.expected, strict=True)
        yield [mask & np.isnan(got) & np.isinf(right) for mask, got, right in pairs]


def beside_a_step(call: Answered) -> Iterator[Masks]:
    """Rounding decides on which side of a step, such as that of `round(x / scale)`, a value falls.
    So what a user's reference gives in float32 is right too, unless that may have overflowed."""
    if not any((np.isfinite(x) & (np.abs(x) > _SQUARE_OVERFLOWS)).any() for x in call.floats):
        with in_float32():
            narrow = call.evaluate(call.arguments)
        pairs = zip(call.got, narrow, strict=True)
        yield [a.shape == b.shape and (a == b) & np.isfinite(a) for a, b in pairs]


def other_right_answers(call: Answered) -> Iterator[Masks]:
    op = call.op
    if any(param.is_seed for param in op.schema.params):
        yield [True] * len(call.got)  # another generator gives other bits
        return
    yield from other_choices(op, call.arguments, call.got, call.expected)
    yield from _undefined_casts(call)
    if op.schema.family == "window":
        yield _positions_of_nothing(call)
    if op.schema.family not in MOVING_FAMILIES:  # the maximum of 0 and -0 is either
        yield [(a == 0) & (b == 0) for a, b in zip(call.got, call.expected, strict=True)]
    if has_free_order(op):
        yield from _overflows_on_the_way(call)


def _positions_of_nothing(call: Answered) -> Masks:
    """A window that lies wholly in the padding has no right position."""
    plan = call.op.plan(call.arguments)
    axes = plan.windows()
    misses = np.array(False)
    for windows, size in zip(axes, plan.operands["from"].shape[-len(axes) :], strict=True):
        taps = (range(each.start, size, each.step)[: each.count] for each in windows)
        misses = misses[..., None] | np.array([not row or row[-1] < 0 for row in taps], bool)
    positions = plan.operands["positions"]
    return [misses if result is positions and result.numel else False for result in plan.outputs]


def _undefined_casts(call: Answered) -> Iterator[Masks]:
    """C leaves open what an integer makes of a float that it cannot hold."""
    op = call.op
    converts = op.schema.family in MOVING_FAMILIES or any(
        param.kind is Kind.DTYPE for param in op.schema.params
    )
    for dtype in {x.dtype for x in call.expected if converts and x.dtype.kind in "iu"}:
        low, high = np.iinfo(dtype).min - 1.0, np.iinfo(dtype).max + 1.0

        def unfit(x: Array, low: float = low, high: float = high) -> Array:
            return ~((low < x) & (x < high))

        masks = _depending_on(call, unfit, 1, 101)
        yield [mask & (x.dtype == dtype) for mask, x in zip(masks, call.expected, strict=True)]


def _overflows_on_the_way(call: Answered) -> Iterator[Masks]:
    """The order of steps decides whether an infinity becomes NaN, and whether a square fits."""
    if any(np.isinf(x).any() for x in call.floats):
        yield [
            np.isnan(a) & np.isinf(b) | np.isinf(a) & np.isnan(b)
            for a, b in zip(call.got, call.expected, strict=True)
        ]
    if all(x.dtype != np.float64 for x in call.expected):
        masks = _depending_on(
            call, lambda x: np.isfinite(x) & (np.abs(x) > _SQUARE_OVERFLOWS), 1, np.nan
        )
        # An overflow leaves infinity or NaN, or zero once something is divided by it.
        yield [
            mask & is_float(x) & (~np.isfinite(x) | (x == 0))
            for mask, x in zip(masks, call.got, strict=True)
        ]


def _depending_on(call: Answered, chosen: Callable[[Array], Array], *numbers: float) -> Masks:
    """The elements of the results that differ as the chosen floats take one number or another."""

    def answer_with(number: float) -> list[Array]:
        def replaced(x: Array) -> Array:
            return np.where(chosen(x.astype(float)), x.dtype.type(number), x) if is_float(x) else x

        return call.evaluate({k: map_tensors(replaced, v) for k, v in call.arguments.items()})

    if not any(chosen(x.astype(float)).any() for x in call.floats):
        return [False] * len(call.got)
    pairs = zip(*map(answer_with, numbers), strict=True)
    return [(a != b) & (a == a) for a, b in pairs]
