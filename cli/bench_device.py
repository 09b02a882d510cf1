"""`opforge bench --backend vulkan`: index widths and storages, by the device's timestamps."""

from __future__ import annotations

from collections.abc import Sequence

from opforge.checker.bench.device import (
    BACKENDS,
    INDEX_BITS,
    TARGET_SHARE,
    DeviceMeasurement,
    DeviceRow,
    Timing,
    warnings_about,
)
from opforge.core.spelling import counted
from opforge.runner.backends.vulkan.host import Device

from .bench_report import print_failures
from .output import format_seconds, print_table, say

_COLUMNS = [f"{storage} {bits}" for storage in BACKENDS for bits in INDEX_BITS]
_MOST_NAMED = 3


def print_device(device: Device) -> None:
    say((device.name, "bold"), (f"  ({device.kind}; {device.driver})", "faint"))
    for warning in warnings_about(device):
        say(("note: ", "note"), warning)


def print_on_device(measurement: DeviceMeasurement, device: Device) -> None:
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
