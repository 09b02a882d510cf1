"""`check` on a model or a program: which step is wrong."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opforge.checker.arguments.calls import Args
from opforge.checker.arguments.programs import Prepared, open_with_inputs
from opforge.checker.findings import Finding as Finding
from opforge.checker.findings import Status as Status
from opforge.checker.runs.flow_run import sampled
from opforge.checker.runs.in_process import InProcess
from opforge.checker.runs.localize import Pinned, Pinning
from opforge.checker.runs.steps import Place
from opforge.checker.runs.tally import Failure, rerun_line
from opforge.checker.runs.worker import Target
from opforge.checker.runs.workers import Worker
from opforge.core.arrays import Array
from opforge.core.errors import BadInput
from opforge.core.graph import Graph
from opforge.core.spelling import counted, option
from opforge.runner.catalog import Catalog

from .check_report import CheckReport
from .observer import Observer
from .parameters import Names, names_of

STEP_SECONDS = 120.0


@dataclass(frozen=True)
class _Opener:
    file: str
    seed: int
    args: Args | None = field(compare=False)  # the same for as long as a worker lives

    def __call__(self, catalog: Catalog) -> tuple[Graph, list[Array]]:
        prepared, inputs = open_with_inputs(Path(self.file), catalog, self.args, True, self.seed)
        if isinstance(prepared, Prepared):
            return prepared.written, inputs
        return sampled(prepared.flow, inputs)


@dataclass(frozen=True)
class Program:
    opener: _Opener
    catalog: Catalog
    name: str
    ops: set[str] | None  # those whose steps are checked; None for all


def open_program(
    catalog: Catalog,
    file: str,
    args: Args | None,
    ops: Names | None,
    impl: str | None,
    seed: int,
    observer: Observer,
) -> Program:
    """Reads it here first, so that bad input is reported before any worker starts."""
    patterns = names_of("ops", ops)
    if impl and ":" in impl and not patterns:
        example = option("give ops=OP", f"opforge check {file} OP --impl {impl}")
        raise BadInput(f"name the op that {impl} implements: {example}")
    prepared = open_with_inputs(Path(file), catalog, args, True, seed, observer.note)[0]
    program = prepared.written if isinstance(prepared, Prepared) else prepared.listed
    if not isinstance(prepared, Prepared):
        observer.note("only the steps that these inputs reach are checked, and a loop's first turn")
    chosen = {op.schema.name for op in catalog.select(patterns)} if patterns else None
    if chosen is not None and not any(step.op.schema.name in chosen for step in program.steps):
        listing = option(f"opforge.survey({file!r})", f"opforge list --for {shlex.quote(file)}")
        raise BadInput(f"{file} has no step of {' or '.join(patterns)}; `{listing}` shows its ops")
    return Program(_Opener(file, seed, args), catalog, program.name, chosen)


def check_program(
    program: Program,
    worker: Worker | InProcess,
    targets: Sequence[Target],
    timeout: float | None,
    failures: Path | None,
    options: Sequence[str],
    observer: Observer,
) -> ProgramReport:
    report = ProgramReport(program, [])
    for target in targets:
        pinning = Pinning(worker, target, program.opener, timeout or STEP_SECONDS)
        pinned = pinning.run(program.ops, failures, lambda s: observer.track(s, "checking", str))
        report.checks.append(ProgramCheck(program, pinned, options))
        observer.reported(report, is_whole=False)
    observer.reported(report, is_whole=True)
    return report


@dataclass(frozen=True, repr=False)
class ProgramReport(CheckReport):
    """Of a model or a program. Each of `checks` is one backend."""

    program: Program
    checks: list[ProgramCheck]

    @property
    def ok(self) -> bool:
        return not self.failures and any(check.compared for check in self.checks)

    @property
    def compared(self) -> int:
        return sum(c.pinned.count(Status.PASSED) + len(c.pinned.wrong) for c in self.checks)

    @property
    def failures(self) -> list[Failure]:
        return [check.failure() for check in self.checks if check.pinned.failed]

    def summary(self) -> str:
        wrong = sum(len(check.pinned.wrong) for check in self.checks)
        return f"{counted(self.compared, 'step')} compared, {wrong} failed"

    def why_nothing_was_compared(self) -> str:
        return self.checks[0].pinned.steps[0][1].text

    def as_dict(self) -> dict[str, Any]:
        unsure = "inconclusive" if any(check.is_unsure for check in self.checks) else "not checked"
        return {
            "program": self.program.opener.file,
            "seed": self.program.opener.seed,
            "status": "ok" if self.ok else "failed" if self.failures else unsure,
            "checks": [check.fields() for check in self.checks],
        }


@dataclass(frozen=True)
class ProgramCheck:
    program: Program
    pinned: Pinned
    options: Sequence[str]

    @property
    def compared(self) -> bool:
        pinned = self.pinned
        return (
            bool(pinned.count(Status.PASSED)) or not pinned.steps or self._whole_is(Status.PASSED)
        )

    @property
    def is_unsure(self) -> bool:
        return bool(self.pinned.count(Status.INCONCLUSIVE)) or self._whole_is(Status.INCONCLUSIVE)

    def _whole_is(self, status: Status) -> bool:
        return self.pinned.whole is not None and self.pinned.whole.status is status

    @property
    def rerun(self) -> str | None:
        pinned, registry = self.pinned, self.program.catalog.registry
        words = ["--cases", str(pinned.saved), *pinned.target.options]
        words += ["--registry", str(registry)] * bool(registry)
        return rerun_line(None, [*words, *self.options]) if pinned.saved else None

    def failure(self) -> Failure:
        """The first wrong step, or else the whole run."""
        pinned, name = self.pinned, self.pinned.target.name
        if not pinned.wrong:
            assert pinned.whole is not None
            place = pinned.whole_wrong_from
            remark = f"folded and fused, it is wrong from {place}" if place else None
            return Failure(self.program.name, name, pinned.whole, "", "", remark=remark)
        (place, finding), saved = pinned.wrong[0], str(pinned.saved) if pinned.saved else None
        op, call = place.op.removeprefix("aten::"), pinned.call or ""
        failure = Failure(op, name, finding, call, self.rerun or "", saved=saved, remark=str(place))
        found = self.program.catalog.op(place.op)
        return failure.with_call(found, pinned.arguments or {}, pinned.target.is_impl)

    def fields(self) -> dict[str, Any]:
        pinned, first, whole = self.pinned, None, None
        if pinned.wrong:
            saved = {"call": pinned.call, "saved": pinned.saved, "rerun": self.rerun}
            first = _step_fields(*pinned.wrong[0]) | saved
        if pinned.whole:
            place = pinned.whole_wrong_from
            whole = {
                "status": pinned.whole.status,
                "problem": None if self._whole_is(Status.PASSED) else pinned.whole.text,
                "largest_error": pinned.whole_error,
                "wrong_from": place and _step_fields(place, pinned.whole),
            }
        return {
            "backend": pinned.target.name,
            "steps": len(pinned.steps),
            "passed": pinned.count(Status.PASSED),
            "failed": len(pinned.wrong),
            "inconclusive": pinned.count(Status.INCONCLUSIVE),
            "first_wrong": first,
            "not_passed": [_step_fields(*s) for s in pinned.steps if s[1].status != Status.PASSED],
            "whole": whole,
        }


def _step_fields(place: Place, finding: Finding) -> dict[str, Any]:
    named = {"step": place.number, "op": place.op, "module": place.module, "text": place.text}
    return named | {"status": finding.status, "problem": finding.text}
