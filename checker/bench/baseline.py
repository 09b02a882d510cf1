"""Sets our times beside those of an earlier report."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput
from opforge.core.spelling import option

from .figures import Measurement
from .library import OURS
from .report import FORMAT, VERSION
from .report_keys import vet_keys

Run = tuple[str, str, int]  # the workload, the backend and the thread count
Key = tuple[str, int]  # a call, and how many before it read the same


@dataclass(frozen=True)
class Baseline:
    path: Path
    cpu: str
    seconds: dict[Run, dict[Key, float]]

    def covers(self, run: Run, calls: Iterable[str]) -> bool:
        return any(key in self.seconds.get(run, {}) for key in _keys(calls))

    def apply_to(self, measurement: Measurement) -> None:
        run = measurement.workload, measurement.backend, measurement.threads
        keys = _keys(row.call for row in measurement.rows)
        for row, key in zip(measurement.rows, keys, strict=True):
            row.baseline_seconds = self.seconds.get(run, {}).get(key)


def read_baseline(path: Path) -> Baseline:
    try:
        content = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        report = json.loads(text)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is damaged: it is not JSON ({error})") from error
    is_report = isinstance(report, dict) and (
        report["format"] == FORMAT if "format" in report else "measurements" in report
    )
    if not is_report:
        saving = option("opforge.bench(save=...)", "opforge bench --save FILE")
        raise BadInput(f"{path} is no baseline; `{saving}` writes one")
    if type(version := report.get("version")) is int and version > VERSION:
        newer = f"format version {version}, newer than the {VERSION} that this opforge reads"
        raise BadInput(f"{path} is a benchmark result of {newer}; upgrade opforge")
    match report.get("measurements"):
        case [{"program": program}, *_]:
            raise BadInput(f"{path} times the program {program}, but a baseline times calls")
    vet_keys(path, text)
    if version != VERSION:
        found = json.dumps(version)
        raise BadInput(f"{path} has format version {found}, but this opforge reads {VERSION}")
    try:
        _field(report, "format", str)
        runs = dict(map(_times, _field(report, "measurements", list)))
        return Baseline(path, _field(report, "cpu", str), runs)
    except BadInput as error:
        raise BadInput(f"{path} is damaged: {error}") from error


def _times(measurement: Any) -> tuple[Run, dict[Key, float]]:
    workload, backend = (_field(measurement, name, str) for name in ("workload", "backend"))
    rows = _field(measurement, "rows", list)
    times = {}
    for row, key in zip(rows, _keys(_field(row, "call", str) for row in rows), strict=True):
        if OURS in (seconds := _field(row, "seconds", dict)):
            time = seconds[OURS]
            if type(time) not in (int, float) or not 1e-12 < time < 1e9:
                raise BadInput(f"the time of {key[0]} is {json.dumps(time)}")
            times[key] = float(time)
    return (workload, backend, _field(measurement, "threads", int)), times


def _field(holder: Any, name: str, kind: type) -> Any:
    if not isinstance(holder, dict) or type(holder.get(name)) is not kind:
        raise BadInput(f'a "{name}" is missing, or is no {kind.__name__}')
    return holder[name]


def _keys(calls: Iterable[str]) -> list[Key]:
    seen: Counter[str] = Counter()
    keys = []
    for call in calls:
        keys.append((call, seen[call]))
        seen[call] += 1
    return keys
