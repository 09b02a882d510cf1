"""Where several answers are right, which elements hold one of the others.

Our own backends keep to one answer, except that a device may flush denormals or order the two
zeros, and a user's formula may round or lose an infinity where its reference does not. All the rest
is for other people's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.arrays import Array, finfo
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.schema import NESTS, Kind
from opforge.runner.backends.reference import in_float32
from opforge.runner.references.numbers import convert

from ..implementation import is_among
from ..tensors import equal, floats_in, is_float, map_arguments
from ..traits import MOVING_FAMILIES, has_free_order, has_ties, is_exact
from .bounds import is_half
from .choices import Masks, other_choices
from .levels import beside_a_tie, of_no_number

_SQUARE_OVERFLOWS = 1e18  # in float32, near enough
_SQUARING = "*_norm *_norm_legit *_norm_legit.no_stats var* *_cdist_* _pdist_forward"
_INDICES = ("int32", "int64")
_MILD = 4.0  # in float32, its erf and its tanh are not yet 1


@dataclass(frozen=True)
class Answered:
    """A call, with the answer in doubt and the oracle's."""

    op: OpDef
    arguments: Arguments
    got: list[Array]
    expected: list[Array]
    evaluate: Callable[[Arguments], list[Array]]  # the oracle
    matches: Callable[[Arguments], Masks]  # where `got` is right for these other arguments

    @property
    def floats(self) -> list[Array]:
        return floats_in(self.arguments)


def other_right_answers(call: Answered) -> Iterator[Masks]:
    op = call.op
    yield from other_choices(op, call.arguments, call.got, call.expected)
    if op.schema.family == "window":
        yield _positions_of_nothing(call)
    if op.schema.family not in MOVING_FAMILIES:  # the maximum of 0 and -0 is either
        yield [(a == 0) & (b == 0) for a, b in zip(call.got, call.expected, strict=True)]


def otherwise_rounded(call: Answered, flushes: bool, external: bool) -> Iterator[Masks]:
    """Answers that are right for another way of rounding the inputs or the steps."""
    if flushes:
        yield from _with_denormals_flushed(call)
    if external and not is_exact(call.op):
        yield [_is_denormal(b) & (a == 0) for a, b in zip(call.got, call.expected, strict=True)]
    if external or call.op.schema.reference:
        yield from _with_operands_rounded(call)
    if call.op.schema.reference:
        from .sensitivity import tipped_by_rounding

        yield from _beside_a_step(call)
        yield tipped_by_rounding(call.op, call.arguments, call.got, call.expected)
    if has_ties(call.op):
        yield beside_a_tie(call.op, call.arguments, call.got)


def with_no_answer(
    call: Answered, external: bool, between_steps: np.dtype[Any] | None
) -> Iterator[tuple[str, Masks]]:
    """Elements that cannot be called wrong, but not right either, with the reason."""
    if call.op.schema.reference and between_steps is not None:
        from .sensitivity import close_calls

        masks = close_calls(call.op, call.arguments, call.expected, between_steps)
        yield f"are close calls for steps that round to {between_steps}", masks
    if call.op.schema.reference:
        for masks in _lost_infinities(call):
            yield "may be NaN, as a step can vanish before it meets an infinity", masks
    if call.op.schema.reference and call.op.schema.family in NESTS:
        yield "overflow on the way, as the reference's do in float32", _overflowed_too(call)
    if external and has_ties(call.op):
        yield "are the levels of NaN", of_no_number(call.arguments, call.expected)
    elif external:
        for masks in _undefined_casts(call):
            yield "come from a float that the integer dtype cannot hold", masks
    if external or call.op.schema.family == "compose":
        for masks in _overflows_on_the_way(call) if has_free_order(call.op) else []:
            yield "depend on the order of the steps, as one of them overflows", masks


def _is_denormal(x: Array) -> Array | bool:
    return is_float(x) and np.asarray(np.abs(x) < finfo(x.dtype).smallest_normal)


def _with_operands_rounded(call: Answered) -> Iterator[Masks]:
    """Beside 16-bit floats, a kernel may first round a number or another dtype to them."""
    half = next((x.dtype for x in call.expected + call.floats if is_half(x.dtype)), None)
    if half is None or is_exact(call.op):
        return

    def rounded(value: Any) -> Any:
        if isinstance(value, float):
            return float(half.type(value))
        if not isinstance(value, np.ndarray) or value.dtype.kind in "bc":
            return value
        is_promoted = not is_float(value) or (value.ndim == 0 and value.itemsize > 2)
        return convert(convert(value, half), value.dtype) if is_promoted else value

    operands = [p.name for p in call.op.schema.params if p.dtypes != _INDICES and not p.mutable]
    others = {name: rounded(call.arguments[name]) for name in operands}
    changed = (k for k, v in others.items() if v is not call.arguments[k])
    if any(np.any(others[name] != call.arguments[name]) for name in changed):
        yield call.matches(call.arguments | others)


def _with_denormals_flushed(call: Answered) -> Iterator[Masks]:
    """A denormal input may count as zero, unless it is only moved."""

    def flushed(x: Array) -> Array:
        return np.where(_is_denormal(x), x * np.zeros_like(x), x) if is_float(x) else x

    dtypes = {x.dtype for x in call.floats + call.expected}
    if call.op.schema.family in MOVING_FAMILIES and len(dtypes) == 1:
        return
    if any((x[flushed(x) == 0] != 0).any() for x in call.floats):
        yield call.matches(map_arguments(flushed, call.arguments))


def with_zeros_ordered(call: Answered) -> Iterator[Masks]:
    """IEEE 754's maximum and minimum take -0 to be below 0. Only a window with both can differ."""

    def ordered(x: Array) -> Array:
        if not is_float(x):
            return x
        return np.where(x == 0, np.copysign(finfo(x.dtype).smallest_subnormal, x), x)

    if call.op.schema.family not in ("window", "compose"):
        return
    plan = call.op.plan(call.arguments)
    plans = [each.plan for each in plan.steps.flattened()] if plan.steps else [plan]
    if not any(each.list_windows and each.operands["reducer"] in ("max", "min") for each in plans):
        return
    others = call.evaluate(map_arguments(ordered, call.arguments))
    yield [
        is_float(got) and (got == 0) & (right == 0) & (np.signbit(got) == np.signbit(other))
        for got, right, other in zip(call.got, call.expected, others, strict=True)
    ]


def _lost_infinities(call: Answered) -> Iterator[Masks]:
    """Given an extreme input, a step of a user's formula may vanish or overflow where its float64
    reference does not, and then make NaN of an infinite one."""

    def is_extreme(x: Array) -> Array:
        is_mild = (x == 0) | ((np.abs(x) >= _MILD**-6) & (np.abs(x) <= _MILD))
        return np.asarray(np.isfinite(x) & ~is_mild)

    if any(np.isinf(x).any() for x in call.floats):
        masks = _depending_on(call, is_extreme, 1, np.nan)
        pairs = zip(masks, call.got, call.expected, strict=True)
        yield [mask & np.isnan(got) & np.isinf(right) for mask, got, right in pairs]


def _beside_a_step(call: Answered) -> Iterator[Masks]:
    """Rounding decides on which side of a step, such as that of `round(x / scale)`, a value falls.
    So what a user's reference gives in float32 is right too, unless that may have overflowed."""
    if not any((np.isfinite(x) & (np.abs(x) > _SQUARE_OVERFLOWS)).any() for x in call.floats):
        with in_float32():
            narrow = call.evaluate(call.arguments)
        pairs = zip(call.got, narrow, strict=True)
        yield [a.shape == b.shape and (a == b) & np.isfinite(a) for a, b in pairs]


def _overflowed_too(call: Answered) -> Masks:
    """A state or an intermediate value may grow past float32, though the result does not."""
    with in_float32():
        narrow = call.evaluate(call.arguments)
    return [
        is_float(got)
        and got.shape == x.shape
        and ~np.isfinite(got) & ~np.isfinite(x) & ~equal(x, wide)
        for got, x, wide in zip(call.got, narrow, call.expected, strict=True)
    ]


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
    op = call.op
    is_squaring = op.schema.reference or is_among(op, _SQUARING)
    if is_squaring and all(x.dtype != np.float64 for x in call.expected):
        masks = _depending_on(
            call, lambda x: np.isfinite(x) & (np.abs(x) > _SQUARE_OVERFLOWS), 1, np.nan
        )
        # An overflow leaves infinity or NaN, or zero once something is divided by it. A norm then
        # adds its bias.
        has_bias = call.arguments.get("bias") is not None
        yield [
            mask & is_float(x) & (~np.isfinite(x) | (x == 0) | has_bias)
            for mask, x in zip(masks, call.got, strict=True)
        ]


def _depending_on(call: Answered, chosen: Callable[[Array], Array], *numbers: float) -> Masks:
    """The elements of the results that differ as the chosen floats take one number or another."""

    def answer_with(number: float) -> list[Array]:
        def replaced(x: Array) -> Array:
            return np.where(chosen(x.astype(float)), x.dtype.type(number), x) if is_float(x) else x

        return call.evaluate(map_arguments(replaced, call.arguments))

    if not any(chosen(x.astype(float)).any() for x in call.floats):
        return [False] * len(call.got)
    pairs = zip(*map(answer_with, numbers), strict=True)
    return [(a != b) & (a == a) for a, b in pairs]
