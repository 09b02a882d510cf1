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

from opforge.core.errors import BadInput, Unsupported

from ..adapters.numpy_tensors import Allocations, Placed
from ..adapters.triton_interpreter import interpreting, uses_triton
from ..findings import Finding, Status
from . import modules
from .calls import Call
from .inspection import Inspection, changed, own_results
from .oracle import SPOILS_CUDA, Oracle, Refusal
from .outcomes import Ended, Fault, Outcome, Reaction, Traits
from .sides import Answer, Pair, copied, keeping_buffers, run, state_of
from .timing import turn_of

KERNEL, REFERENCE = "kernel", "reference"
_TORCH_HINT = "; it was given NumPy arrays, and on the command line --tensors torch changes that"
_NO_GPU = ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")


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

    def traits(self, example: Call, briefly: bool) -> Traits:
        try:
            with self._set_up(Traits()):
                traits = self._oracle.traits(example, briefly)
            if traits.is_random and modules.can_evaluate(self._kernel, self._reference):
                with self._set_up(Traits(evaluates=True)):
                    traits = replace(self._oracle.traits(example), evaluates=True)
        except Refusal as refusal:
            cause = f"the reference raises on the example ({example}): {refusal}"
            raise BadInput(cause + _TORCH_HINT * self._may_want_torch(str(refusal))) from None
        plain = modules.plain_parameters(*self._originals)
        return replace(traits, plain_parameters=plain, remark=modules.difference(*self._originals))

    def _may_want_torch(self, words: str) -> bool:
        return self._pair.kind.name == "numpy" and "ndarray" in words and "torch" in sys.modules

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
            except Ended as ended:
                outcome = ended.outcome
        is_spoiled = outcome.fault is Fault.STRAY_WRITE or SPOILS_CUDA in outcome.finding.text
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
            with contextlib.suppress(Ended):
                self._run(call.earlier, self._placed(call.earlier), traits)
        placed, before = self._placed(call.primer()), None
        if call.primed:
            with contextlib.suppress(Ended):
                before = self._run(call, placed, traits)
            for name in {*call.primed, *expected.written, *self._pair.mutable}:
                placed[name].write(call.tensors[name].values)
        answer = self._run(call, placed, traits)
        self._tell(REFERENCE)
        outcome = Inspection(self._pair, call, placed, answer, expected).outcome(
            self._oracle, traits
        )
        if outcome.finding.failed:
            return outcome
        if before and (lost := changed(own_results(before, placed), before.leaves)):
            text = f"the next call overwrote {lost}, which an earlier call had returned"
            return Outcome.wrong(Fault.OVERWRITTEN, text, lost)
        if call.repeats and traits.is_steady and not traits.is_random:
            self._tell(KERNEL)
            again = self._run(call, self._placed(call), traits)
            if other := changed(answer.arrays, again.leaves):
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
            raise Ended(Outcome.of(Status.UNSUPPORTED, words)) from error
        except (Exception, SystemExit) as error:
            words = self._pair.kernel.describe(error)
            if call.may_refuse or any(cause in words for cause in _NO_GPU):
                raise Ended(Outcome.of(Status.UNSUPPORTED, words)) from error
            finding = Finding(Status.REFUSED, f"raised {words}")
            raise Ended(Outcome(finding, Fault.RAISED)) from error
        answer.arrays  # noqa: B018  (copied now, before another call can change them)
        for name, each in placed.items():
            if where := each.damage():
                text = f"memory {where} {name} was written"
                raise Ended(Outcome.wrong(Fault.STRAY_WRITE, text, name))
        for what, damage in made:
            if where := damage():
                text = f"memory {where} a {what} that the kernel allocated was written"
                raise Ended(Outcome.wrong(Fault.STRAY_WRITE, text))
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
            stack.enter_context(kind.precise())
            made = stack.enter_context(kind.guarding()) if is_guarding else []
            stack.enter_context(self._interpreting(as_on_gpu=is_guarding))
            return run(self._kernel, self._pair, call, tensors, parameters), made
