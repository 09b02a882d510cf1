"""What `opforge check` prints of ops."""

from __future__ import annotations

from opforge.api.check_report import Check, CheckReport, OpsReport, distinct
from opforge.api.gradient_check import GradientReport
from opforge.core.quoting import one_line
from opforge.core.spelling import counted

from .output import print_table, say

_OPS_WITH_NOTES = 10  # a larger run keeps its notes on passing ops for --json


def print_ops(report: OpsReport) -> None:
    by_op = report.by_op()
    backends = list(dict.fromkeys(check.target.name for check in report.checks))
    is_grid = len(backends) > 1 and len(by_op) > 1
    print_table(_grid(report, by_op, backends) if is_grid else _list(report))
    say()
    _print_notes(report, by_op)
    for check in report.checks:
        _print_failures(check)
    for advice in report.stray:
        say(("FAIL", "bad"), f" {advice}")
    _print_verdict(report)


def print_gradients(report: GradientReport) -> None:
    rows = [
        [c.op, c.backend, str(c.compared), str(len(c.failures)), c.status] for c in report.checks
    ]
    print_table([["op", "backend", "gradients", "failed", "status"], *rows])
    say()
    for failure in report.failures:
        say(("FAIL", "bad"), str(failure).removeprefix("FAIL"))
    _print_verdict(report)


def _print_verdict(report: CheckReport) -> None:
    verdict = "passed" if report.ok else "failed" if report.failed else "not checked"
    say((verdict, "good" if report.ok else "bad"), f": {report.summary()}")


def _list(report: OpsReport) -> list[list[str]]:
    rows = [["op", "backend", "results", "refusals", "unsupported", "failed", "status"]]
    for check in report.checks:
        valid, invalid = check.tally.valid, check.tally.invalid
        counts = (valid.compared, invalid.compared, valid.unsupported + invalid.unsupported)
        status = report.status(check)
        if kinds := {f.finding.status for f in check.tally.failures}:
            status += f" ({', '.join(sorted(kinds, key=lambda kind: -kind.gravity))})"
        cells = map(str, (*counts, len(check.tally.failures)))
        rows.append([check.label, check.target.name, *cells, status])
    return rows


def _grid(report: OpsReport, by_op: dict[str, list[Check]], backends: list[str]) -> list[list[str]]:
    """Each cell holds the number of results compared, or of failures."""
    rows = [["op", *backends]]
    for op, checks in by_op.items():
        cells = dict.fromkeys(backends, "")
        for check in checks:
            status = report.status(check)
            number = len(check.tally.failures) or check.tally.valid.compared
            cells[check.target.name] = f"{status} {number}" if number else status
        rows.append([op, *cells.values()])
    return rows


def _print_notes(report: OpsReport, by_op: dict[str, list[Check]]) -> None:
    for op, checks in by_op.items() if report.is_thorough else []:
        for rule in report.unreached(checks):
            say(("unreached", "note"), one_line(f': {op}: no call broke the rule "{rule}"'))
    for check in report.checks if len(by_op) <= _OPS_WITH_NOTES else []:
        valid, where = check.tally.valid, f"{check.label} on {check.target.name}"
        if valid.unsupported_reason and (report.ok or report.failed):
            say(one_line(f"unsupported: {where}: {valid.unsupported_reason}"))
        if valid.inconclusive_reason and (report.ok or report.failed):
            calls = counted(valid.inconclusive, "call")
            say(one_line(f"inconclusive: {where}, {calls}: {valid.inconclusive_reason}"))
        if valid.unchecked_reason and check.target.foreign_judge:
            say(one_line(f"not checked: {where}: {valid.unchecked_reason}"))
        for reason, number in (valid.documented | check.tally.invalid.documented).items():
            calls = counted(number, "call")
            say(one_line(f"documented difference: {where}: {reason} ({calls})"))


def _print_failures(check: Check) -> None:
    if not (failures := check.tally.failures):
        return
    shown = distinct(failures)
    for failure in shown:
        say(("FAIL", "bad"), str(failure).removeprefix("FAIL"))
    if hidden := len(failures) - len(shown):
        where = f"{check.label} on {check.target.name}"
        say(f"  and {hidden} more of {one_line(where)}; --json lists them all")
