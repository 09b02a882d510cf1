"""One call, generated or recorded, tried on a backend or on somebody else's kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.arrays import Array, Result, describe
from opforge.core.binding import Arguments, bind
from opforge.core.errors import BadInput, OpError, Unsupported
from opforge.core.op import OpDef
from opforge.runner.backends import Backend

from ..cases.case_files import Recorded
from ..cases.disputes import dispute
from ..cases.sequence import invalid_call, valid_call
from ..cases.valid import generate_valid
from ..findings import Finding, Status
from ..implementation import Implementation, is_among, is_our_limit, without_shorthand
from ..tensors import tensors_in
from .oracle import effects
from .recorded import recorded_problem
from .verify import Verdict, verify

_MOST_LISTED = 6


@dataclass(frozen=True)
class Generated:
    seed: int
    index: int
    valid: bool
    dtype: str | None = None


Ticket = Generated | Recorded  # all that is needed to make a call, in any process


@dataclass(frozen=True)
class Case:
    arguments: Arguments
    refusal: str | None = None  # of an invalid call: the words of the rules, if they refuse it
    recorded: Recorded | None = None  # whose answers are the oracle


def case_of(op: OpDef, ticket: Ticket, external: bool, use_oracle: bool = False) -> Case | Finding:
    """A finding if there is nothing to run. `use_oracle` sets a file's recorded answers aside."""
    if isinstance(ticket, Recorded):
        try:
            arguments = bind(op.schema, *ticket.call())
        except OpError as error:
            if ticket.valid:
                return Finding(Status.REFUSED, f"refused a valid call: {error}")
            return Finding(Status.SKIPPED if external else Status.PASSED)
    elif ticket.valid:
        arguments = valid_call(op, ticket.seed, ticket.index, ticket.dtype)
    elif invalid := invalid_call(op, ticket.seed, ticket.index, ticket.dtype):
        arguments = invalid.arguments
    else:
        return Finding(Status.SKIPPED)

    if external:
        arguments = without_shorthand(op, arguments)
    if isinstance(ticket, Recorded) and not ticket.is_ours and not (use_oracle and ticket.valid):
        return Case(arguments, None if ticket.valid else refusal_of(op, arguments) or "", ticket)
    if isinstance(ticket, Generated) and ticket.valid and not external:
        return Case(arguments)
    refusal = refusal_of(op, arguments)
    if isinstance(ticket, Generated) and ticket.valid != (refusal is None):
        return Finding(Status.SKIPPED)  # it turned on a Python number, which no adapter is given
    return Case(arguments, None if ticket.valid else refusal or "")


def refusal_of(op: OpDef, arguments: Arguments) -> str | None:
    try:
        op.plan(arguments)
    except OpError as error:
        return str(error)
    return None


class _NoVerdict(Unsupported):
    """The oracle cannot run the call."""


class _ExternalOracle(Backend):
    """Announces its turn, so that its own crash is not laid on the code under test."""

    def __init__(self, impl: Implementation, announce: Callable[[bool], None]) -> None:
        super().__init__(impl.name)
        self.impl, self._announce = impl, announce

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        self._announce(True)
        try:
            return self.impl.run(op, arguments)
        except Unsupported as error:
            raise _NoVerdict(str(error)) from error
        finally:
            self._announce(False)


class Trial:
    def __init__(
        self,
        backend: Backend,
        oracle: Implementation | None = None,
        announce_oracle: Callable[[bool], None] = lambda is_running: None,
    ) -> None:
        self.backend = backend
        self._oracle = oracle and _ExternalOracle(oracle, announce_oracle)
        self._impls = [each for each in (backend, oracle) if isinstance(each, Implementation)]
        self._unbuilt: dict[OpDef, str] = {}

    def is_external(self, valid: bool = True) -> bool:
        """Whether somebody else's code sees the call. The rules alone decide what is refused."""
        return bool(self._impls) if valid else isinstance(self.backend, Implementation)

    def warm_up(self, op: OpDef) -> None:
        """Until an op has run, a backend may refuse through the Python checks and not its own."""
        if self.backend.checks_in_python:
            return
        try:
            self.backend.run(op, generate_valid(op, np.random.default_rng(0), plain=True))
        except Unsupported as error:
            needs_c = self.backend.name in ("cpu", "portable") and not self.backend.lacks(op)
            if needs_c:  # without it, none of its checks can run
                self._unbuilt[op] = str(error)
        except Exception:
            pass  # faults on valid calls are reported with the valid calls

    def attempt(self, op: OpDef, case: Case) -> Finding:
        is_ruled = case.recorded is None and case.refusal != ""
        if is_ruled and (finding := dispute(op, case.arguments, case.refusal)):
            return finding
        try:
            if case.refusal is not None:
                return self._invalid(op, case.arguments, case.refusal)
            return self.valid(op, case)[0]
        except Unsupported as error:
            return Finding(Status.UNSUPPORTED, str(error))

    def valid(self, op: OpDef, case: Case) -> tuple[Finding, Verdict | None]:
        """Raises Unsupported if the code under test does."""
        verdict = None
        try:
            if case.recorded:
                problem = recorded_problem(op, case.arguments, self.backend, case.recorded)
            else:
                external = self.is_external()
                verdict = verify(
                    op, case.arguments, self.backend, against=self._oracle, external=external
                )
                if verdict.comparison is None:
                    return Finding(Status.UNCHECKED, "it has no reference"), verdict
                if verdict.comparison.doubt:
                    return Finding(Status.INCONCLUSIVE, verdict.comparison.doubt), verdict
                problem = verdict.comparison.problem
            if not problem:
                return Finding(Status.PASSED, is_empty=_is_empty(op, verdict)), verdict
            finding = Finding(Status.WRONG, problem)
        except _NoVerdict as error:
            return Finding(Status.UNCHECKED, str(error)), None
        except OpError as error:
            finding = Finding(Status.REFUSED, f"refused a valid call: {error}")
        except (BadInput, Unsupported):
            raise  # a wrong setting or registry, and no fault of this call
        except Exception as error:
            finding = Finding(Status.CRASH, _raised(error))
        if reason := self._documented(op, case.arguments, finding, verdict):
            return Finding(Status.EXCUSED, reason), verdict
        return finding, verdict

    def _documented(
        self, op: OpDef, arguments: Arguments, finding: Finding, verdict: Verdict | None
    ) -> str | None:
        """The documented difference of an implementation, if that is all that went wrong."""
        tested = self.backend
        if isinstance(tested, Implementation) and finding.status is Status.REFUSED:
            return tested.may_refuse(op, arguments, finding.text)
        if finding.status is not Status.WRONG:
            return None
        if isinstance(tested, Implementation) and (
            reason := _departure(op, arguments, tested, tested)
        ):
            return reason
        if not (self._oracle and verdict):
            return None
        if verdict.disputes:
            reason = _departure(op, arguments, self._oracle.impl, self._oracle)
        else:
            reason = self._oracle.impl.may_refuse(op, arguments, finding.text)
        # The oracle's quirk does not make the code under test right.
        comparison = reason and verify(op, arguments, tested, external=True).comparison
        return None if comparison and comparison.failed else reason

    def _invalid(self, op: OpDef, arguments: Arguments, refusal: str) -> Finding:
        impl = self.backend if isinstance(self.backend, Implementation) else None
        if op in self._unbuilt:
            raise Unsupported(self._unbuilt[op])
        if impl and (is_our_limit(refusal) or not impl.checks_calls(op)):
            return Finding(Status.SKIPPED)
        expected = f'expected "{refusal}"' if refusal else "expected a refusal"
        before = _contents(arguments)
        try:
            self.backend.run(op, arguments)
        except OpError as error:
            if refusal and not impl and str(error) != refusal:
                return Finding(Status.BAD_REFUSAL, f'refused with "{error}", {expected}')
        except (BadInput, Unsupported):
            raise
        except Exception as error:
            return Finding(Status.CRASH, f"{_raised(error)}, {expected}")
        else:
            if impl and (reason := impl.may_accept(op, arguments, refusal)):
                return Finding(Status.EXCUSED, reason)
            return Finding(Status.ACCEPTED, f"accepted an invalid call, {expected}")
        if names := [name for name, now in _contents(arguments).items() if now != before[name]]:
            problem = f"wrote to {' and '.join(names)} before refusing the call"
            return Finding(Status.BAD_REFUSAL, problem)
        return Finding(Status.PASSED)


def _is_empty(op: OpDef, verdict: Verdict | None) -> bool:
    produced = effects(op, verdict.result, verdict.arguments) if verdict else {}
    return bool(produced) and not any(array.size for array in produced.values())


def _departure(
    op: OpDef, arguments: Arguments, impl: Implementation, runner: Backend
) -> str | None:
    """The one that explains every element in which `impl` differs from the reference, or else
    those that do so between them."""
    departures = [each for each in impl.departures if is_among(op, each.ops)]
    disputes = verify(op, arguments, runner, external=True).disputes if departures else ()
    shares: dict[str, Array] = {}  # of all the wrong elements
    with np.errstate(all="ignore"):
        for reason, _, explains in departures if disputes else []:
            share = np.concatenate(
                [np.ravel((explains(arguments, x) & x.wrong)[x.wrong]) for x in disputes]
            )
            if share.all():
                return reason
            if share.any():
                shares[reason] = share
    return "; ".join(shares) if np.any([*shares.values()], 0).all() else None


def _contents(arguments: Arguments) -> dict[str, list[bytes]]:
    return {name: [t.tobytes() for t in tensors_in(value)] for name, value in arguments.items()}


def _raised(error: Exception) -> str:
    return f"raised {type(error).__name__}: {error}"


def op_label(op: OpDef) -> str:
    return op.schema.name.removeprefix("aten::")


def show_call(op: OpDef, arguments: Arguments) -> str:
    return f"{op_label(op)}({', '.join(f'{k}={_show(v)}' for k, v in arguments.items())})"


def _show(value: Any) -> str:
    if isinstance(value, list):
        rest = [f"{len(value) - _MOST_LISTED} more"] * (len(value) > _MOST_LISTED)
        return f"[{', '.join([*map(_show, value[:_MOST_LISTED]), *rest])}]"
    if not isinstance(value, np.ndarray):
        return value.name if isinstance(value, np.dtype) else repr(value)
    words = [describe(value)]
    if not value.flags.c_contiguous:
        words.append(f"strides {[stride // value.itemsize for stride in value.strides]}")
    if not value.flags.aligned:
        words.append("unaligned")
    return " ".join(words)
