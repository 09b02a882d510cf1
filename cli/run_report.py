"""What `opforge run` prints."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.api.running import RunReport
from opforge.core.arrays import Array, describe, is_from_ml_dtypes
from opforge.core.spelling import counted, format_megabytes

from .output import format_seconds, print_json, say

MOST_LISTED = 8  # tensors of a list
WHOLE_UP_TO = 64  # a tensor of no more elements is shown in full


def print_text(report: RunReport) -> None:
    subject, outcome = report.subject, report.outcome
    state = set(subject.state)
    given = (x for x in subject.arguments.items() if x[1] is not None and x[0] not in state)
    say((subject.title, "bold"), f"({', '.join(f'{n}={_shown(value)}' for n, value in given)})")
    tensors = [(name, array) for name, array in outcome.tensors.items() if name not in state]
    for name, array in tensors[:MOST_LISTED]:
        remark = "  written in place" if name in outcome.written else ""
        say(f"  {name}: ", (describe(array), "bold"), (remark, "faint"))
        if array.size and name not in subject.undefined:
            say(preview(array, indent=4))
    if len(tensors) > MOST_LISTED:
        say(f"  and {len(tensors) - MOST_LISTED} more; --json and --save have them all")
    if state:
        say(f"  state: {_summed_up(subject.arguments, outcome.tensors, state)}")
    if report.saved_to:
        say(f"saved {_listed(report.saved_names) or 'no tensors'} to {report.saved_to}")
    _print_verdict(report)


def _summed_up(before: dict[str, Array], after: dict[str, Array], names: set[str]) -> str:
    size = sum(before[name].nbytes for name in names)
    changed = sum(before[x].tobytes() != after[x].tobytes() for x in names if x in after)
    shown = format_megabytes(size) if size >= 100_000 else counted(size, "byte")
    return f"{counted(len(names), 'buffer')} of {shown} in all; the call changed {changed}"


def _print_verdict(report: RunReport) -> None:
    comparison, basis = report.outcome.comparison, report.outcome.basis
    where = f" {report.subject.title} on {report.backend}: "
    took = "" if report.seconds is None else f"; {format_seconds(report.seconds)} per warm call"
    if comparison is None:
        say(("ran", "note"), f"{where}not checked, as {basis}{took}")
    elif comparison.failed:
        say(("FAIL", "bad"), f"{where}{comparison.problem}")
        if report.outcome.tensors:
            say(f"  {_errors(comparison.largest_error, comparison.allowed)}, against {basis}")
        say(f"  rerun: {report.command}")
    elif comparison.doubt:
        say(("inconclusive", "note"), f"{where}{comparison.doubt}{took}")
    elif _has_values(report):
        error = _errors(comparison.largest_error, comparison.allowed)
        if report.subject.undefined:
            error += f" (the contents of {_listed([*report.subject.undefined])} are undefined)"
        say(("ok", "good"), f"{where}matches {basis}, {error}{took}")
    else:
        checked = f"only shape and dtype were checked against {basis}"
        say(("ok", "good"), f"{where}the contents are undefined, so {checked}{took}")


def _has_values(report: RunReport) -> bool:
    return not report.subject.undefined or bool(
        report.outcome.tensors.keys() - report.subject.undefined
    )


def print_fields(report: RunReport) -> None:
    subject, outcome, comparison = report.subject, report.outcome, report.outcome.comparison
    has_values = _has_values(report)
    print_json(
        {
            **subject.identity,
            "backend": report.backend,
            "seed": report.seed,
            "command": report.command,
            "status": outcome.status,
            "checked": comparison and ("values" if has_values else "shape and dtype"),
            "against": outcome.basis if comparison else None,
            "problem": comparison.problem if comparison else None,
            "not_checked_because": None if comparison else outcome.basis,
            "inconclusive_because": comparison.doubt if comparison else None,
            "allowed_error": comparison.allowed if comparison and has_values else None,
            "largest_error": comparison.largest_error if comparison and has_values else None,
            "seconds": report.seconds,
            "arguments": {name: _fields(value) for name, value in subject.arguments.items()},
            "results": _entries(outcome.results, subject.undefined),
            "written": _entries(outcome.written, subject.undefined),
            "saved": report.saved_to,
        }
    )


def _errors(largest: float, allowed: float | None) -> str:
    return f"largest error {largest:.3g}" + ("" if allowed is None else f", allowed {allowed:.3g}")


def preview(array: Array, indent: int) -> str:
    """All of a small tensor; of a large one, the corners of its first matrix."""
    lead = ""
    if array.size > WHOLE_UP_TO and array.ndim > 2:
        lead = f"[{'0,' * (array.ndim - 2)}:,:] = "
        array = array[(0,) * (array.ndim - 2)]
    if is_from_ml_dtypes(array.dtype):
        array = array.astype(np.float32)
    lead = " " * indent + lead
    with np.errstate(all="ignore"):
        return lead + np.array2string(
            array,
            max_line_width=100,
            precision=4,
            separator=", ",
            prefix=lead,
            threshold=WHOLE_UP_TO if array.size > WHOLE_UP_TO else sys.maxsize,
            edgeitems=2 if array.ndim > 1 else 3,
        )


def _listed(words: list[str]) -> str:
    hidden = len(words) - MOST_LISTED
    return ", ".join(words[:MOST_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


def _shown(value: object) -> str:
    if isinstance(value, list):
        return f"[{_listed([_shown(item) for item in value])}]"
    return describe(value) if isinstance(value, np.ndarray) else str(value)


def _fields(value: Any) -> Any:
    if isinstance(value, list):
        return [_fields(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": value.shape}
    return value.name if isinstance(value, np.dtype) else value


def _entries(tensors: dict[str, Array], undefined: Sequence[str]) -> list[dict[str, Any]]:
    """Each preview holds the first elements in row-major order."""
    return [
        {
            "name": name,
            **_fields(array),
            "preview": None if name in undefined else array.flat[:WHOLE_UP_TO],
        }
        for name, array in tensors.items()
    ]
