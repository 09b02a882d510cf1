"""What `opforge check` does with a failure: shrink it, save it, and find a command to rerun it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from opforge.core.binding import Arguments
from opforge.core.errors import BadInput, Unsupported
from opforge.core.paths import REGISTRY
from opforge.core.quoting import shell_line
from opforge.core.system.settings import cache_subfolder
from opforge.runner.catalog import Catalog

from ..adapters import NamedCallable
from ..arguments.calls import read_call
from ..arguments.spelling import shortest_name, spell_call
from ..cases.case_files import Recorded, record, save_case
from ..findings import Finding, Status
from ..shrink.calls import elements, shrink
from ..verdict.recorded import shapes_alone
from ..verdict.trial import Case, refusal_of, show_call
from .campaign import Check, NewWorker
from .in_process import InProcess
from .tally import Failure, distinct
from .workers import Worker

SECONDS_FOR_ONE, SECONDS_FOR_ALL = 10.0, 120.0
LONGEST_COMMAND = 1000
_HANG_WHILE_SHRINKING = 0.5  # seconds; the outcome is confirmed with the whole timeout


class Shrinking:
    def __init__(
        self, new_worker: NewWorker, catalog: Catalog, folder: Path | None, sanitize: bool
    ) -> None:
        self._new_worker, self._catalog = new_worker, catalog
        self._folder, self._sanitize = folder, sanitize

    def apply(self, checks: Sequence[Check]) -> None:
        """Replaces the failures that will be shown by their shrunk forms, as far as time allows."""
        shown = [(check, failure) for check in checks for failure in distinct(check.tally.failures)]
        shown.sort(key=lambda pair: -pair[1].finding.status.gravity)
        deadline = time.monotonic() + SECONDS_FOR_ALL
        with self._new_worker() as worker:
            for check, failure in shown:
                if failure.ticket is None or time.monotonic() > deadline:
                    continue
                report = check.tally.valid if failure.ticket.valid else check.tally.invalid
                probe = _Probe(worker, check, failure)
                report.failures[report.failures.index(failure)] = self._shrunk(probe, failure)

    def _shrunk(self, probe: _Probe, failure: Failure) -> Failure:
        check, op = probe.check, probe.check.op
        assert failure.ticket is not None
        case = check.target.case_of(op, failure.ticket)
        if not isinstance(case, Case):
            return failure
        if case.recorded and probe.valid != (refusal_of(op, case.arguments) is None):
            return failure  # the file and the rules disagree, and shrinking has only the rules
        if not probe.fails(case.arguments, alone=True):
            if case.recorded:
                return failure  # only the recorded answers tell that it is wrong
            remark = "it did not fail again alone, so it turns on chance or on earlier calls"
            earlier = [*check.tally.origin, "--count", str(failure.ticket.index + 1), "--jobs", "1"]
            return replace(failure, remark=remark, rerun=check.tally.command(*earlier))
        smallest = shrink(op, case.arguments, probe.fails, SECONDS_FOR_ONE)
        if smallest is case.arguments or not (finding := probe.confirm(smallest)):
            smallest, finding = case.arguments, failure.finding
        command = None
        for words, arguments in self._spellings(probe, smallest):
            if said := probe.confirm(arguments):
                smallest, finding, command = arguments, said, words
                break
        call = show_call(op, smallest)
        failure = replace(
            failure.with_call(op, smallest, check.target.is_impl),
            finding=finding,
            call=call,
            shrunk_from=failure.call if failure.call != call else None,
            elements=elements(smallest),
        )
        try:
            path = self._save(probe, smallest)
        except (BadInput, Unsupported, OSError) as error:
            return replace(failure, remark=f"not saved: {error}", rerun=command or failure.rerun)
        replay = check.tally.command("--cases", str(path), *probe.timeout_options)
        return replace(failure, saved=str(path), rerun=command or replay)

    def _spellings(self, probe: _Probe, call: Arguments) -> Iterator[tuple[str, Arguments]]:
        """`opforge run` lines that come near the call, each with the call that it really makes."""
        op, target = probe.check.op, probe.check.target
        is_unnamed = target.name == "reference" or isinstance(target.name, NamedCallable)
        if self._sanitize or not probe.valid or is_unnamed:
            return
        name = shortest_name(self._catalog, op)
        options = [*(target.options if target.options != ["--backend", "cpu"] else [])]
        options += ["--registry", str(op.registry)] * (op.registry != REGISTRY)
        options += probe.timeout_options
        for all_values in (True, False):
            words = spell_call(op, call, all_values=all_values)
            command = " ".join(["opforge run", name, *words, shell_line(options)]).rstrip()
            if len(command) > LONGEST_COMMAND or not words:
                continue
            try:
                same_op, arguments = read_call(self._catalog, name, words, 0)
            except BadInput:
                continue
            if same_op is op and refusal_of(op, arguments) is None:
                yield command, arguments

    def _save(self, probe: _Probe, arguments: Arguments) -> Path:
        check = probe.check
        case = record(check.op, arguments, probe.valid)
        fields = case.fields
        if probe.valid:
            answers = probe.worker.answers(check.target, check.op, case)
            fields = fields | (answers or shapes_alone(check.op, arguments))
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        return save_case(self._folder or cache_subfolder("failures"), fields)


class _Probe:
    """Tries calls, by way of the file format, for a failure of the same kind as the one found."""

    def __init__(self, worker: Worker | InProcess, check: Check, failure: Failure) -> None:
        self.worker, self.check = worker, check
        self.valid = failure.ticket is not None and failure.ticket.valid
        self._signature = failure.finding.signature
        self._hangs = failure.finding.status is Status.HANG
        self.timeout_options = ["--timeout", f"{check.timeout:g}"] if self._hangs else []

    def fails(self, arguments: Arguments, alone: bool = False) -> bool:
        if alone:
            self.worker.restart()
        timeout = _HANG_WHILE_SHRINKING if self._hangs else SECONDS_FOR_ONE
        if alone and not self._hangs:
            timeout = self.check.timeout
        return self._attempt(arguments, min(timeout, self.check.timeout)) is not None

    def confirm(self, arguments: Arguments) -> Finding | None:
        """In a fresh process, as the user's rerun will be."""
        self.worker.restart()
        return self._attempt(arguments, self.check.timeout)

    def _attempt(self, arguments: Arguments, timeout: float) -> Finding | None:
        check = self.check
        case: Recorded = record(check.op, arguments, self.valid)
        try:
            attempt = self.worker.attempt(check.target, check.op, case, timeout)
        except BadInput:
            return None  # a user's reference may balk at a call that is never drawn
        finding = attempt.finding
        is_alike = finding.signature == self._signature and not attempt.heading.excuses(finding)
        return finding if is_alike else None
