"""Counts what came of an op's calls, and words its failures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.quoting import one_line, shell_line

from ..findings import Finding, Status
from ..verdict.trial import Case, Ticket, op_label, show_call
from .expected_failures import ExpectedFailure, expected_failures

FEWEST_TO_JUDGE_A_LIST = 26


@dataclass(frozen=True)
class Heading:
    """What is known of a call before it runs, and so outlives a crash."""

    call: str = ""
    refusal: str | None = None
    listed: frozenset[ExpectedFailure] = frozenset()  # the entries that cover it

    @staticmethod
    def of(op: OpDef, case: Case, entries: Iterable[ExpectedFailure]) -> Heading:
        covering = (e for e in entries if case.refusal is None and e.covers(op, case.arguments))
        return Heading(show_call(op, case.arguments), case.refusal, frozenset(covering))

    def excuses(self, finding: Finding) -> set[ExpectedFailure]:
        return {entry for entry in self.listed if finding.failed and entry.problem in finding.text}


@dataclass(frozen=True)
class Failure:
    op: str
    backend: str
    finding: Finding
    call: str
    rerun: str
    ticket: Ticket | None = None
    shrunk_from: str | None = None  # the call as it was drawn
    elements: int | None = None  # in the arguments, once shrunk
    saved: str | None = None
    remark: str | None = None

    @property
    def problem(self) -> str:
        return self.finding.text

    def __str__(self) -> str:
        labelled = {
            "call": self.call,
            "shrunk from": self.shrunk_from,
            "note": self.remark,
            "saved": self.saved,
            "rerun": self.rerun,
        }
        first, *rest = self.problem.splitlines() or [""]
        lines = [f"FAIL {self.op} on {self.backend}: {first}"]
        lines += [f"  | {line}" for line in rest + self.finding.output.splitlines()]
        lines += [f"  {key}: {text}" for key, text in labelled.items() if text]
        return "\n".join(map(one_line, lines))  # so that nobody's text can pose as a rerun line


@dataclass
class Report:
    compared: int = 0  # failures included
    unchecked: int = 0  # ran, but nothing could judge it
    unchecked_reason: str | None = None  # of the first
    inconclusive: int = 0  # within a bound that a wrong answer would meet too
    inconclusive_reason: str | None = None
    expected: int = 0  # failed, as the backend's list says they do
    unsupported: int = 0
    unsupported_reason: str | None = None
    documented: dict[str, int] = field(default_factory=dict)  # a peer's differences, by reason
    failures: list[Failure] = field(default_factory=list)


class Tally:
    """Of one op on one backend. `options` are those that a command needs to run it again."""

    def __init__(self, op: OpDef, backend: str, options: Iterable[str]) -> None:
        self.op, self.backend = op, backend
        self.valid, self.invalid = Report(), Report()
        self.refusals: set[str] = set()
        self.entries = listed_for(op, backend)
        self.options = [*options, *["--registry", str(op.registry)] * (op.registry != REGISTRY)]
        self._covering: set[ExpectedFailure] = set()
        self._confirmed: set[ExpectedFailure] = set()

    @property
    def failures(self) -> list[Failure]:
        return self.valid.failures + self.invalid.failures

    def command(self, *more: str) -> str:
        return shell_line(["opforge", "check", op_label(self.op), *self.options, *more])

    def add(self, ticket: Ticket, heading: Heading, finding: Finding, origin: list[str]) -> None:
        """`origin` are the options that say where the ticket came from."""
        report = self.valid if ticket.valid else self.invalid
        if heading.refusal:
            self.refusals.add(heading.refusal)
        if finding.status is Status.UNSUPPORTED:
            report.unsupported += 1
            report.unsupported_reason = report.unsupported_reason or finding.text
        elif finding.status is Status.UNCHECKED:
            report.unchecked += 1
            report.unchecked_reason = report.unchecked_reason or finding.text
        elif finding.status is Status.INCONCLUSIVE:
            report.inconclusive += 1
            report.inconclusive_reason = report.inconclusive_reason or finding.text
        elif finding.status is Status.EXCUSED:
            report.documented[finding.text] = report.documented.get(finding.text, 0) + 1
        elif finding.status is not Status.SKIPPED:
            self._covering |= heading.listed
            if excuses := heading.excuses(finding):
                self._confirmed |= excuses
                report.expected += 1
                return
            report.compared += 1
            if finding.failed:
                rerun = self.command(*origin, "--only", str(ticket.index))
                failure = Failure(
                    op_label(self.op), self.backend, finding, heading.call, rerun, ticket
                )
                report.failures.append(failure)

    def judge_the_list(self, seed: int, count: int) -> None:
        """A short run, or one whose tools are missing, may simply not have met the failure."""
        if count < FEWEST_TO_JUDGE_A_LIST or not self.valid.compared:
            return
        for entry in self.entries:
            if entry not in self._confirmed:
                state = "passes now" if entry in self._covering else "matches no call"
                problem = entry.advice(f"the expected failure '{entry.reason}' {state}")
                finding = Finding(Status.STALE, problem)
                rerun = self.command("--seed", str(seed), "--count", str(count))
                failure = Failure(op_label(self.op), self.backend, finding, "", rerun)
                self.valid.failures.append(failure)


def listed_for(op: OpDef, backend: str) -> list[ExpectedFailure]:
    return [e for e in expected_failures(op.registry, backend) if e.names(op.schema.name)]
