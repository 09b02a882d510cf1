"""What `opforge check` and `opforge bench` print of a kernel and a reference function."""

from __future__ import annotations

from typing import Any

from opforge.core.quoting import one_line

from .output import format_seconds, print_json, print_table, say


def print_pair(report: Any) -> None:
    for failure in report.failures:
        say(("FAIL", "bad"), str(failure).removeprefix("FAIL"))
    if report.ok or report.failed:
        for kind in ("unsupported", "inconclusive"):
            if reason := getattr(report.tally, f"{kind}_reason"):
                say(one_line(f"{kind}: {reason}"))
    verdict = "passed" if report.ok else "failed" if report.failed else report.status
    say((verdict, "good" if report.ok else "bad"), f": {report.summary()}")


def print_timings(report: Any, as_json: bool) -> None:
    if as_json:
        print_json(report.as_dict())
        return
    print_pair(report.check)
    rows = [
        [
            *map(format_seconds, (each.kernel_seconds, each.reference_seconds)),
            f"{each.ratio:.2f}x",
            f"{each.spread:.0%}",
            each.device,
            each.call,
        ]
        for each in report.measurements
    ]
    if rows:
        print_table([["kernel", "reference", "ratio", "spread", "device", "example"], *rows])
