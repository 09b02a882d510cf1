"""The verdict on a quantized program that a backend rounds in fixed point.

One level that goes the other way at a tie moves many in later layers, until the outputs differ by
as much as quantization itself costs. A bound on the outputs alone would then hide real faults. So
the backend also gives every tensor of levels, and each is judged from the backend's earlier ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opforge.core.arrays import Array
from opforge.core.graph import Graph, Step
from opforge.core.schema import RULES_ALONE
from opforge.core.tensor import Tensor
from opforge.runner.backends import Backend
from opforge.runner.passes.fold import fold
from opforge.runner.passes.inline import catalog_of
from opforge.runner.passes.quantizers import Quantizer, quantizer
from opforge.runner.runnable import runner_of

from ..compare import Comparison, compare
from .lockstep import Lockstep, evaluate, made_by
from .probes import probe
from .results import compare_results, effects_of
from .spread import allowed_errors
from .undefined import undefined_elements

_QUOTIENT = 4 * float(np.finfo(np.float32).eps)  # as for a single quantizing op


def compare_run(
    program: Graph,
    inputs: Sequence[Array],
    got: Sequence[Array],
    names: Sequence[str] | None,
    backend: Backend,
    is_plain: bool = False,
    expected: Sequence[Array] | None = None,
) -> Comparison:
    """`compare_results`, for what that backend gave. `is_plain` says that nothing was folded."""
    watch = _Watch.of(program, backend, is_plain) if backend.has_fixed_point else None
    if watch is None:
        return compare_results(program, inputs, got, names, expected)
    if expected is not None:  # whose levels are not known
        return compare_results(watch.program, inputs, got, names, expected, watch.slack)
    arrays = effects_of(runner_of(watch.run, backend, is_plain), watch.run, inputs)
    levels = dict(zip(watch.slack, arrays, strict=False))
    # The same program, with the backend's levels as inputs in place of the steps that make them.
    steps = tuple(step for step in watch.program.steps if levels.keys().isdisjoint(made_by(step)))
    cut = replace(watch.program, inputs=(*program.inputs, *levels), steps=steps)
    cut_inputs = [*inputs, *levels.values()]
    followed = _followed(watch, inputs, levels, cut, cut_inputs)
    if followed.failed:
        return followed
    rest = compare_results(_only(cut, cut.outputs), cut_inputs, got, names)
    return replace(rest, doubt=rest.doubt or followed.doubt, method=followed.method)


@dataclass(frozen=True)
class _Watch:
    program: Graph  # with the steps that the backend sees
    run: Graph  # whose outputs are the levels
    slack: Mapping[Tensor, Array]  # for each of those, in order

    @staticmethod
    def of(program: Graph, backend: Backend, is_plain: bool) -> _Watch | None:
        program = backend.inlined(program)
        written = program.written()
        found = filter(None, map(quantizer, program.steps))
        if not (levels := tuple(each.out for each in found if each.out not in written)):
            return None
        run = replace(program, outputs=levels)
        run = run if is_plain else fold(run, catalog_of(run))[0]
        slack = dict(zip(levels, backend.slack(run), strict=True))
        if not any(each.any() for each in slack.values()):
            return None
        steps = tuple(step for step in program.steps if step.op.schema.family != RULES_ALONE)
        return _Watch(replace(program, steps=steps), run, slack)


def _followed(
    watch: _Watch,
    inputs: Sequence[Array],
    levels: Mapping[Tensor, Array],
    cut: Graph,
    cut_inputs: Sequence[Array],
) -> Comparison:
    """The first levels that are wrong, if any."""
    run, doubt, moved = Lockstep(watch.program, inputs), None, 0
    for step in run.steps():
        operands = run.operands(step, 0)
        results = evaluate(step, operands)
        if (found := quantizer(step)) and found.out in levels:
            got, right, x = levels[found.out], results[0], operands[found.source]
            moved += np.count_nonzero(got != right)
            slack = watch.slack[found.out]
            low, high = (got, got) if np.array_equal(got, right) else _reach(step, found, x, slack)
            if not ((low <= got) & (got <= high)).all():
                # Float steps may lie between these levels and the last, with errors of their own.
                error, undefined = _float_error(_only(cut, [found.source]), cut_inputs, x)
                low, high = _reach(step, found, x, slack + error)
                is_right = (low <= got) & (got <= high) | undefined
                if not is_right.all():
                    return _wrong(step, found, np.where(is_right, right, got), right)
                if np.mean(low < high) > 0.5:
                    doubt = f"rounding moves most of {found.out.name or 'the levels'} by a step"
            results = [got]
        run.store(step, [results])
    count = sum(array.size for array in levels.values())
    return Comparison(doubt=doubt, method=f"level by level: {moved:,} of {count:,} beside a tie")


def _reach(step: Step, found: Quantizer, x: Array, error: Array) -> tuple[Array, Array]:
    """The lowest and the highest level of floats within that error of x."""
    with np.errstate(all="ignore"):
        error = np.where(np.isfinite(x), error + _QUOTIENT * np.abs(x, dtype=np.float64), 0)
        ends = [np.asarray(x + sign * error, np.float32) for sign in (-1, 1)]
    low, high = (evaluate(step, {found.source: end})[0] for end in ends)
    return low, high


def _float_error(program: Graph, inputs: Sequence[Array], x: Array) -> tuple[Array, Array]:
    """How far a correct kernel may be from `x`, the first output, and where that is undefined."""
    with np.errstate(all="ignore"):
        probed = probe(program, inputs, tip=True)[0][0]
        error = allowed_errors(probed.centre, [x, *probed.probes], x.dtype)
        undefined = undefined_elements(program, inputs)[0]
        error = error + np.nan_to_num(np.abs(x - probed.centre), posinf=0)
    return error, np.zeros((), bool) if undefined is None else undefined


def _wrong(step: Step, found: Quantizer, got: Array, right: Array) -> Comparison:
    comparison = compare([got], [right], exact=True, names=[found.out.name or "levels"])
    place = step.location or step.module
    where = f"the levels of {found.source.name or 'a step'}" + (f" in {place}" if place else "")
    return replace(comparison, problem=f"{where} are off, and not at a tie: {comparison.problem}")


def _only(program: Graph, outputs: Sequence[Tensor]) -> Graph:
    """Without the steps that those outputs and the writes in place do not need."""
    needed, steps = set(outputs), []
    for step in reversed(program.steps):
        if step.writes() or not needed.isdisjoint(step.plan.outputs):
            needed.update(step.reads())
            steps.append(step)
    return replace(program, steps=tuple(reversed(steps)), outputs=tuple(outputs))
