"""Looks at all that one run of the kernel did: to its inputs, and in its results."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array, describe, finfo

from ..adapters.numpy_tensors import Placed
from ..adapters.traced_arrays import is_inexact
from ..findings import Finding, Status
from ..verdict.compare import Comparison, compare, same_bits
from . import trees
from .calls import Call
from .judging import Judge
from .oracle import Expected, Oracle, Results
from .outcomes import Fault, Outcome, Traits
from .sides import Answer, Pair, array_of

_RANDOM = "the reference is random, and the kernel draws other numbers from the same seed"


class Inspection:
    def __init__(
        self,
        pair: Pair,
        call: Call,
        placed: Mapping[str, Placed],
        answer: Answer,
        expected: Expected,
    ) -> None:
        self._pair, self._call, self._answer, self._expected = pair, call, answer, expected
        self._after = {name: each.read() for name, each in placed.items()}
        may_change = expected.written | pair.mutable
        self._read_only = {name: x for name, x in placed.items() if name not in may_change}

    def outcome(self, oracle: Oracle, traits: Traits) -> Outcome:
        found = self._of_structure() or self._of_inputs() or self._of_aliases()
        return found or self._of_values(Judge(oracle, self._call, self._expected, traits), traits)

    def _is_unchanged(self, name: str) -> bool:
        return same_bits(self._after[name], self._call.tensors[name].values)

    def _of_structure(self) -> Outcome | None:
        ours, theirs = self._answer, self._expected.answer
        if theirs.result is None:  # it works in place, and the kernel may return its argument too
            return None
        if ours.arrays.keys() != theirs.arrays.keys() or ours.leaves.keys() != theirs.leaves.keys():
            text = f"the kernel returns {trees.outline(ours.result)}, but the reference returns "
            return Outcome.wrong(Fault.STRUCTURE, text + trees.outline(theirs.result))
        for name, value in theirs.leaves.items():
            if isinstance(value, str | None) and ours.leaves[name] != value:
                text = f"{name} is {ours.leaves[name]!r}, expected {value!r}"
                return Outcome.wrong(Fault.VALUES, text, name)
        return None

    def _of_inputs(self) -> Outcome | None:
        for name, placed in self._read_only.items():
            if not self._is_unchanged(name) or placed.is_reshaped():
                text = f"the kernel changed {name}, which the reference leaves as it is"
                return Outcome.wrong(Fault.CHANGED, text, name)
        return None

    def _of_aliases(self) -> Outcome | None:
        if self._expected.aliases or self._call.is_degenerate:
            return None
        arrays = self._answer.arrays
        results = [name for name in arrays if arrays[name].size and not name.endswith(".grad")]
        for name, placed in self._read_only.items():
            for result in results:
                if placed.holds(self._answer.leaves[result]):
                    text = f"{result} shares its memory with {name}, where the reference's is new"
                    return Outcome.wrong(Fault.ALIAS, text, name)
        return None

    def _of_values(self, judge: Judge, traits: Traits) -> Outcome:
        passed = []
        for name, theirs in self._expected.results.items():
            ours = self._result(name, theirs)
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                text = f"{name} is {describe(ours)}, expected {describe(theirs)}"
                return Outcome.wrong(Fault.VALUES, text, name)
            comparison = self._compared(judge, name, ours, theirs)
            if comparison.failed and traits.is_random:
                return Outcome.of(Status.INCONCLUSIVE, _RANDOM)
            if comparison.failed:
                return _wrong_values(name, comparison, theirs)
            passed += [comparison] * bool(theirs.size)
        if not passed:
            return Outcome.of(Status.UNCHECKED, "the results are empty")
        if doubt := next((each.doubt for each in passed if each.doubt), None):
            return Outcome.of(Status.INCONCLUSIVE, doubt)
        worst = max(passed, key=lambda each: each.largest_error)
        return Outcome(Finding(Status.PASSED), error=worst.largest_error, allowed=worst.allowed)

    def _result(self, name: str, theirs: Array) -> Array:
        if name in self._expected.written:
            return self._after[name]
        ours, sides = self._answer.arrays[name], (self._answer, self._expected.answer)
        # Python's numbers have no dtype to be wrong.
        is_number = any(type(side.leaves[name]) in (int, float, complex) for side in sides)
        is_alike = is_number and is_inexact(ours) == is_inexact(theirs)
        return ours.astype(theirs.dtype) if is_alike else ours

    def _compared(self, judge: Judge, name: str, ours: Array, theirs: Array) -> Comparison:
        rtol, atol = self._pair.rtol, self._pair.atol
        if rtol is None and atol is None:
            comparison = judge.verdict(name, ours)
        else:
            comparison = compare([ours], [theirs], rtol=rtol, atol=atol, names=[name])
        if comparison.failed and name in self._expected.written and self._is_unchanged(name):
            problem = f"the reference writes to {name}, but the kernel leaves it as it is"
            return replace(comparison, problem=problem, reason=None)
        return comparison


def own_results(answer: Answer, placed: Mapping[str, Placed]) -> Results:
    """Those that are no view of an input."""
    views = {name for name, x in answer.leaves.items() for p in placed.values() if p.holds(x)}
    return {name: array for name, array in answer.arrays.items() if name not in views}


def changed(arrays: Results, leaves: Mapping[str, Any]) -> str | None:
    """The first result that does not have these bits."""
    for name, values in arrays.items():
        if (now := array_of(leaves.get(name))) is None or not same_bits(values, now):
            return name
    return None


def _wrong_values(name: str, comparison: Comparison, expected: Array) -> Outcome:
    """With tolerances at which a plain comparison with the reference fails too."""
    text = "; ".join(filter(None, [comparison.problem, comparison.reason]))
    outcome = Outcome.wrong(Fault.VALUES, text, name)
    if not is_inexact(expected):
        return replace(outcome, tolerances=(0, 0))
    if not np.isfinite(error := comparison.largest_error):
        return outcome
    sizes = np.abs(expected.astype(np.complex128))
    largest = float(np.max(sizes, where=np.isfinite(sizes), initial=0))
    rtol = min(16 * float(finfo(expected.dtype).eps), error / 4 / largest if largest else 0)
    return replace(outcome, tolerances=(rtol, error / 4), error=error, allowed=comparison.allowed)
