"""A program's inputs, and the verdict on its results.

The oracle is the reference running the program as it was written. Rounding errors pass from step to
step, and may grow, so a result that differs is held to what `probes` finds that rounding costs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opforge.checker.cases.contents import random_array
from opforge.checker.tensors import as_real, get
from opforge.checker.traits import rounded_between_steps
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array
from opforge.core.binding import bind
from opforge.core.composed import ComposedOp
from opforge.core.errors import OpError
from opforge.core.flow import Flow
from opforge.core.graph import Graph, Step
from opforge.core.schema import RULES_ALONE
from opforge.core.tensor import Tensor
from opforge.runner.backends import Backend
from opforge.runner.backends.base import Prepared
from opforge.runner.backends.reference import has_reference
from opforge.runner.catalog import load_catalog
from opforge.runner.passes.inline import inline

from ..compare import Comparison, compare, default_names, same_bits
from .lockstep import ReferenceOrKernel
from .probed_results import Result, by_drift, by_probes
from .probes import coarsest_eps, probe, rounds
from .undefined import undefined_elements


def random_input(program: Graph, rng: np.random.Generator) -> list[Array]:
    """Seeded data for every input. One that is used as indices is generated in range."""
    bounds = _index_bounds(program)
    arrays = []
    for tensor in program.inputs:
        array = random_array(rng, tensor.shape, tensor.dtype)
        if tensor in bounds and tensor.dtype in dtypes.INTEGERS:
            (low, high), (lowest, highest) = bounds[tensor], dtypes.integer_range(tensor.dtype)
            if (low := max(low, lowest)) < (high := min(high, highest + 1)):
                array = np.asarray(
                    rng.integers(low, high, tensor.shape), NUMPY_DTYPES[tensor.dtype]
                )
        arrays.append(array)
    return arrays


def _index_bounds(program: Graph) -> dict[Tensor, tuple[int, int]]:
    bounds: dict[Tensor, tuple[int, int]] = {}

    def narrow(tensor: Tensor, low: int, high: int) -> None:
        before = bounds.get(tensor, (low, high))
        bounds[tensor] = max(low, before[0]), min(high, before[1])

    for step in reversed(program.steps):
        for source, target in step.plan.copies:
            if target.root in bounds:
                narrow(source.root, *bounds[target.root])
        if step.op.schema.family == "gather" and step.plan.operands["to"].root in bounds:
            narrow(step.plan.operands["from"].root, *bounds[step.plan.operands["to"].root])
        elif step.op.schema.family != "copy" and any(t in bounds for t in step.plan.outputs):
            # What arithmetic makes of them is not known; the smallest have the best chance.
            for tensor in step.reads():
                narrow(tensor, 0, 2)
        if any(tensor.dtype in ("int32", "int64") for tensor in step.reads()):
            for tensor, low, high in demanded_ranges(step):
                narrow(tensor, low, high + 1)
    return bounds


def demanded_ranges(step: Step) -> Iterator[tuple[Tensor, int, int]]:
    """Of the values that the step reads. Both ends are included."""
    for place, (low, high) in step.op.index_bounds(step.arguments).items():
        if isinstance(tensor := get(step.arguments, place), Tensor):
            yield tensor, low, high - 1


def effects(program: Graph, backend: Backend, inputs: Sequence[Array]) -> list[Array]:
    """Of running each step as it stands."""
    return effects_of(functools.partial(backend.run_program, program), program, inputs)


def effects_of(run: Prepared, program: Graph | Flow, inputs: Sequence[Array]) -> list[Array]:
    """The outputs, then the inputs that were written. `inputs` themselves stay as they are."""
    written = set(program.written_inputs())
    used = {t: a.copy() if t in written else a for t, a in zip(program.inputs, inputs, strict=True)}
    outputs = run(list(used.values()))
    return [*outputs, *(array for tensor, array in used.items() if tensor in written)]


def _as_judged(program: Graph) -> Graph:
    """A composed op gives way to its steps, whose roundings and close calls are known. A user's
    reference is the better judge, unless the steps round to 16 bits."""

    def is_opened(step: Step) -> bool:
        op = step.op
        if not isinstance(op, ComposedOp) or op.schema.reference is None:
            return isinstance(op, ComposedOp) and op.schema.family == "compose"
        try:
            half = rounded_between_steps(op, step.arguments)
        except OpError:  # beside `own`, steps may take fewer calls than the kernel
            return False
        return half is not None and all(map(has_reference, op.callees))

    opened = inline(program, is_opened)
    steps = tuple(step for step in opened.steps if step.op.schema.family != RULES_ALONE)
    return program if opened is program else replace(opened, steps=steps)


def _in_parts(program: Graph) -> Graph:
    """With each complex output as `as_real` gives it."""
    parts = {}
    for tensor in (each for each in program.outputs if each.dtype in dtypes.COMPLEX):
        op = load_catalog().op("aten::view_as_real_copy")
        parts[tensor] = Step.of(op, bind(op.schema, (tensor,), {}))
    outputs = (parts[t].plan.outputs[0] if t in parts else t for t in program.outputs)
    return replace(program, steps=(*program.steps, *parts.values()), outputs=tuple(outputs))


def without_reference(program: Graph) -> str | None:
    """Why the reference cannot run it."""
    ops = (step.op for step in _as_judged(program).steps if not has_reference(step.op))
    return next((f"{op.schema.short_name} has no reference" for op in ops), None)


def compare_results(
    program: Graph,
    inputs: Sequence[Array],
    got: Sequence[Array],
    names: Sequence[str] | None = None,
    expected: Sequence[Array] | None = None,
    slack: Mapping[Tensor, Array] | None = None,
) -> Comparison:
    """`got` holds the `effects` of the program, folded or not. They are compared with the
    reference's, or with those `expected` from elsewhere. The latter needs no op to have a
    reference, as our kernels then only show what rounding costs. `slack` is `Backend.slack`, by
    the tensor of levels."""
    program = _as_judged(program)
    if expected is None and (why := without_reference(program)):
        return Comparison(doubt=why)
    right = effects(program, ReferenceOrKernel(), inputs) if expected is None else expected
    if (forms := compare(got, right, values=False, names=names)).failed:
        return forms
    if all(map(same_bits, got, right)):
        return compare(got, right, exact=True, names=names)
    if expected is not None:
        right = effects(program, ReferenceOrKernel(), inputs)
        if (forms := compare(got, right, values=False, names=names)).failed:
            return forms
    names = names or default_names(len(got))
    program, got, right = _in_parts(program), [*map(as_real, got)], [*map(as_real, right)]
    expected = expected and [*map(as_real, expected)]
    with np.errstate(all="ignore"):
        undefined, eps = undefined_elements(program, inputs), coarsest_eps(program)
        saved: Sequence[Array | None] = [None] * len(got) if expected is None else expected
        results = [*map(Result, names, got, right, saved, undefined, eps)]
        return worst(_verdicts(program, inputs, results, slack or {}))


def _verdicts(
    program: Graph,
    inputs: Sequence[Array],
    results: Sequence[Result],
    slack: Mapping[Tensor, Array],
) -> list[Comparison]:
    """Each way costs more than the last, and is tried only on the results that need it."""
    verdicts = [result.exactly() for result in results]

    def unsettled(is_open: Callable[[Comparison], bool]) -> list[int]:
        may_move = (at for at, result in enumerate(results) if result.eps or not result.is_float)
        return [at for at in may_move if is_open(verdicts[at])]

    if program.constants:
        steps = sum(map(rounds, program.steps))
        for at in unsettled(lambda verdict: verdict.failed):
            if results[at].is_float and results[at].eps <= np.finfo(np.float32).eps:
                verdicts[at] = by_drift(results[at], steps)
    if remaining := unsettled(lambda verdict: not verdict.ok):
        probed, has_close_calls = probe(program, inputs, tip=False, slack=slack)
        for at in remaining:
            verdicts[at] = by_probes(results[at], probed[at])
        if has_close_calls and (remaining := unsettled(lambda verdict: verdict.failed)):
            probed, _ = probe(program, inputs, tip=True, slack=slack)
            for at in remaining:
                verdicts[at] = by_probes(results[at], probed[at])
    return verdicts


def worst(verdicts: Sequence[Comparison]) -> Comparison:
    if wrong := [verdict for verdict in verdicts if verdict.failed]:
        return wrong[0]
    doubt = next((verdict.doubt for verdict in verdicts if verdict.doubt), None)
    return replace(max(verdicts, key=lambda verdict: verdict.largest_error), doubt=doubt)
