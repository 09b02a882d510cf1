"""What rounding costs a program, by Monte Carlo arithmetic.

One run keeps every float in float64: the centre. The others, the probes, round each step's result
to its dtype at random, with the noise of a correct float32 kernel. A result that needs no rounding
gets none, so masks stay as they are. Equal values round alike, so ties stay ties.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from opforge.checker.traits import is_exact
from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, finfo
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.op import OpDef
from opforge.core.schema import Kind
from opforge.core.tensor import Tensor
from opforge.runner.backends.reference import has_reference, stated_error_scales
from opforge.runner.references.ties import nudged

from ..bounds import rounding_error, spacing, working_limits
from .close_calls import RANKING_OPS, Ranking, is_decision, tips_by_itself
from .lockstep import Lockstep, Operands, compared_tensors, evaluate, made_by, same_values, widened
from .spread import allowed_errors, finite_part

FEWEST, MOST = 4, 16  # probes
_BUDGET = 2e8  # elements for all probes together
_STEP_COST = 2e4  # in elements
_FLOAT64 = np.dtype(np.float64)
_SELECTING_OPS = {"amax", "amin", "max", "min", "max.dim", "min.dim"}


@dataclass(frozen=True)
class Probed:
    """One result of the program."""

    centre: Array  # float64 if the result is a float
    probes: Sequence[Array]
    ranking: Ranking | None  # if it holds the indices of an argmax, topk or the like
    has_order: bool  # whether an integer between two right ones is right too, as for a count


def probe(
    program: Graph,
    inputs: Sequence[Array],
    *,
    tip: bool,
    slack: Mapping[Tensor, Array] | None = None,
) -> tuple[list[Probed], bool]:
    """And whether any decision was a close call. With `tip`, the probes take both sides of each.
    `slack` is a further error in the floats that each of those tensors is decided from."""
    runs = _Runs(program, inputs, tip, slack or {})
    for step in runs.steps():
        runs.advance(step)
    return [runs.outcome(tensor) for tensor in compared_tensors(program)], runs.has_close_calls


def rounds(step: Step) -> bool:
    made = [t for t in made_by(step) if t.dtype in dtypes.FLOATS]
    if is_exact(step.op) or step.op.schema.short_name in _SELECTING_OPS:
        read = [t.dtype for t in step.reads() if t.dtype in dtypes.FLOATS]
        return any(t.dtype != old and _eps(t.dtype) > _eps(old) for t in made for old in read)
    return bool(made)


def coarsest_eps(program: Graph) -> list[float]:
    """For each result, the eps of the narrowest dtype that was rounded to on the way, or 0."""
    found: dict[Tensor, float] = {}
    for step in program.steps:
        made = made_by(step)
        own = [_eps(t.dtype) for t in made if t.dtype in dtypes.FLOATS] if rounds(step) else []
        found |= dict.fromkeys(made, max([0, *own, *(found.get(t, 0) for t in step.reads())]))
    return [found.get(tensor, 0) for tensor in compared_tensors(program)]


def _eps(dtype: str) -> float:
    return float(finfo(NUMPY_DTYPES[dtype]).eps)


class _Runs(Lockstep):
    """Run 0 is the centre."""

    def __init__(
        self, program: Graph, inputs: Sequence[Array], tip: bool, slack: Mapping[Tensor, Array]
    ) -> None:
        super().__init__(program, inputs)
        self._slack = slack
        work = sum(_STEP_COST + sum(t.numel for t in s.reads()) for s in program.steps)
        self._count = min(max(int(_BUDGET / max(work, 1)) // 2 * 2, FEWEST), MOST)
        self._tip, self.has_close_calls = tip, False
        self._rng = np.random.default_rng(0)
        self._used = {*program.outputs, *(t for step in program.steps for t in step.reads())}
        self._rankings: dict[Tensor, Ranking] = {}
        self._unordered: set[Tensor] = set()

    def outcome(self, tensor: Tensor) -> Probed:
        centre, *probes = self.values[tensor]
        ranking, has_order = self._rankings.get(tensor), tensor not in self._unordered
        return Probed(widened(centre), probes or [centre], ranking, has_order)

    def advance(self, step: Step) -> None:
        differs = any(map(self.differs, step.reads()))
        decides = is_decision(step, self._used)
        if rounds(step) and not decides and (differs or not is_exact(step.op)):
            runs = self._rounded_runs(step, differs)
        elif not differs and not tips_by_itself(step):
            runs = [evaluate(step, self.operands(step, 0))]
        else:
            runs = self._each_run(lambda run: self._unrounded(step, run, decides))
            if decides and self._tip:
                runs = self._tipped(step, runs)
            elif decides and not self.has_close_calls:
                pairs = zip(chain(*runs), chain(*self._tipped(step, runs)), strict=True)
                self.has_close_calls = not all(same_values(*pair) for pair in pairs)
        self._follow_indices(step, runs[0], decides)
        self.store(step, runs)

    def _each_run(self, evaluation: Callable[[int], list[Array]]) -> list[list[Array]]:
        """A run that rounding made invalid, as with an index out of range, goes on as another."""
        runs: list[list[Array] | None] = []
        for run in range(1 + self._count):
            try:
                runs.append(evaluation(run))
            except OpError:
                if run == self._count and not any(runs):
                    raise
                runs.append(None)
        valid = next(run for run in runs if run is not None)
        return [run or valid for run in runs]

    def _unrounded(self, step: Step, run: int, decides: bool) -> list[Array]:
        """A comparison converts a number to its tensor's dtype, so the centre rounds before one."""
        if run == 0 and (not decides or step.op.schema.short_name in RANKING_OPS):
            return _in_float64(step, self.operands(step, 0))[0]
        return evaluate(step, _narrowed(self.operands(step, run)))

    def _rounded_runs(self, step: Step, differs: bool) -> list[list[Array]]:
        shared = {t: widened(self.values[t][0]) for t in step.reads() if not self.differs(t)}
        centre, is_precise = _in_float64(step, self.operands(step, 0) | shared)
        scales = _error_scales(step, self.operands(step, 1), centre)
        may_be_exact = is_precise and (step.op.schema.family == "map" or is_exact(step.op))

        def rounded(run: int) -> list[Array]:
            if run == 0:
                return centre
            exact = _in_float64(step, self.operands(step, run) | shared)[0] if differs else centre
            return [
                _round_at_random(x, NUMPY_DTYPES[t.dtype], scale, may_be_exact, self._rng)
                if t.dtype in dtypes.FLOATS
                else x
                for t, x, scale in zip(made_by(step), exact, scales, strict=True)
            ]

        return self._each_run(rounded)

    def _allowed(self, tensor: Tensor) -> Array:
        centre, *probes = self.values[tensor]
        if not probes:
            return np.zeros(centre.shape)
        return allowed_errors(widened(centre), probes, NUMPY_DTYPES[tensor.dtype])

    def _tipped(self, step: Step, runs: list[list[Array]]) -> list[list[Array]]:
        """Each probe decides on operands moved by up to their allowed error, and pairs of probes
        move them in opposite directions. The first pair goes all the way."""
        runs = [*runs]
        slack = self._slack.get(made_by(step)[0], np.zeros(()))
        floats = (tensor for tensor in step.reads() if tensor.dtype in dtypes.FLOATS)
        unsure = [tensor for tensor in floats if self.differs(tensor) or slack.any()]
        allowed = {tensor: self._allowed(tensor) + slack for tensor in unsure}
        has_indices = any(t.dtype not in dtypes.FLOATS for t in made_by(step))
        for pair in range(self._count // 2):
            shifts = {t: allowed[t] * self._rng.uniform(-1, 1, t.shape) for t in unsure}
            if pair == 0 and step.op.schema.family in ("map", "copy"):
                shifts = {t: allowed[t] * (-1) ** at for at, t in enumerate(unsure)}
            for run, sign in ((2 * pair + 1, 1), (2 * pair + 2, -1)):
                moved = {t: self.values[t][0] + sign * shift for t, shift in shifts.items()}
                try:
                    with nudged(sign):
                        tipped = evaluate(step, _narrowed(self.operands(step, run) | moved))
                except OpError:
                    continue
                runs[run] = [
                    old if has_indices and t.dtype in dtypes.FLOATS else new
                    for t, old, new in zip(made_by(step), runs[run], tipped, strict=True)
                ]
        return runs

    def _follow_indices(self, step: Step, centre: Sequence[Array], decides: bool) -> None:
        made, read = made_by(step), step.reads()
        moved = self._rankings.get(read[0]) if len(read) == 1 else None
        for tensor in made:
            self._rankings.pop(tensor, None)
        makes_indices = decides and step.op.schema.family not in ("map", "copy")
        if self._unordered.intersection(read) or (makes_indices and made[-1].dtype == "int64"):
            self._unordered.update(made)
        if decides and step.op.schema.short_name in RANKING_OPS:
            scores = widened(self.values[read[0]][0])
            self._rankings[made[-1]] = Ranking.of(step, scores, self._allowed(read[0]), centre[-1])
        elif moved:
            self._rankings |= moved.after(step)


def _narrowed(operands: Operands) -> Operands:
    return {t: np.asarray(x).astype(NUMPY_DTYPES[t.dtype], copy=False) for t, x in operands.items()}


def _in_float64(step: Step, operands: Operands) -> tuple[list[Array], bool]:
    """And whether it was: an op that takes no float64 runs as it is written."""
    floats = [t.dtype in dtypes.FLOATS for t in made_by(step)]
    asked = {
        param.name: _FLOAT64
        for param in step.op.schema.params
        if param.kind is Kind.DTYPE and all(floats)
    }
    try:
        wide = replace(step, arguments=step.arguments | asked)
        results = evaluate(wide, {tensor: widened(x) for tensor, x in operands.items()})
        is_precise = all(x.dtype == _FLOAT64 for x, f in zip(results, floats, strict=True) if f)
    except (OpError, Unsupported):
        results, is_precise = evaluate(step, _narrowed(operands)), False
    return [widened(result) for result in results], is_precise


def _error_scales(step: Step, operands: Operands, results: Sequence[Array]) -> list[Array | float]:
    """For each result, the size of what was summed or cancelled to make it."""
    if is_exact(step.op):
        return [0.0] * len(results)
    if not _states_error_scales(step.op):
        # A user's formula may add up terms like its results, or cancel against a constant.
        sizes = [np.abs(finite_part(x.astype(_FLOAT64))) for x in results]
        return [max(1.0, float(np.median(size))) if size.size else 0.0 for size in sizes]
    stated = stated_error_scales(step.op, step.arguments_from(operands)) or []
    scales: list[Array | float] = [0.0 if s is None else finite_part(s) for s in stated]
    return (scales + [0.0] * len(results))[: len(results)]


def _states_error_scales(op: OpDef) -> bool:
    return op.schema.reference is None and has_reference(op)


def _round_at_random(
    exact: Array,
    dtype: np.dtype[Any],
    scale: Array | float,
    may_be_exact: bool,
    rng: np.random.Generator,
) -> Array:
    size, eps = np.abs(exact), float(working_limits(dtype).eps)
    width = spacing(size, finfo(dtype)) + rounding_error(eps, size, scale)
    moved = np.asarray(exact + width * _hashed(exact, rng)).astype(dtype)
    nearest = exact.astype(dtype)
    stays = ~np.isfinite(moved) | ~np.isfinite(nearest)
    if may_be_exact:  # nothing is wider than float64, so there a short mantissa is the only sign
        stays |= exact == (exact.astype(np.float32) if dtype == _FLOAT64 else nearest)
    return np.where(stays, nearest, moved)


def _hashed(values: Array, rng: np.random.Generator) -> Array:
    """Uniform in [-0.5, 0.5), and equal for equal values."""
    key, first, second = rng.integers(0, 2**64, 3, np.uint64) | np.uint64(1)
    bits = (values.view(np.uint64) ^ key) * first
    bits ^= bits >> np.uint64(32)
    return np.asarray(np.asarray(bits * second).view(np.int64) * 2.0**-64)
