"""Counts what came of an op's calls, and words its failures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.paths import REGISTRY
from opforge.core.quoting import one_line, shell_line

from ..adapters import NamedCallable
from ..findings import Finding, Status
from ..verdict.trial import Case, Ticket, op_label, show_call
from .expected_failures import ExpectedFailure, expected_failures

FEWEST_TO_CONCLUDE = 26
KINDS_SHOWN = 4  # for each op and backend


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
    """A call that went wrong. `impl(*failure.args, **failure.kwargs)` makes it again."""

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
    args: tuple[Any, ...] = field(default=(), compare=False, repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def message(self) -> str:
        return self.finding.text

    @property
    def kind(self) -> str:
        return self.finding.status.value

    def with_call(self, op: OpDef, arguments: Arguments, is_impl: bool) -> Failure:
        params = [param for param in op.schema.params if not (is_impl and param.is_seed)]
        args = tuple(arguments[param.name] for param in params if not param.keyword_only)
        kwargs = {param.name: arguments[param.name] for param in params if param.keyword_only}
        return replace(self, args=args, kwargs=kwargs)

    def __str__(self) -> str:
        labelled = {
            "call": self.call,
            "shrunk from": self.shrunk_from,
            "note": self.remark,
            "saved": self.saved,
            "rerun": self.rerun,
        }
        first, *rest = self.message.splitlines() or [""]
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
    documented: dict[str, int] = field(default_factory=dict)  # known differences, by reason
    failures: list[Failure] = field(default_factory=list)


class Tally:
    """Of one op on one backend. `options` are those that a command needs to run it again."""

    def __init__(self, op: OpDef, backend: str, options: Iterable[str]) -> None:
        self.op, self.backend = op, backend
        self.valid, self.invalid = Report(), Report()
        self.origin: list[str] = []  # the options that say where its calls came from
        self.refusals: set[str] = set()
        self.entries = listed_for(op, backend)
        self.options = [*options, *["--registry", str(op.registry)] * (op.registry != REGISTRY)]
        self._empty = 0  # of the valid calls that passed
        self._covering: set[ExpectedFailure] = set()
        self._confirmed: set[ExpectedFailure] = set()

    @property
    def failures(self) -> list[Failure]:
        return self.valid.failures + self.invalid.failures

    def command(self, *more: str) -> str:
        return rerun_line(op_label(self.op), [*self.options, *more])

    def add(self, ticket: Ticket, heading: Heading, finding: Finding) -> None:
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
            self._empty += finding.is_empty
            if finding.failed:
                rerun = self.command(*self.origin, "--only", str(ticket.index))
                failure = Failure(
                    op_label(self.op), self.backend, finding, heading.call, rerun, ticket
                )
                report.failures.append(failure)

    def doubt_empty_results(self) -> None:
        """Of generated calls. A short run may simply not have met a result with elements."""
        valid = self.valid
        if self._empty == valid.compared >= FEWEST_TO_CONCLUDE:
            valid.compared, valid.inconclusive = 0, valid.inconclusive + valid.compared
            valid.inconclusive_reason = "every result was empty; do the rules refuse all others?"

    def check_expected_failures(self, seed: int, count: int) -> None:
        """A short run, or one whose tools are missing, may simply not have met the failure."""
        if count < FEWEST_TO_CONCLUDE or not self.valid.compared:
            return
        for entry in self.entries:
            if entry not in self._confirmed:
                state = "passes now" if entry in self._covering else "matches no call"
                problem = entry.advice(f"the expected failure '{entry.reason}' {state}")
                finding = Finding(Status.STALE, problem)
                rerun = self.command("--seed", str(seed), "--count", str(count))
                failure = Failure(op_label(self.op), self.backend, finding, "", rerun)
                self.valid.failures.append(failure)


def distinct(failures: Sequence[Failure]) -> list[Failure]:
    """The first failure of each kind, the gravest first. Every status gets a place before any
    gets two."""
    kinds: dict[tuple[str, ...], Failure] = {}
    for failure in failures:
        is_stale = failure.finding.status is Status.STALE
        kinds.setdefault((failure.message,) if is_stale else failure.finding.signature, failure)
    by_gravity = sorted(kinds.values(), key=lambda failure: -failure.finding.status.gravity)
    firsts = list({failure.finding.status: failure for failure in reversed(by_gravity)}.values())
    room = max(KINDS_SHOWN - len(firsts), 0)
    chosen = firsts + [failure for failure in by_gravity if failure not in firsts][:room]
    return [failure for failure in by_gravity if failure in chosen]


def rerun_line(op: str | None, options: Sequence[str]) -> str:
    """An `opforge check` command; or a line of Python, since no command can name a callable."""
    if not any(isinstance(word, NamedCallable) for word in options):
        return shell_line(["opforge", "check", *filter(None, [op]), *options])
    given = dict(zip(options[::2], options[1::2], strict=True))
    owner = f"opforge.load({given.pop('--registry')!r})" if "--registry" in given else "opforge"
    name = given.pop("--impl").rpartition(":")[2]
    spelled = [repr(op)] * bool(op) + [f"impl={name if name.isidentifier() else 'impl'}"]
    for flag, word in given.items():
        value = repr(word) if flag in ("--against", "--cases", "--dtype", "--tensors") else word
        spelled.append(f"{flag[2:].replace('dtype', 'dtypes')}={value}")
    return f"{owner}.check({', '.join(spelled)})"


def listed_for(op: OpDef, backend: str) -> list[ExpectedFailure]:
    return [e for e in expected_failures(op.registry, backend) if e.names(op.schema.name)]
