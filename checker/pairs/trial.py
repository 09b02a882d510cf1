"""The worker's side: makes one call of the kernel, and looks at all that it did."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array, describe, finfo
from opforge.core.errors import BadInput, Unsupported

from ..adapters.numpy_tensors import Allocations, Placed
from ..adapters.traced_arrays import is_inexact
from ..adapters.triton_interpreter import interpreting, uses_triton
from ..findings import Finding, Status
from ..verdict.compare import Comparison, compare, same_bits
from . import modules, trees
from .calls import Call
from .judging import Judge
from .oracle import Expected, Oracle, Refusal, Results
from .outcomes import Fault, Outcome, Reaction, Traits
from .sides import Answer, Pair, array_of, copied, keeping_buffers, run, state_of
from .timing import turn_of

KERNEL, REFERENCE = "kernel", "reference"
_NO_GPU = ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")


class _Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Trial:
    """Its public methods are the requests. `tell` hears which side is about to run."""

    def __init__(self, pair: Pair, tell: Callable[[str], None]) -> None:
        self._pair, self._tell = pair, tell
        self._originals = copied(pair.kernel.function), copied(pair.reference.function)
        self._use(*map(copied, self._originals))
        self._is_guarding, self._has_run = True, False
        self._is_triton = uses_triton(pair.kernel.function)

    def _use(self, kernel: Any, reference: Any) -> None:
        self._kernel, self._reference = kernel, reference
        self._shared = modules.shared_parameters(kernel, reference)
        self._oracle = Oracle(self._pair, reference, self._shared)

    @contextlib.contextmanager
    def _set_up(self, traits: Traits) -> Iterator[None]:
        if traits.evaluates and self._reference.training:
            for module in (*self._originals, self._kernel):
                module.eval()
            self._oracle.evaluate()
        with (
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
            self._interpreting(False),
        ):
            self._tell(REFERENCE)
            yield

    def traits(self, example: Call) -> Traits:
        try:
            with self._set_up(Traits()):
                traits = self._oracle.traits(example)
            if traits.is_random and modules.can_evaluate(self._kernel, self._reference):
                with self._set_up(Traits(evaluates=True)):
                    traits = replace(self._oracle.traits(example), evaluates=True)
        except Refusal as refusal:
            raise BadInput(f"the reference raises on the example ({example}): {refusal}") from None
        plain = modules.plain_parameters(*self._originals)
        return replace(traits, plain_parameters=plain, remark=modules.difference(*self._originals))

    def reaction(self, call: Call, traits: Traits) -> Reaction | None:
        with self._set_up(traits):
            return self._oracle.reaction(call, traits)

    def attempt(self, call: Call, traits: Traits) -> Outcome:
        start = time.process_time()
        with self._set_up(traits), self._with_parameters(call):
            try:
                outcome = self._attempt(call, traits)
            except Refusal as refusal:
                outcome = Outcome.of(Status.SKIPPED, str(refusal))
            except _Ended as ended:
                outcome = ended.outcome
        # After a failed launch, CUDA refuses all further work.
        is_spoiled = outcome.fault is Fault.STRAY_WRITE or "CUDA error" in outcome.finding.text
        return replace(outcome, seconds=time.process_time() - start, is_spoiled=is_spoiled)

    def turn(self, call: Call, traits: Traits, threads: int | None) -> tuple[float, float]:
        """The kernel's seconds, and the reference's."""
        pair, written = self._pair, traits.written | self._pair.mutable
        if threads:
            sys.modules["torch"].set_num_threads(threads)
        with self._set_up(traits):
            theirs = turn_of(pair, self._reference, call, written)
            with self._interpreting(as_on_gpu=self._is_guarding):
                return turn_of(pair, self._kernel, call, written), theirs

    def _interpreting(self, as_on_gpu: bool) -> contextlib.AbstractContextManager[None]:
        if self._pair.kind.device != "cpu":
            return contextlib.nullcontext()
        return interpreting(as_on_gpu and self._is_triton)

    @contextlib.contextmanager
    def _with_parameters(self, call: Call) -> Iterator[None]:
        if not call.parameters:
            yield
            return
        usual = self._kernel, self._reference
        self._use(*(modules.with_values(each, call.parameters) for each in self._originals))
        try:
            yield
        finally:
            self._use(*usual)

    def _attempt(self, call: Call, traits: Traits) -> Outcome:
        expected = self._oracle.expected(call, traits)
        self._tell(KERNEL)
        if call.earlier:
            with contextlib.suppress(_Ended):
                self._run(call.earlier, self._placed(call.earlier), traits)
        placed, before = self._placed(call.primer()), None
        if call.primed:
            with contextlib.suppress(_Ended):
                before = self._run(call, placed, traits)
            for name in {*call.primed, *expected.written, *self._pair.mutable}:
                placed[name].write(call.tensors[name].values)
        answer = self._run(call, placed, traits)
        after = {name: each.read() for name, each in placed.items()}
        _require_structure(answer, expected)
        self._require_inputs(call, placed, after, answer, expected)
        self._tell(REFERENCE)
        outcome = self._judged(call, answer, after, expected, traits)
        if outcome.finding.failed:
            return outcome
        if before and (lost := _changed(_own_results(before, placed), before.leaves)):
            text = f"the next call overwrote {lost}, which an earlier call had returned"
            return Outcome.wrong(Fault.OVERWRITTEN, text, lost)
        if call.repeats and traits.is_steady and not traits.is_random:
            self._tell(KERNEL)
            again = self._run(call, self._placed(call), traits)
            if other := _changed(answer.arrays, again.leaves):
                text = f"{other} differs between two runs on the same inputs"
                return Outcome.wrong(Fault.UNSTEADY, text, other)
        return outcome

    def _placed(self, call: Call) -> dict[str, Placed]:
        kind = self._pair.kind
        return {
            name: kind.placed(held.strided(), held.offset) for name, held in call.tensors.items()
        }

    def _run(self, call: Call, placed: dict[str, Placed], traits: Traits) -> Answer:
        try:
            answer, made = self._run_guarded_if_possible(call, placed, traits)
        except (NotImplementedError, Unsupported) as error:
            words = self._pair.kernel.describe(error)
            raise _Ended(Outcome.of(Status.UNSUPPORTED, words)) from error
        except (Exception, SystemExit) as error:
            words = self._pair.kernel.describe(error)
            if call.may_refuse or any(cause in words for cause in _NO_GPU):
                raise _Ended(Outcome.of(Status.UNSUPPORTED, words)) from error
            raise _Ended(
                Outcome(Finding(Status.REFUSED, f"raised {words}"), Fault.RAISED)
            ) from error
        answer.arrays  # noqa: B018  (copied now, before another call can change them)
        for name, each in placed.items():
            if where := each.damage():
                raise _Ended(
                    Outcome.wrong(Fault.STRAY_WRITE, f"memory {where} {name} was written", name)
                )
        for what, damage in made:
            if where := damage():
                text = f"memory {where} a {what} that the kernel allocated was written"
                raise _Ended(Outcome.wrong(Fault.STRAY_WRITE, text))
        return answer

    def _run_guarded_if_possible(
        self, call: Call, placed: dict[str, Placed], traits: Traits
    ) -> tuple[Answer, Allocations]:
        """Some code cannot run while its allocations are watched. The first call finds that out."""
        is_first, self._has_run = not self._has_run, True
        try:
            return self._run_once(call, placed, traits, self._is_guarding)
        except Exception as error:
            if not is_first:
                raise
            try:
                self._run_once(call, self._placed(call), traits, False)
            except Exception:
                raise error from None
        self._is_guarding = False
        for name, each in placed.items():
            each.write(call.primer().tensors[name].values)
        return self._run_once(call, placed, traits, False)

    def _run_once(
        self, call: Call, placed: dict[str, Placed], traits: Traits, is_guarding: bool
    ) -> tuple[Answer, Allocations]:
        kind, state = self._pair.kind, state_of(self._kernel) if call.gradients else {}
        tensors = {name: each.tensor for name, each in placed.items()}
        parameters = {name: state[name] for name in self._shared if name in state}
        if traits.is_random:
            kind.seed(0)
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping_buffers(self._kernel, state_of(self._reference)))
            made = stack.enter_context(kind.guarding()) if is_guarding else []
            stack.enter_context(self._interpreting(as_on_gpu=is_guarding))
            return run(self._kernel, self._pair, call, tensors, parameters), made

    def _require_inputs(
        self,
        call: Call,
        placed: dict[str, Placed],
        after: dict[str, Array],
        answer: Answer,
        expected: Expected,
    ) -> None:
        for name in placed.keys() - expected.written - self._pair.mutable:
            if not same_bits(after[name], call.tensors[name].values) or placed[name].is_reshaped():
                text = f"the kernel changed {name}, which the reference leaves as it is"
                raise _Ended(Outcome.wrong(Fault.CHANGED, text, name))
        is_exempt = expected.aliases or call.is_degenerate
        for name in () if is_exempt else placed.keys() - expected.written - self._pair.mutable:
            for result, value in answer.leaves.items():
                if (
                    not result.endswith(".grad")
                    and placed[name].holds(value)
                    and answer.arrays[result].size
                ):
                    text = f"{result} shares its memory with {name}, where the reference's is new"
                    raise _Ended(Outcome.wrong(Fault.ALIAS, text, name))

    def _judged(
        self, call: Call, answer: Answer, after: Results, expected: Expected, traits: Traits
    ) -> Outcome:
        got = answer.arrays | {name: after[name] for name in expected.written}
        # Python's numbers have no dtype to be wrong.
        leaves = [*answer.leaves.items(), *expected.answer.leaves.items()]
        numbers = {name for name, value in leaves if type(value) in (int, float, complex)}
        judge, pair, passed = Judge(self._oracle, call, expected, traits), self._pair, []
        for name, theirs in expected.results.items():
            ours = got[name]
            if name in numbers and is_inexact(ours) == is_inexact(theirs):
                ours = ours.astype(theirs.dtype)
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                text = f"{name} is {describe(ours)}, expected {describe(theirs)}"
                return Outcome.wrong(Fault.VALUES, text, name)
            if pair.rtol is None and pair.atol is None:
                comparison = judge.verdict(name, ours)
            else:
                comparison = compare([ours], [theirs], rtol=pair.rtol, atol=pair.atol, names=[name])
            if comparison.failed and traits.is_random:
                why = (
                    "the reference is random, and the kernel draws other numbers from the same seed"
                )
                return Outcome.of(Status.INCONCLUSIVE, why)
            if comparison.failed:
                return _wrong_values(name, comparison, theirs)
            passed += [comparison] * bool(theirs.size)
        if not passed:
            return Outcome.of(Status.UNCHECKED, "the results are empty")
        if doubt := next((each.doubt for each in passed if each.doubt), None):
            return Outcome.of(Status.INCONCLUSIVE, doubt)
        worst = max(passed, key=lambda each: each.largest_error)
        return Outcome(Finding(Status.PASSED), error=worst.largest_error, allowed=worst.allowed)


def _require_structure(answer: Answer, expected: Expected) -> None:
    ours, theirs = answer, expected.answer
    if ours.arrays.keys() == theirs.arrays.keys() and ours.leaves.keys() == theirs.leaves.keys():
        others = ours.leaves.keys() - ours.arrays.keys()
        plain = (name for name in others if isinstance(theirs.leaves[name], str | None))
        if name := next((n for n in plain if ours.leaves[n] != theirs.leaves[n]), None):
            text = f"{name} is {ours.leaves[name]!r}, expected {theirs.leaves[name]!r}"
            raise _Ended(Outcome.wrong(Fault.VALUES, text, name))
        return
    if theirs.result is None:  # it works in place, and the kernel may return its argument too
        return
    text = f"the kernel returns {trees.outline(ours.result)}, but the reference returns "
    raise _Ended(Outcome.wrong(Fault.STRUCTURE, text + trees.outline(theirs.result)))


def _own_results(answer: Answer, placed: dict[str, Placed]) -> Results:
    """Those that are no view of an input."""
    views = {name for name, x in answer.leaves.items() for p in placed.values() if p.holds(x)}
    return {name: array for name, array in answer.arrays.items() if name not in views}


def _changed(arrays: dict[str, Array], leaves: dict[str, Any]) -> str | None:
    for name, values in arrays.items():
        if (now := array_of(leaves.get(name))) is None or not same_bits(values, now):
            return name
    return None


def _wrong_values(name: str, comparison: Comparison, expected: Array) -> Outcome:
    """With tolerances at which a plain comparison with the reference fails too."""
    text = "; ".join(filter(None, [comparison.problem, comparison.reason]))
    outcome = Outcome.wrong(Fault.VALUES, text, name)
    if not is_inexact(expected) or not np.isfinite(error := comparison.largest_error):
        return outcome
    sizes = np.abs(expected.astype(np.complex128))
    largest = float(np.max(sizes, where=np.isfinite(sizes), initial=0))
    rtol = min(16 * float(finfo(expected.dtype).eps), error / 4 / largest if largest else 0)
    return replace(outcome, tolerances=(rtol, error / 4), error=error, allowed=comparison.allowed)
