"""`opforge check` on a model or a program: which step is wrong."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from opforge.checker.findings import Finding, Status
from opforge.checker.runs.localize import Pinned, Pinning
from opforge.checker.runs.steps import Place
from opforge.checker.runs.worker import Target
from opforge.checker.runs.workers import Nursery, Worker
from opforge.core.errors import BadInput, Unsupported
from opforge.core.spelling import counted
from opforge.core.tensor_files import TensorFile

from .options import open_catalog
from .output import print_json, progress, say
from .programs import prepare_with_inputs

if TYPE_CHECKING:
    from opforge.core.arrays import Array
    from opforge.core.graph import Graph
    from opforge.runner.catalog import Catalog

STEP_SECONDS = 120.0
_OP_OR_GLOB = re.compile(r"(\w+::)?[A-Za-z_*][\w.*?]*")


@dataclass(frozen=True)
class _Opener:
    path: Path
    words: tuple[str, ...]
    seed: int

    def __call__(self, catalog: Catalog) -> tuple[Graph, list[Array]]:
        prepared, inputs = prepare_with_inputs(self.path, catalog, self.words, True, self.seed)
        return prepared.written, inputs


def check_program(
    words: Sequence[str],
    targets: Sequence[Target],
    *,
    seed: int,
    timeout: float | None,
    sanitize: bool,
    failures: Path | None,
    as_json: bool,
) -> None:
    """`words` are the file, and then its inputs as for `run`, and any ops to check alone."""
    file, *rest = words
    patterns = [w for w in rest if _OP_OR_GLOB.fullmatch(w) and not TensorFile.named(w)]
    opener = _Opener(Path(file), tuple(word for word in rest if word not in patterns), seed)
    if ":" in targets[0].name and not patterns:
        impl = targets[0].name
        raise BadInput(f"name the op that {impl} implements: opforge check {file} OP --impl {impl}")
    catalog = open_catalog(targets[0].registry)
    program, _ = opener(catalog)  # so that bad input is reported as by any other command
    ops = {op.schema.name for op in catalog.select(patterns)} if patterns else None
    if ops is not None and not any(step.op.schema.name in ops for step in program.steps):
        hint = f"`opforge list --for {shlex.quote(file)}` shows its ops"
        raise BadInput(f"{file} has no step of {' or '.join(patterns)}; {hint}")

    options = ["--sanitize"] * sanitize + ["--timeout", f"{timeout or 0:g}"] * bool(timeout)
    reports = []
    with Nursery(targets, sanitize) as nursery, Worker(nursery) as worker:
        for target in targets:
            pinning = Pinning(worker, target, opener, timeout or STEP_SECONDS)
            pinned = pinning.run(ops, failures, lambda steps: progress(steps, "checking", _label))
            reports.append(_Report(program.name, pinned, options))
            if not as_json:
                reports[-1].print_text()
    failed = any(report.pinned.failed for report in reports)
    compared = any(report.compared for report in reports)
    if as_json:
        unsure = "inconclusive" if any(report.is_unsure for report in reports) else "not checked"
        status = "failed" if failed else "ok" if compared else unsure
        checks = [report.fields() for report in reports]
        print_json({"program": file, "seed": seed, "status": status, "checks": checks})
    if failed:
        raise typer.Exit(1)
    if not compared:
        raise Unsupported(f"no step was compared: {reports[0].pinned.steps[0][1].text}")


def _label(place: Place) -> str:
    op = place.op.removeprefix("aten::")
    return f"step {place.number}, {op}" + (f" in {place.module}" if place.module else "")


@dataclass(frozen=True)
class _Report:
    title: str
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
        pinned, target = self.pinned, self.pinned.target
        registry = ["--registry", str(target.registry)] if target.registry else []
        words = ["--cases", str(pinned.saved), *target.options, *registry, *self.options]
        return shlex.join(["opforge", "check", *words]) if pinned.saved else None

    def print_text(self) -> None:
        pinned, whole = self.pinned, self.pinned.whole
        where = f" {self.title} on {pinned.target.name}: "
        matched = f"{pinned.count(Status.PASSED)} of {counted(len(pinned.steps), 'step')} match"
        judge = pinned.target.foreign_judge or "the reference"
        if pinned.wrong:
            self._print_wrong_steps(where)
            say(f"  {matched} {judge}")
        elif whole and whole.failed:
            say(("FAIL", "bad"), f"{where}{matched} {judge}, but not the whole run: {whole.text}")
            self._print_output(whole)
            if place := pinned.whole_wrong_from:
                say(f"  folded and fused, it is wrong from {_label(place)}: {place.text}")
        else:
            also = ""
            if whole and whole.status is Status.PASSED:
                also = f"; so does the whole run, largest error {pinned.whole_error:.3g}"
                also += f" ({whole.text})" if whole.text else ""
            verdict = "ok" if self.compared else "inconclusive" if self.is_unsure else "ran"
            say((verdict, "good" if self.compared else "note"), f"{where}{matched} {judge}{also}")
            if whole and whole.status is not Status.PASSED:
                why = whole.text.partition("\n")[0].removesuffix(":")  # the steps have the rest
                say(f"  the whole run is {whole.status}: {why}")
        kinds: dict[tuple[Status, str], list[str]] = {}
        for place, finding in pinned.steps:
            if not finding.failed and finding.status is not Status.PASSED:
                kinds.setdefault((finding.status, place.op), []).append(finding.text)
        for (status, op), reasons in kinds.items():
            steps = f"{counted(len(reasons), 'step')} of {op.removeprefix('aten::')}"
            say(f"  {status}: {steps}: {reasons[0]}")

    def _print_wrong_steps(self, where: str) -> None:
        pinned = self.pinned
        (place, finding), *later = pinned.wrong
        say(("FAIL", "bad"), where, (_label(place), "bold"), f": {finding.text}")
        self._print_output(finding)
        counts = Counter(each.op.removeprefix("aten::") for each, _ in later)
        lines = {
            "step": place.text,
            "call": pinned.call,
            "saved": pinned.saved,
            "not saved": pinned.not_saved,
            "rerun": self.rerun,
            "also wrong": ", ".join(f"{counted(n, 'step')} of {op}" for op, n in counts.items()),
        }
        for key, text in lines.items():
            if text:
                say(f"  {key}: {text}")

    def _print_output(self, finding: Finding) -> None:
        for line in finding.output.splitlines():
            say(f"  | {line}")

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
