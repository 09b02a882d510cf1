"""What `opforge check` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opforge.checker.cases.coverage import unreached_rules
from opforge.checker.findings import Status
from opforge.checker.runs.campaign import Check, Selection
from opforge.checker.runs.in_process import DEFAULT_COUNT
from opforge.checker.runs.tally import Failure, Report
from opforge.checker.verdict.trial import op_label
from opforge.core.quoting import one_line
from opforge.core.spelling import counted

from .output import print_json, print_table, say

_OPS_WITH_NOTES = 10  # a larger run keeps its notes on passing ops for --json


def status_of(check: Check) -> str:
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


@dataclass(frozen=True)
class Summary:
    checks: Sequence[Check]
    selection: Selection
    stray: Sequence[str]  # expected failures that name no op
    budget: float | None

    @property
    def failed(self) -> bool:
        return bool(self.stray) or any(check.tally.failures for check in self.checks)

    @property
    def passed(self) -> bool:
        """A file's refusals count, as they were not made from the registry."""
        totals = self.totals()
        return not self.failed and bool(
            totals["compared"] or (self.selection.file and totals["refusals"])
        )

    def status(self, check: Check) -> str:
        status = status_of(check)
        refused = self.selection.file and check.tally.invalid.compared
        return "ok" if status == "not checked" and refused else status

    def why_nothing_was_compared(self) -> str:
        for check in self.checks:
            valid = check.tally.valid
            if valid.inconclusive_reason:
                return f"{op_label(check.op)} is inconclusive: {valid.inconclusive_reason}"
            if valid.unsupported_reason:
                return valid.unsupported_reason
            if valid.unchecked_reason:
                return f"{op_label(check.op)} ran, but {valid.unchecked_reason}"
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

    def by_op(self) -> dict[str, list[Check]]:
        grouped: dict[str, list[Check]] = {}
        for check in self.checks:
            grouped.setdefault(op_label(check.op), []).append(check)
        return grouped

    def print_json(self) -> None:
        unreached = {op: self.unreached(checks) for op, checks in self.by_op().items()}
        print_json(
            {
                "passed": self.passed,
                "seed": self.selection.seed,
                "shard": "/".join(map(str, self.selection.shard)),
                **self.totals(),
                "failures_by_kind": self.failures_by_kind(),
                "stray_expected_failures": self.stray,
                "unreached_rules": {op: rules for op, rules in unreached.items() if rules},
                "checks": [
                    {
                        "status": self.status(check),
                        "op": op_label(check.op),
                        "backend": check.target.name,
                        "against": check.target.against or str(self.selection.file or "reference"),
                        "seconds": round(check.seconds, 3),
                        "valid": _fields(check.tally.valid),
                        "invalid": _fields(check.tally.invalid),
                    }
                    for check in self.checks
                ],
            }
        )

    def print_text(self) -> None:
        by_op = self.by_op()
        backends = list(dict.fromkeys(check.target.name for check in self.checks))
        is_grid = len(backends) > 1 and len(by_op) > 1
        print_table(self._grid(by_op, backends) if is_grid else self._list())
        say()
        self._print_notes(by_op)
        for check in self.checks:
            _print_failures(check)
        for advice in self.stray:
            say(("FAIL", "bad"), f" {advice}")
        verdict = "passed" if self.passed else "failed" if self.failed else "not checked"
        say((verdict, "good" if self.passed else "bad"), f": {self._counts()}")

    def _list(self) -> list[list[str]]:
        rows = [["op", "backend", "results", "refusals", "unsupported", "failed", "status"]]
        for check in self.checks:
            valid, invalid = check.tally.valid, check.tally.invalid
            counts = (valid.compared, invalid.compared, valid.unsupported + invalid.unsupported)
            status = self.status(check)
            if kinds := sorted({f.finding.status for f in check.tally.failures}, key=_gravest):
                status += f" ({', '.join(kinds)})"
            cells = map(str, (*counts, len(check.tally.failures)))
            rows.append([op_label(check.op), check.target.name, *cells, status])
        return rows

    def _grid(self, by_op: dict[str, list[Check]], backends: list[str]) -> list[list[str]]:
        """Each cell holds the number of results compared, or of failures."""
        rows = [["op", *backends]]
        for op, checks in by_op.items():
            cells = dict.fromkeys(backends, "")
            for check in checks:
                status = self.status(check)
                number = len(check.tally.failures) or check.tally.valid.compared
                cells[check.target.name] = f"{status} {number}" if number else status
            rows.append([op, *cells.values()])
        return rows

    def _print_notes(self, by_op: dict[str, list[Check]]) -> None:
        is_thorough = (self.selection.count or DEFAULT_COUNT) >= DEFAULT_COUNT
        for op, checks in by_op.items() if is_thorough else []:
            for rule in self.unreached(checks):
                say(("unreached", "note"), one_line(f': {op}: no call broke the rule "{rule}"'))
        for check in self.checks if len(by_op) <= _OPS_WITH_NOTES else []:
            valid, where = check.tally.valid, f"{op_label(check.op)} on {check.target.name}"
            if valid.unsupported_reason and (self.passed or self.failed):
                say(one_line(f"unsupported: {where}: {valid.unsupported_reason}"))
            if valid.inconclusive_reason and (self.passed or self.failed):
                calls = counted(valid.inconclusive, "call")
                say(one_line(f"inconclusive: {where}, {calls}: {valid.inconclusive_reason}"))
            if valid.unchecked_reason and check.target.foreign_judge:
                say(one_line(f"not checked: {where}: {valid.unchecked_reason}"))
            for reason, number in (valid.documented | check.tally.invalid.documented).items():
                calls = counted(number, "call")
                say(one_line(f"documented difference: {where}: {reason} ({calls})"))

    def _counts(self) -> str:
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


def _gravest(status: Status) -> int:
    return -status.gravity


def _print_failures(check: Check) -> None:
    if not (failures := check.tally.failures):
        return
    from opforge.checker.runs.shrinking import distinct

    shown = distinct(failures)
    for failure in shown:
        say(("FAIL", "bad"), str(failure).removeprefix("FAIL"))
    if hidden := len(failures) - len(shown):
        where = f"{op_label(check.op)} on {check.target.name}"
        say(f"  and {hidden} more of {one_line(where)}; --json lists them all")


def _fields(report: Report) -> dict[str, Any]:
    return {**vars(report), "failures": [_failure_fields(each) for each in report.failures]}


def _failure_fields(failure: Failure) -> dict[str, Any]:
    return {
        "op": failure.op,
        "backend": failure.backend,
        "kind": failure.finding.status.value,
        "problem": failure.problem,
        "output": failure.finding.output or None,
        "number": failure.ticket.index if failure.ticket else None,
        "call": failure.call,
        "shrunk_from": failure.shrunk_from,
        "elements": failure.elements,
        "note": failure.remark,
        "saved": failure.saved,
        "rerun": failure.rerun,
    }
