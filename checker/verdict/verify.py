"""One call on a backend, checked against the reference and against what every call promises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core.arrays import NUMPY_DTYPES, Array, Result, flatten
from opforge.runner.backends import get_backend
from opforge.runner.backends.reference import has_reference

from ..guards import Guarded
from ..tensors import map_arguments, named_tensors
from ..traits import rounded_between_steps
from .call_verdict import compare_call
from .compare import Comparison, same_bits
from .oracle import Oracle, effects, named_results

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef
    from opforge.runner.backends import Backend

    from ..implementation import Dispute

_KEEPING_DENORMALS = ("cpu", "portable", "reference")


@dataclass(frozen=True)
class Verdict:
    result: Result
    arguments: Arguments  # as the backend left them
    comparison: Comparison | None  # None: there is no oracle, and no promise was broken
    disputes: tuple[Dispute, ...] = ()


def verify(
    op: OpDef,
    arguments: Arguments,
    backend: Backend,
    *,
    against: Backend | None = None,
    external: bool = False,
) -> Verdict:
    """Leaves the caller's arguments as they were. The backend's refusals propagate.

    The oracle is the reference unless another is given. `external` says that either side is someone
    else's code, which may give any right answer, and may round 16-bit floats after each step.
    """
    guarded = Guarded(op, arguments)
    used = guarded.arguments
    spare = map_arguments(np.copy, arguments)
    watch = getattr(backend, "guarding", None)  # for memory that the backend makes itself
    with watch() if watch else contextlib.nullcontext([]) as damage:
        result = backend.run(op, used)
    problems = [*damage, *guarded.damage(), *_broken_promises(op, result, used, spare)]
    if problems:
        return Verdict(result, used, Comparison(problems[0], np.inf))
    if against is None and not has_reference(op):
        return Verdict(result, used, None)
    half = rounded_between_steps(op, spare) if backend.runs_as_steps(op) else None
    between_steps = NUMPY_DTYPES[half] if half else None
    oracle = Oracle(op, against or get_backend("reference"), external, between_steps=between_steps)
    sides = {backend.name, oracle.backend.name}
    flushes = external or not sides.issubset(_KEEPING_DENORMALS)
    verdict = compare_call(oracle, spare, effects(op, result, used), flushes, "stablehlo" in sides)
    return Verdict(result, used, verdict.comparison, verdict.disputes)


def _broken_promises(op: OpDef, result: Any, used: Arguments, before: Arguments) -> Iterator[str]:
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
    for name, array in named_results(op, result):
        if name.partition("[")[0] in written:
            if name not in by_name or not _same_memory(array, by_name[name]):
                yield f"the result {name} is not the argument of that name"
        else:
            for source, tensor in inputs:
                if np.may_share_memory(array, tensor):
                    yield f"the result {name} shares memory with the input {source}"


def _same_memory(a: Array, b: Array) -> bool:
    return a is b or (a.shape == b.shape and same_bits(a, b) and np.may_share_memory(a, b))
