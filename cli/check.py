"""`opforge check`: drawn calls, valid and invalid, on each chosen op and backend."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ..generator.errors import Unsupported
from .options import Json, Patterns, Registry, Seed, complete_backend, open_catalog
from .output import counted, print_json, print_table, progress, say

if TYPE_CHECKING:
    from ..runner.checking.check import Failure, Report

_FAILURES_SHOWN = 3  # for each op and backend


@dataclass(frozen=True)
class Outcome:
    op: str
    backend: str
    valid: Report
    invalid: Report

    @property
    def failures(self) -> list[Failure]:
        return self.valid.failures + self.invalid.failures

    @property
    def unsupported(self) -> int:
        return self.valid.unsupported + self.invalid.unsupported

    @property
    def status(self) -> str:
        """Refusals alone make no pass: both sides of that comparison come from the registry."""
        if self.failures:
            return "FAIL"
        if self.valid.compared:
            return "ok"
        if self.valid.expected:
            return "expected to fail"
        return "not checked: no reference" if self.valid.unchecked else "unsupported"


def check(
    patterns: Patterns = None,
    backend: Annotated[
        str,
        typer.Option(
            "--backend",
            "-b",
            metavar="NAME|all",
            help="Where to run; `all` is every backend but the reference, which is the judge.",
            autocompletion=complete_backend,
        ),
    ] = "cpu",
    seed: Seed = 0,
    count: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Valid calls for each op (100), and as many invalid."
        ),
    ] = None,
    only: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Draw just the calls with this number, to rerun one."
        ),
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Check ops on drawn calls: results against the reference, and refusals against the rules."""
    from ..runner.backends import BACKENDS, get_backend
    from ..runner.checking.check import DEFAULT_COUNT, check_invalid, check_valid
    from ..runner.checking.expected_failures import expected_failures, naming_no_op

    names = [name for name in BACKENDS if name != "reference"] if backend == "all" else [backend]
    backends = [get_backend(name) for name in names]
    catalog = open_catalog(registry)
    ops = catalog.select(patterns or [])
    stray = [
        advice
        for path in dict.fromkeys(op.registry for op in ops)
        for name in names
        for advice in naming_no_op(expected_failures(path, name), catalog.names)
    ]
    first, count = (0, count or DEFAULT_COUNT) if only is None else (only, 1)
    pairs = [(op, each) for op in ops for each in backends]
    outcomes = [
        Outcome(
            op.schema.name.removeprefix("aten::"),
            each.name,
            check_valid(op, each, seed, count, first=first),
            check_invalid(op, each, seed, count, first=first),
        )
        for op, each in progress(pairs, "checking", lambda pair: pair[0].schema.short_name)
    ]

    failed = bool(stray) or any(outcome.failures for outcome in outcomes)
    passed = not failed and any(outcome.valid.compared for outcome in outcomes)
    if as_json:
        checks = [{"status": outcome.status, **asdict(outcome)} for outcome in outcomes]
        print_json(
            {
                "passed": passed,
                "seed": seed,
                **_totals(outcomes),
                "stray_expected_failures": stray,
                "checks": checks,
            }
        )
    else:
        _print_report(outcomes, stray, passed)
    if failed:
        raise typer.Exit(1)
    if not passed:
        reason = outcomes[0].valid.unsupported_reason or f"{outcomes[0].op} has no reference"
        raise Unsupported(f"no result was compared: {reason}")


def _totals(outcomes: list[Outcome]) -> dict[str, int]:
    return {
        "compared": sum(outcome.valid.compared for outcome in outcomes),
        "refusals": sum(outcome.invalid.compared for outcome in outcomes),
        "unsupported": sum(outcome.unsupported for outcome in outcomes),
        "unchecked": sum(outcome.valid.unchecked for outcome in outcomes),
        "expected_failures": sum(outcome.valid.expected for outcome in outcomes),
        "failed": sum(len(outcome.failures) for outcome in outcomes),
    }


def _print_report(outcomes: list[Outcome], stray: list[str], passed: bool) -> None:
    rows = [["op", "backend", "results", "refusals", "unsupported", "failed", "status"]]
    for each in outcomes:
        counts = (each.valid.compared, each.invalid.compared, each.unsupported, len(each.failures))
        rows.append([each.op, each.backend, *map(str, counts), each.status])
    print_table(rows)
    say()
    for each in outcomes:
        for failure in each.failures[:_FAILURES_SHOWN]:
            say(("FAIL", "bad"), str(failure).removeprefix("FAIL"))
        if (hidden := len(each.failures) - _FAILURES_SHOWN) > 0:
            say(f"  and {hidden} more of {each.op} on {each.backend}; --json lists them all")
        if passed and each.valid.unsupported_reason:
            say(f"unsupported: {each.op} on {each.backend}: {each.valid.unsupported_reason}")
    for advice in stray:
        say(("FAIL", "bad"), f" {advice}")

    totals = _totals(outcomes)
    parts = [
        f"{counted(totals['compared'], 'result')} and {counted(totals['refusals'], 'refusal')} "
        f"compared, {totals['failed']} failed"
    ]
    if totals["expected_failures"]:
        parts.append(f"{totals['expected_failures']} expected to fail")
    if totals["unsupported"]:
        parts.append(f"{totals['unsupported']} unsupported")
    if totals["unchecked"]:
        parts.append(f"{totals['unchecked']} not checked for want of a reference")
    verdict = "passed" if passed else "failed" if totals["failed"] or stray else "not checked"
    say((verdict, "good" if passed else "bad"), f": {', '.join(parts)}")
