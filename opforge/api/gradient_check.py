"""`check(..., gradients=True)` for ops: each gradient, beside finite differences."""

from __future__ import annotations

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opforge.checker.cases.sequence import valid_call
from opforge.checker.cases.valid import accepted_dtypes
from opforge.checker.findings import Finding, Status
from opforge.checker.tensors import tensors_in
from opforge.checker.verdict import gradients
from opforge.checker.verdict.trial import show_call
from opforge.core import dtypes as all_dtypes
from opforge.core.binding import Arguments
from opforge.core.errors import BadInput
from opforge.core.op import OpDef
from opforge.core.spelling import counted
from opforge.runner.backends import get_backend
from opforge.runner.backends.reference import has_reference
from opforge.runner.catalog import Catalog, Gradient

from .check_report import CheckReport, Failure, failure_fields

USUAL_COUNT = 20
_TRIES = 4  # generated calls for each that is wanted, as some are too large or have no floats


@dataclass
class GradientCheck:
    """One op on one backend."""

    op: str
    backend: str
    counts: Counter[Status] = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)
    reason: str = ""  # why a call, or the op, was not compared

    @property
    def compared(self) -> int:
        return self.counts[Status.PASSED] + self.counts[Status.WRONG]

    @property
    def status(self) -> str:
        return "FAIL" if self.failures else "ok" if self.compared else f"not checked: {self.reason}"


@dataclass(frozen=True, repr=False)
class GradientReport(CheckReport):
    checks: Sequence[GradientCheck]

    @property
    def ok(self) -> bool:
        return not self.failed and bool(self.compared)

    @property
    def compared(self) -> int:
        return sum(check.compared for check in self.checks)

    @property
    def failures(self) -> list[Failure]:
        return [failure for check in self.checks for failure in check.failures[:1]]

    def summary(self) -> str:
        failed = sum(len(check.failures) for check in self.checks)
        others = sum((check.counts for check in self.checks), Counter[Status]())
        rest = (
            f", {others[s]} {s}" for s in (Status.INCONCLUSIVE, Status.UNSUPPORTED) if others[s]
        )
        return f"{counted(self.compared, 'gradient')} compared, {failed} failed{''.join(rest)}"

    def why_nothing_was_compared(self) -> str:
        return f"{self.checks[0].op}: {self.checks[0].reason}"

    def as_dict(self) -> dict[str, Any]:
        checks = [
            {
                "op": check.op,
                "backend": check.backend,
                "status": check.status,
                "compared": check.compared,
                "failures": [failure_fields(each) for each in check.failures],
            }
            for check in self.checks
        ]
        return {"passed": self.ok, "compared": self.compared, "checks": checks}


@dataclass(frozen=True)
class Calls:
    seed: int
    count: int | None
    only: int | None
    dtypes: Sequence[str]

    def of(self, op: OpDef) -> Iterator[tuple[int, Arguments, np.random.Generator]]:
        floats = [name for name in accepted_dtypes(op) if name in all_dtypes.FLOATS]
        usual = [name for name in floats if name in ("float32", "float64")] or floats
        chosen = [name for name in floats if name in self.dtypes] if self.dtypes else usual
        tries = range(_TRIES * (self.count or USUAL_COUNT)) if self.only is None else [self.only]
        for index in tries if chosen else ():
            drawn = valid_call(op, self.seed, index, chosen[index % len(chosen)])
            sizes = [x.size for x in tensors_in(drawn)] + [x.numel for x in op.plan(drawn).outputs]
            rng = np.random.default_rng([self.seed, index])
            if sum(sizes) <= gradients.MOST_ELEMENTS and (
                plain := gradients.with_plain_values(op, drawn, rng)
            ):
                yield index, plain, rng


def differentiated_ops(catalog: Catalog, patterns: Sequence[str], are_all: bool) -> list[OpDef]:
    """A pattern names a gradient or, with `are_all`, may name its op."""
    forward = {pattern: catalog.differentiated(pattern) for pattern in patterns}
    plain = [pattern for pattern in patterns if not forward[pattern]]
    if plain and not are_all:
        raise BadInput(f"check {plain[0]} and the gradients in separate runs")
    chosen = catalog.select(plain) if plain or not patterns else []
    return [*dict.fromkeys(itertools.chain(chosen, *forward.values()))]


def check_gradients(
    catalog: Catalog, ops: Sequence[OpDef], backends: Sequence[str], calls: Calls
) -> GradientReport:
    checks = []
    for (op, gradient), backend in itertools.product(catalog.gradients(ops).items(), backends):
        checks.append(check := GradientCheck(op.schema.name.removeprefix("aten::"), backend))
        if isinstance(gradient, str):
            check.reason = f"it has no gradient: {gradient}"
        elif not has_reference(op):
            check.reason = "its entry names no reference"
        else:
            check.reason = "no generated call is small and has finite results of floats"
            _run(check, op, gradient, calls, catalog)
    return GradientReport(checks)


def _run(
    check: GradientCheck, op: OpDef, gradient: Gradient, calls: Calls, catalog: Catalog
) -> None:
    for index, arguments, rng in calls.of(op):
        finding: Finding = gradients.verdict(
            op, gradient, arguments, get_backend(check.backend), rng
        )
        if finding.status is Status.SKIPPED:
            continue
        check.counts[finding.status] += 1
        if finding.failed:
            words = [check.op, "--gradients", "--backend", check.backend, "--seed", str(calls.seed)]
            words += ["--dtype", ",".join(calls.dtypes)] * bool(calls.dtypes)
            words += ["--registry", str(catalog.registry)] * bool(catalog.registry)
            rerun = f"opforge check {shlex.join(words)} --only {index}"
            failure = Failure(check.op, check.backend, finding, show_call(op, arguments), rerun)
            check.failures.append(failure.with_call(op, arguments, is_impl=False))
        elif finding.text:
            check.reason = finding.text
        if check.counts.total() == (calls.count or USUAL_COUNT):
            return
