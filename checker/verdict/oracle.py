"""What a call should give, and the ever wider bounds that a right kernel may need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core.arrays import Array, Result, flatten
from opforge.core.plan import reduced_count
from opforge.core.schema import NESTS
from opforge.core.tensor import Tensor
from opforge.runner.backends.reference import has_reference, stated_error_scales, unrounded
from opforge.runner.references.error_scales import Adding, adding
from opforge.runner.references.numbers import convert

from ..guards import fresh_arguments
from ..tensors import as_real, floats_in, is_float, map_tensors, named_tensors, tensors_in
from ..traits import is_exact
from .bounds import Bound, distinct_values, is_half, is_narrow, rounded_at_each_step, rounded_once

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef
    from opforge.runner.backends import Backend

Bounds = list[Bound | None]  # None: an integer, or a float that has one right value
Scales = Sequence[Array | None]

_REPEATS = 64


def named_results(op: OpDef, result: Result) -> list[tuple[str, Array]]:
    if op.schema.returns_list:
        return named_tensors(op.schema.results[0], result)
    return list(zip(op.schema.results, flatten(result), strict=True))


def effects(op: OpDef, result: Result, arguments: Arguments) -> dict[str, Array]:
    """What a call produced, by name: its results, then the arguments that it wrote."""
    produced = dict(named_results(op, result))
    for param in op.schema.params:
        if param.mutable:
            for name, tensor in named_tensors(param.name, arguments[param.name]):
                produced.setdefault(name, tensor)
    return produced


def forms(arrays: Sequence[Array]) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    return [(array.shape, array.dtype) for array in arrays]


@dataclass(frozen=True)
class Oracle:
    op: OpDef
    backend: Backend
    external: bool  # either side is someone else's code, which may round 16-bit floats at each step
    # The 16-bit dtype in which a composed op holds values between its steps.
    between_steps: np.dtype[Any] | None = field(default=None, kw_only=True)
    in_parts: bool = field(default=False, kw_only=True)  # whether complex answers come `as_real`

    def answer(self, arguments: Arguments) -> list[Array]:
        own = fresh_arguments(self.op, arguments)
        results = effects(self.op, self.backend.run(self.op, own), own).values()
        return list(map(as_real, results) if self.in_parts else results)

    def bounds(self, arguments: Arguments, expected: list[Array]) -> Iterator[Bounds]:
        """The first is the tightest and the last the widest. Later ones can cost more than the
        answer itself."""
        if is_exact(self.op) or not any(map(is_float, expected)):
            yield [None] * len(expected)
            return
        centres = self._centres(arguments, expected)
        half = next((x.dtype for x in expected if is_half(x.dtype)), None)
        if self.between_steps is not None or not self.external:
            half = self.between_steps
        stepwise = None
        for scales in error_scales(self.op, arguments, expected, self.external):
            yield (once := rounded_bounds(expected, scales, centres))
            if half is not None:
                stepwise = stepwise or _Stepwise(self, arguments, expected, half)
                yield stepwise.widened(once)

    def _centres(self, arguments: Arguments, expected: list[Array]) -> Scales:
        """The narrow answers before they were rounded, where those can be had."""
        if self.backend.name != "reference" or not any(is_narrow(x.dtype) for x in expected):
            return []
        pairs = zip(unrounded(self.op, arguments), expected, strict=True)
        return [centre if is_narrow(x.dtype) else None for centre, x in pairs]


@dataclass(frozen=True)
class WiderOracle(Oracle):
    """An external oracle, asked in the next wider dtypes. That removes its own rounding errors,
    which would otherwise have to be allowed for."""

    dtypes: Sequence[np.dtype[Any]]  # of the results

    def answer(self, arguments: Arguments) -> list[Array]:
        return list(map(convert, self._wide_answer(arguments), self.dtypes))

    def _centres(self, arguments: Arguments, expected: list[Array]) -> Scales:
        pairs = zip(self._wide_answer(arguments), expected, strict=True)
        return [wide.astype(np.float64) if is_narrow(x.dtype) else None for wide, x in pairs]

    def _wide_answer(self, arguments: Arguments) -> list[Array]:
        return super().answer({name: _widened(value) for name, value in arguments.items()})


def rounded_bounds(expected: Sequence[Array], scales: Scales, centres: Scales = ()) -> Bounds:
    count = len(expected)
    return [
        rounded_once(x, scale, centre) if is_float(x) else None
        for x, scale, centre in zip(
            expected, _padded(scales, count), _padded(centres, count), strict=True
        )
    ]


def error_scales(
    op: OpDef, arguments: Arguments, expected: Sequence[Array], external: bool = False
) -> Iterator[Scales]:
    """Ever larger: stated by a built-in reference, whatever the oracle, and otherwise measured."""
    yield []
    if is_exact(op) or not has_reference(op):
        return
    if op.schema.reference:
        from .sensitivity import measured_scales, with_hidden_cancellation

        yield (measured := measured_scales(op, arguments, expected))
        yield with_hidden_cancellation(op, arguments, measured, external)
    elif stated := stated_error_scales(op, arguments):
        yield stated
        if way := _unlucky_adding(arguments, external):
            with adding(way):
                stated = stated_error_scales(op, arguments)
            yield stated or []


class _Stepwise:
    """What it costs one call to round each step to a 16-bit dtype."""

    def __init__(
        self, oracle: Oracle, arguments: Arguments, expected: list[Array], half: np.dtype[Any]
    ) -> None:
        op, self.between_steps = oracle.op, oracle.between_steps
        self.expected, self.groups = expected, _independent_groups(op, arguments)
        self.scales: Scales
        self.overflows: Sequence[Array | bool] = [False] * len(expected)
        if op.schema.reference:
            from .sensitivity import step_overflows, step_scales

            self.scales = step_scales(op, arguments, half)
            self.overflows = step_overflows(op, arguments, half)
        else:
            is_sorted = _unlucky_adding(arguments, external=False)
            with adding(Adding.IN_HALVES if is_sorted else Adding.EXACTLY):
                self.scales = _padded(stated_error_scales(op, arguments) or [], len(expected))

    def widened(self, bounds: Bounds) -> Bounds:
        return list(map(self._widened, bounds, self.expected, self.scales, self.overflows))

    def _widened(
        self, bound: Bound | None, expected: Array, scale: Array | None, overflows: Array | bool
    ) -> Bound | None:
        if bound and self.between_steps is not None and self.between_steps != expected.dtype:
            # A wider result is no better than the values that it was made from.
            centre = expected.astype(np.float64) if bound.centre is None else bound.centre
            bound, expected = replace(bound, centre=centre), convert(centre, self.between_steps)
        if bound is None or not is_half(expected.dtype):
            return bound
        once = replace(bound, overflows=bound.overflows | overflows)
        return rounded_at_each_step(once, expected, scale, self.groups)


def _unlucky_adding(arguments: Arguments, external: bool) -> Adding | None:
    """The errors of a plain loop pile up, where ours add in blocks, only if the terms repeat
    or come in order. Even in blocks, sorted terms cancel only at the end."""
    tensors = tensors_in(arguments)
    values = [x.astype(np.float64).ravel() for x in floats_in(tensors) if x.size]
    long = (x for x in values if x.size > _REPEATS)
    if any((x[1:] >= x[:-1]).all() or (x[1:] <= x[:-1]).all() for x in long):
        return Adding.IN_ONE_CHAIN if external else Adding.SORTED
    picks = max((x.size for x in tensors if x.dtype.kind in "iu"), default=0)  # by an index
    repeats = external and any(max(x.size, picks) > _REPEATS * np.unique(x).size for x in values)
    return Adding.IN_ONE_CHAIN if repeats else None


def _independent_groups(op: OpDef, arguments: Arguments) -> int:
    """At most. Elements share the roundings of their row, and of an operand that repeats."""
    if op.schema.family in ("own", "compose", *NESTS):
        return 1
    counts = [distinct_values(x) for x in floats_in(arguments)]
    if op.schema.family == "reduce":
        operands = op.plan(arguments, has_data=False).operands
        tensors = [each for each in operands.values() if isinstance(each, Tensor)]
        whole = max(tensors, key=lambda tensor: (tensor.numel, tensor.rank))
        counts.append(whole.numel // max(reduced_count(whole, operands[":over"]), 1))
    return min(counts, default=1)


def _widened(value: Any) -> Any:
    if isinstance(value, np.dtype):
        wider = np.dtype(np.float32 if is_half(value) else np.float64)
        return value if value.kind in "biu" else np.dtype(complex) if value.kind == "c" else wider
    return map_tensors(lambda x: x.astype(_widened(x.dtype)), value)


def _padded(items: Scales, count: int) -> Scales:
    return [*items, *[None] * count][:count]
