"""One call on a backend, judged by the reference and by what every call promises."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...generator.errors import BadInput, OpError, Unsupported
from ..arrays import Array, Result, flatten
from ..backends import get_backend
from ..backends.reference import has_reference, magnitudes
from ..references.magnitudes import Adding, adding
from .compare import Comparison, compare, float_limits, right_elements, same_bits
from .guards import Guarded, fresh_arguments
from .tensors import map_tensors, named_tensors, tensors_in
from .traits import is_exact

if TYPE_CHECKING:
    from ..backends import Backend
    from ..binding import Arguments
    from ..op import Op
    from .choices import Masks

_KEEPING_DENORMALS = ("cpu", "portable", "reference")
_REPEATS = 64


@dataclass(frozen=True)
class Verdict:
    result: Result
    arguments: Arguments  # as the backend left them
    comparison: Comparison | None  # None: there is no judge, and no promise was broken


def verify(
    op: Op,
    arguments: Arguments,
    backend: Backend,
    *,
    judge: Backend | None = None,
    foreign: bool = False,
) -> Verdict:
    """Leaves the caller's arguments as they were. The backend's refusals propagate.

    The judge is the reference unless another is given. `foreign` says that either side is someone
    else's code, which may give any right answer, and may round 16-bit floats after each step.
    """
    guarded = Guarded(op, arguments)
    used = guarded.arguments
    spare = {name: map_tensors(np.copy, value) for name, value in arguments.items()}
    watch = getattr(backend, "guarding", None)  # for memory that the backend makes itself
    with watch() if watch else contextlib.nullcontext([]) as damage:
        result = backend.run(op, used)
    problems = [*damage, *guarded.damage(), *_broken_promises(op, result, used, spare)]
    if problems:
        return Verdict(result, used, Comparison(problems[0], np.inf))
    if judge is None and not has_reference(op):
        return Verdict(result, used, None)
    hearing = _Hearing(op, spare, judge or get_backend("reference"), foreign)
    flushes = foreign or {backend.name, hearing.judge.name}.difference(_KEEPING_DENORMALS)
    return Verdict(result, used, hearing.decide(_effects(op, result, used), bool(flushes)))


@dataclass(frozen=True)
class _Hearing:
    op: Op
    arguments: Arguments
    judge: Backend
    foreign: bool

    def decide(self, got: dict[str, Array], flushes: bool) -> Comparison:
        op, ours = self.op, list(got.values())
        try:
            expected = self._evaluate(self.judge, self.arguments)
        except Exception as error:
            is_setting = isinstance(error, BadInput) and not isinstance(error, OpError)
            if is_setting or isinstance(error, Unsupported):
                raise
            cause = f"{self.judge.name} raised {type(error).__name__}: {error}"
            return Comparison(f"the rules accept this call, but {cause}", np.inf)
        against = functools.partial(
            compare,
            ours,
            exact=is_exact(op),
            values=op.schema.writes_values,
            stepwise=self.foreign,
            names=list(got),
        )
        # Everything below only widens what is allowed, and can cost more than the judge itself.
        comparison = against(expected)
        if comparison.ok or _forms(ours) != _forms(expected):
            return comparison
        scales = self._magnitudes(self.arguments, ours)
        comparison = against(expected, magnitudes=scales)
        if not comparison.ok and (way := self._unlucky_adding()):
            with adding(way):
                scales = self._magnitudes(self.arguments, ours)
            comparison = against(expected, magnitudes=scales)
        if comparison.ok or not (flushes or op.schema.reference):
            return comparison
        return against(self._nearest_right_answer(ours, expected, flushes), magnitudes=scales)

    def _unlucky_adding(self) -> Adding | None:
        """The errors of a plain loop pile up, where ours add in blocks, only if the terms repeat
        or come in order. Even in blocks, sorted terms cancel only at the end."""
        tensors = tensors_in([*self.arguments.values()])
        long = [x for x in tensors if x.dtype.kind not in "biuc" and x.size > _REPEATS]
        values = [x.astype(np.float64).ravel() for x in long]
        if any(map(_is_in_order, values)):
            return Adding.IN_ONE_CHAIN if self.foreign else Adding.SORTED
        repeats = self.foreign and any(x.size > _REPEATS * np.unique(x).size for x in values)
        return Adding.IN_ONE_CHAIN if repeats else None

    def _evaluate(self, backend: Backend, arguments: Arguments) -> list[Array]:
        own = fresh_arguments(self.op, arguments)
        return list(_effects(self.op, backend.run(self.op, own), own).values())

    def _magnitudes(self, arguments: Arguments, got: list[Array]) -> list[Array | None]:
        """Stated by a built-in reference, whoever judges, and otherwise measured."""
        op = self.op
        if is_exact(op):
            scales: list[Array | None] = []
        elif op.schema.reference is None and has_reference(op):
            scales = magnitudes(op, arguments) or []
            # A foreign judge keeps the wider bound: its own errors are not the tested code's.
            if self.foreign and self.judge.name == "reference" and any(map(_is_half, got)):
                with adding(Adding.EXACTLY):
                    of_terms = magnitudes(op, arguments) or []
                scales = list(map(_summed_in_float32, got, scales, of_terms))
        else:
            from .sensitivity import measured_magnitudes

            evaluate = functools.partial(self._evaluate, self.judge)
            scales = measured_magnitudes(op, evaluate, arguments, evaluate(arguments))
        return scales + [None] * (len(got) - len(scales))

    def _nearest_right_answer(
        self, got: list[Array], expected: list[Array], flushes: bool
    ) -> list[Array]:
        """The judge's answer, but with each element of `got` that is right as well."""
        from . import answers

        def matches(arguments: Arguments) -> Masks:
            others = self._evaluate(self.judge, arguments)
            if _forms(others) != _forms(got):
                return [False] * len(got)
            right = functools.partial(
                right_elements, exact=is_exact(self.op), stepwise=self.foreign
            )
            return list(map(right, got, others, self._magnitudes(arguments, got)))

        evaluate = functools.partial(self._evaluate, self.judge)
        call = answers.Answered(self.op, self.arguments, got, expected, evaluate, matches)
        nearest = expected
        with np.errstate(all="ignore"):
            excuses = [*answers.with_denormals_flushed(call)] if flushes else []
            if self.op.schema.reference:
                excuses += [*answers.lost_infinities(call), *answers.beside_a_step(call)]
            excuses += answers.other_right_answers(call) if self.foreign else []
        for masks in excuses:
            nearest = [np.where(*choice) for choice in zip(masks, got, nearest, strict=True)]
        return nearest


def _is_half(x: Array) -> bool:
    return x.itemsize == 2 and x.dtype.kind not in "iu"


def _summed_in_float32(got: Array, whole: Array | None, of_terms: Array | None) -> Array | None:
    """Foreign code may round each term and each total to 16 bits, but not every partial sum of
    many terms: a bound that allowed for that would pass any answer."""
    if whole is None or of_terms is None or not _is_half(got):
        return whole
    finer = float(np.finfo(np.float32).eps) / float(float_limits(got.dtype).eps)
    overflows = ~(whole < np.finfo(np.float32).max)
    return np.where(overflows, whole, of_terms + finer * whole)


def _is_in_order(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _forms(arrays: list[Array]) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    return [(array.shape, array.dtype) for array in arrays]


def _effects(op: Op, result: Result, arguments: Arguments) -> dict[str, Array]:
    """What a call produced, by name: its results, then the arguments that it wrote."""
    effects = dict(_named_results(op, result))
    for param in op.schema.params:
        if param.mutable:
            for name, tensor in named_tensors(param.name, arguments[param.name]):
                effects.setdefault(name, tensor)
    return effects


def _broken_promises(op: Op, result: Any, used: Arguments, before: Arguments) -> Iterator[str]:
    schema = op.schema
    container = list if schema.returns_list else np.ndarray if len(schema.results) == 1 else tuple
    if not isinstance(result, container):
        yield f"the result is of type {type(result).__name__}, expected {container.__name__}"
        return
    if isinstance(result, tuple) and len(result) != len(schema.results):
        yield f"{len(result)} results, expected {len(schema.results)}"
        return
    for item in flatten(result):
        if not isinstance(item, np.ndarray):
            yield f"the result holds a {type(item).__name__}, expected only ndarrays"
            return

    for param in schema.params:
        if not param.mutable:
            after = named_tensors(param.name, used[param.name])
            for (name, now), (_, then) in zip(
                after, named_tensors("", before[param.name]), strict=True
            ):
                if not same_bits(now, then):
                    yield f"the input {name} was changed"

    inputs = [pair for name, value in used.items() for pair in named_tensors(name, value)]
    written = {param.name for param in schema.params if param.mutable}
    by_name = dict(inputs)
    for name, array in _named_results(op, result):
        if name.partition("[")[0] in written:
            if name not in by_name or not _same_memory(array, by_name[name]):
                yield f"the result {name} is not the argument of that name"
        else:
            for source, tensor in inputs:
                if np.may_share_memory(array, tensor):
                    yield f"the result {name} shares memory with the input {source}"


def _same_memory(a: Array, b: Array) -> bool:
    return a is b or (a.shape == b.shape and same_bits(a, b) and np.may_share_memory(a, b))


def _named_results(op: Op, result: Result) -> list[tuple[str, Array]]:
    if op.schema.returns_list:
        return named_tensors(op.schema.results[0], result)
    return list(zip(op.schema.results, flatten(result), strict=True))
