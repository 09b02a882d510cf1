"""What `check` returns."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opforge.checker.cases.coverage import unreached_rules
from opforge.checker.findings import Finding, Status
from opforge.checker.runs.campaign import Check as Check
from opforge.checker.runs.campaign import Selection
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.runs.tally import Failure as Failure
from opforge.checker.runs.tally import Report
from opforge.checker.runs.tally import distinct as distinct
from opforge.checker.verdict.trial import Case
from opforge.core.spelling import counted


class CheckReport(ABC):
    @property
    @abstractmethod
    def ok(self) -> bool:
        """Nothing failed, and something was compared."""

    @property
    @abstractmethod
    def compared(self) -> int:
        """The results, or a program's steps, that were found right or wrong."""

    @property
    @abstractmethod
    def failures(self) -> list[Failure]:
        """For each op and backend, one of each kind, shrunk. For a program, the first step."""

    @property
    def failed(self) -> bool:
        return bool(self.failures)

    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def why_nothing_was_compared(self) -> str: ...

    @abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """What `opforge check --json` prints."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok or self.failures:
            verdict = f"{'passed' if self.ok else 'failed'}: {self.summary()}"
            return "\n".join([*map(str, self.failures), verdict])
        return f"not checked: {self.why_nothing_was_compared()}"


@dataclass(frozen=True, repr=False)
class OpsReport(CheckReport):
    """Of ops. Each of `checks` is one op on one backend, and its `tally` has every failure."""

    checks: Sequence[Check]
    selection: Selection
    stray: Sequence[str]  # expected failures that name no op
    budget: float | None

    @property
    def failed(self) -> bool:
        return bool(self.stray) or any(check.tally.failures for check in self.checks)

    @property
    def ok(self) -> bool:
        """A file's refusals count, as they were not made from the registry."""
        totals = self.totals()
        return not self.failed and bool(
            totals["compared"] or (self.selection.file and totals["refusals"])
        )

    @property
    def compared(self) -> int:
        return self.totals()["compared"]

    @functools.cached_property
    def failures(self) -> list[Failure]:
        where = ", ".join(dict.fromkeys(check.target.name for check in self.checks))
        stale = [Failure("xfail", where, Finding(Status.STALE, s), "", "") for s in self.stray]
        return [_with_call(c, f) for c in self.checks for f in distinct(c.tally.failures)] + stale

    def status(self, check: Check) -> str:
        status = _status_of(check)
        refused = self.selection.file and check.tally.invalid.compared
        return "ok" if status == "not checked" and refused else status

    def why_nothing_was_compared(self) -> str:
        for check in self.checks:
            valid = check.tally.valid
            if valid.inconclusive_reason:
                return f"{check.label} is inconclusive: {valid.inconclusive_reason}"
            if valid.unsupported_reason:
                return valid.unsupported_reason
            if valid.unchecked_reason:
                return f"{check.label} ran, but {valid.unchecked_reason}"
        if any(check.tally.valid.expected or check.tally.valid.documented for check in self.checks):
            return "every call is an expected failure or a documented difference"
        return "the budget ran out first" if self.budget else "no valid call was selected"

    def totals(self) -> dict[str, int]:
        valid = [check.tally.valid for check in self.checks]
        invalid = [check.tally.invalid for check in self.checks]
        return {
            "compared": sum(report.compared for report in valid),
            "refusals": sum(report.compared for report in invalid),
            "unsupported": sum(report.unsupported for report in valid + invalid),
            "inconclusive": sum(report.inconclusive for report in valid),
            "unchecked": sum(report.unchecked for report in valid),
            "expected_failures": sum(report.expected for report in valid),
            "documented": sum(sum(report.documented.values()) for report in valid + invalid),
            "failed": sum(len(report.failures) for report in valid + invalid),
        }

    def failures_by_kind(self) -> dict[str, int]:
        kinds = Counter(f.finding.status for check in self.checks for f in check.tally.failures)
        return {status.value: kinds[status] for status in Status if status in kinds}

    def unreached(self, checks: Sequence[Check]) -> list[str]:
        """Of one op. A run that draws few invalid calls or none says nothing about the rules."""
        selection = self.selection
        if selection.valid_only or selection.file or selection.only is not None:
            return []
        if not any(check.is_whole and check.attempts for check in checks):
            return []
        return unreached_rules(checks[0].op, {r for check in checks for r in check.tally.refusals})

    @property
    def is_thorough(self) -> bool:
        """Whether it made calls enough to reach every rule."""
        return (self.selection.count or DEFAULT_COUNT) >= DEFAULT_COUNT

    def by_op(self) -> dict[str, list[Check]]:
        grouped: dict[str, list[Check]] = {}
        for check in self.checks:
            grouped.setdefault(check.label, []).append(check)
        return grouped

    def as_dict(self) -> dict[str, Any]:
        unreached = {op: self.unreached(checks) for op, checks in self.by_op().items()}
        return {
            "passed": self.ok,
            "seed": self.selection.seed,
            "shard": "/".join(map(str, self.selection.shard)),
            **self.totals(),
            "failures_by_kind": self.failures_by_kind(),
            "stray_expected_failures": self.stray,
            "unreached_rules": {op: rules for op, rules in unreached.items() if rules},
            "checks": [
                {
                    "status": self.status(check),
                    "op": check.label,
                    "backend": check.target.name,
                    "against": check.target.against or str(self.selection.file or "reference"),
                    "seconds": round(check.seconds, 3),
                    "valid": _fields(check.tally.valid),
                    "invalid": _fields(check.tally.invalid),
                }
                for check in self.checks
            ],
        }

    def summary(self) -> str:
        totals, kinds = self.totals(), self.failures_by_kind()
        failed = f"{totals['failed']} failed"
        if kinds:
            failed += f" ({', '.join(f'{kind}: {number}' for kind, number in kinds.items())})"
        compared = f"{counted(totals['compared'], 'result')} and "
        parts = [f"{compared}{counted(totals['refusals'], 'refusal')} compared", failed]
        extras = {
            "inconclusive": totals["inconclusive"],
            "expected to fail": totals["expected_failures"],
            "differ as documented": totals["documented"],
            "unsupported": totals["unsupported"],
            "not checked for want of a judge": totals["unchecked"],
            "checks not reached in time": sum(not c.attempts for c in self.checks if self.budget),
        }
        return ", ".join(parts + [f"{number} {what}" for what, number in extras.items() if number])


def _status_of(check: Check) -> str:
    """Refusals alone make no pass: both sides of that comparison come from the registry."""
    valid = check.tally.valid
    if check.tally.failures:
        return "FAIL"
    if valid.compared:
        return "ok"
    if valid.expected:
        return "expected to fail"
    if valid.inconclusive:
        return "inconclusive"
    if valid.unchecked:
        return f"not checked: {'no verdict' if check.target.foreign_judge else 'no reference'}"
    if valid.unsupported:
        return "unsupported"
    return "not checked" if check.attempts else "not reached"


def _with_call(check: Check, failure: Failure) -> Failure:
    """One that was not shrunk gets its call as it was generated."""
    if failure.ticket and not (failure.args or failure.kwargs):
        case = check.target.case_of(check.op, failure.ticket)
        if isinstance(case, Case):
            return failure.with_call(check.op, case.arguments, check.target.is_impl)
    return failure


def _fields(report: Report) -> dict[str, Any]:
    return {**vars(report), "failures": [failure_fields(each) for each in report.failures]}


def failure_fields(failure: Failure) -> dict[str, Any]:
    return {
        "op": failure.op,
        "backend": failure.backend,
        "kind": failure.kind,
        "problem": failure.message,
        "output": failure.finding.output or None,
        "number": failure.ticket.index if failure.ticket else None,
        "call": failure.call,
        "shrunk_from": failure.shrunk_from,
        "elements": failure.elements,
        "note": failure.remark,
        "saved": failure.saved,
        "rerun": failure.rerun,
    }
