"""Measurements as JSON and as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict

from .figures import Measurement, Row
from .library import OURS

FORMAT = "opforge bench"
VERSION = 1
FIGURES = ("spread", "ratio", "gb_per_second", "gflop_per_second", "share_of_limit")
_COLUMNS = (
    *("workload", "backend", "threads", "call", "count", "library", "seconds"),
    *(*FIGURES, "baseline_seconds", "skipped"),
)


def as_fields(measurements: Sequence[Measurement], cpu: str, avx2: bool) -> dict[str, object]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "cpu": cpu,
        "limited_to_avx2": avx2,
        "measurements": [*map(_measurement_fields, measurements)],
    }


def as_csv(measurements: Sequence[Measurement]) -> str:
    """A line for each call in each library."""
    lines: list[dict[str, object]] = []
    for each in measurements:
        run = {"workload": each.workload, "backend": each.backend, "threads": each.threads}
        for row in each.rows:
            call = {**run, "call": row.call, "count": row.count}
            for library, seconds in row.seconds.items():
                timed = {"library": library, "seconds": seconds, **_figures(each, row, library)}
                earlier = row.baseline_seconds if library == OURS else None
                lines.append({**call, **timed, "baseline_seconds": earlier})
            for library, reason in row.skipped.items():
                lines.append({**call, "library": library, "skipped": reason})
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in line.items()} for line in lines)
    return text.getvalue()


def _cell(value: object) -> object:
    """Text that no spreadsheet takes for a formula, even one that splits cells at semicolons."""
    if not isinstance(value, str):
        return value
    plain = "".join(character if character.isprintable() else " " for character in value)
    return re.sub(r"(^|;)(?=[ \"]*[-+=@])", r"\1'", plain)


def _measurement_fields(measurement: Measurement) -> dict[str, object]:
    fields = asdict(measurement)
    for row, listed in zip(measurement.rows, fields["rows"], strict=True):
        listed["figures"] = {name: _figures(measurement, row, name) for name in row.seconds}
    summaries = {peer: asdict(measurement.summary(peer)) for peer in measurement.compared}
    return {**fields, "summaries": summaries}


def _figures(measurement: Measurement, row: Row, library: str) -> dict[str, float | None]:
    seconds, bound = row.seconds[library], measurement.limits.bound(row.work)
    return {
        "spread": row.spread(library),
        "ratio": row.ratio(library),
        "gb_per_second": row.work.bytes_moved / seconds / 1e9 or None,
        "gflop_per_second": row.work.flops / seconds / 1e9 or None,
        "share_of_limit": bound[0] / seconds or None if bound else None,
    }
