"""`opforge bench --backend vulkan`: index widths and storages, by the device's timestamps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from opforge.checker.bench.device import (
    BACKENDS,
    INDEX_BITS,
    TARGET_SHARE,
    DeviceMeasurement,
    DeviceRow,
    Timing,
    measure_on_device,
)
from opforge.checker.bench.workloads import Workload
from opforge.core.spelling import counted
from opforge.runner.backends.vulkan.host import Device, open_device

from .bench_report import print_failures
from .output import format_seconds, print_json, print_table, progress, say

_COLUMNS = [f"{storage} {bits}" for storage in BACKENDS for bits in INDEX_BITS]
_MOST_NAMED = 3


def bench_on_device(workloads: Sequence[Workload], as_json: bool) -> bool:
    """Whether every result was right."""
    device = open_device()
    if not as_json:
        say((device.name, "bold"), (f"  ({device.kind}; {device.driver})", "faint"))
        for warning in _warnings(device):
            say(("note: ", "note"), warning)
    measurements = []
    for workload in workloads:
        measurements.append(measure_on_device(device, workload, progress))
        if not as_json:
            _print_measurement(measurements[-1], device)
    if as_json:
        print_json(
            {
                "device": {"name": device.name, "kind": device.kind, "driver": device.driver},
                "warnings": _warnings(device),
                "target_copy_share": TARGET_SHARE,
                "measurements": [*map(asdict, measurements)],
            }
        )
    return not any(measurement.failures for measurement in measurements)


def _warnings(device: Device) -> list[str]:
    warnings = []
    if device.is_software:
        warnings.append("this device is software on the CPU; its figures say nothing about GPUs")
    if device.validation != "off":
        warnings.append("validation is on, and may slow shaders; unset OPFORGE_VULKAN_VALIDATE")
    return warnings


def _print_measurement(measurement: DeviceMeasurement, device: Device) -> None:
    say()
    say((measurement.workload, "bold"), ": time on the device, without transfers")
    if measurement.failures:
        print_failures(measurement.failures)
        return
    rows = measurement.rows
    print_table([["count", *_COLUMNS, "32/16", "buf/tex", "call"], *map(_times, rows)])
    say(
        (
            "32/16 is on buffers, and buf/tex is of each one's best; above 1x the second wins",
            "faint",
        )
    )
    _print_notes(rows)
    if large := [row for row in rows if row.copy_bandwidth]:
        target = f"the target{' on a GPU' * device.is_software} is {TARGET_SHARE:.0%}"
        say()
        say(("share of the bandwidth of a plain copy", "bold"), f" of as many bytes; {target}")
        print_table([["copy", *_COLUMNS, "call"], *map(_shares, large)])


def _times(row: DeviceRow) -> list[str]:
    def best(storage: str, widths: Sequence[int] = INDEX_BITS) -> float | None:
        chosen = [t for t in row.timings if t.storage == storage and t.index_bits in widths]
        return min((t.seconds for t in chosen if t.seconds), default=None)

    return [
        str(row.count),
        *("-" if t.seconds is None else format_seconds(t.seconds) for t in row.timings),
        _ratio(best("buffers", [32]), best("buffers", [16])),
        _ratio(best("buffers"), best("textures")),
        row.call + ("" if row.checked else "  (not checked: no reference)"),
    ]


def _ratio(first: float | None, second: float | None) -> str:
    return f"{first / second:.2f}x" if first and second else "-"


def _shares(row: DeviceRow) -> list[str]:
    assert row.copy_bandwidth is not None
    shares = ("-" if t.copy_share is None else f"{t.copy_share:.0%}" for t in row.timings)
    return [f"{row.copy_bandwidth / 1e9:.1f} GB/s", *shares, row.call]


def _print_notes(rows: Sequence[DeviceRow]) -> None:
    calls: dict[str, dict[str, None]] = {}
    for row in rows:
        for timing in row.timings:
            if timing.note:
                calls.setdefault(_note(timing), {})[row.call] = None
    for note, named in calls.items():
        which = "; ".join(named) if len(named) <= _MOST_NAMED else counted(len(named), "call")
        say(("note: ", "note"), f"{note} ({which})")


def _note(timing: Timing) -> str:
    return f"on {timing.storage}, {timing.note}" if timing.is_supported else str(timing.note)
