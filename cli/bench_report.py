"""What `opforge bench` prints of calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from opforge.checker.bench.figures import BASELINE, Measurement, Row
from opforge.checker.bench.library import OURS
from opforge.checker.bench.limits import Limits
from opforge.core.spelling import counted

from .output import format_seconds, print_table, say

_MOST_NAMED = 4


def print_failures(failures: Sequence[str]) -> None:
    for failure in failures:
        say(("FAIL", "bad"), f" {failure}")
    say("nothing was timed")


def print_calls(measurement: Measurement, cpu: str) -> None:
    where = f"{measurement.backend}, {counted(measurement.threads, 'thread')}"
    versions = ", ".join(f"{name} {v}".strip() for name, v in measurement.versions.items())
    say((f"{measurement.workload} on {where}", "bold"), (f"  ({cpu}; {versions})", "faint"))
    if measurement.failures:
        print_failures(measurement.failures)
        return

    peers = [*measurement.timed_peers, *[BASELINE] * measurement.has_baseline]
    beside = [word for peer in peers for word in (peer, "ratio")]
    header = ["count", OURS, "spread", "rate", "of limit", *beside, "call"]
    print_table([header, *(_cells(row, peers, measurement.limits) for row in measurement.rows)])
    _print_limits(measurement.limits)
    _print_skipped(measurement)
    for peer in measurement.compared if len(measurement.rows) > 1 else []:
        _print_summary(measurement, peer)
    say()


def _cells(row: Row, peers: list[str], limits: Limits) -> list[str]:
    seconds, spread = row.seconds[OURS], row.spread(OURS)
    least, is_arithmetic = limits.bound(row.work) or (0, row.work.flops > 0)
    amount, unit = (row.work.flops, "GFLOP/s") if is_arithmetic else (row.work.bytes_moved, "GB/s")
    rate = amount / seconds / 1e9
    cells = [
        str(row.count),
        format_seconds(seconds),
        "-" if spread is None else f"{spread:.0%}",
        f"{rate:.{0 if rate >= 100 else 1}f} {unit}" if amount else "-",
        f"{least / seconds:.0%}" if least else "-",
    ]
    for peer in peers:
        ratio = row.ratio(peer)
        cells += [format_seconds(row.time(peer)), f"{ratio:.2f}x"] if ratio else ["-", "-"]
    return [*cells, row.call + ("" if row.checked else "  (not checked: no reference)")]


def _print_limits(limits: Limits) -> None:
    words = [f"{limits.flops / 1e9:.0f} GFLOP/s"]
    for kind, rates in limits.bandwidth.items():
        ends = dict.fromkeys((min(rates), max(rates)))
        listed = " and ".join(f"{rates[size] / 1e9:.0f} GB/s in {_bytes(size)}" for size in ends)
        words.append(f"{kind} {listed}")
    if limits.flops:
        say((f"limits: {'; '.join(words)}", "faint"))


def _bytes(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def _print_skipped(measurement: Measurement) -> None:
    for peer, reason in measurement.missing_peers.items():
        say(("skipped ", "note"), f"{peer}: {reason}")
    skipped = defaultdict(list)
    for row in measurement.rows:
        for peer, reason in row.skipped.items():
            skipped[peer, reason].append(row.op)
    for (peer, reason), ops in sorted(skipped.items()):
        names = list(dict.fromkeys(ops))
        which = ", ".join(names) if len(names) <= _MOST_NAMED else counted(len(names), "op")
        say(("skipped ", "note"), f"{peer} for {counted(len(ops), 'call')} of {which}: {reason}")


def _print_summary(measurement: Measurement, peer: str) -> None:
    summary = measurement.summary(peer)
    covered = f"{summary.calls} of {len(measurement.rows)} calls"
    say((f"against {peer}", "bold"), f", over {covered}; above 1x, opforge is faster")
    if summary.model_ratio is not None:
        times = f"{format_seconds(summary.peer_seconds)} to {format_seconds(summary.our_seconds)}"
        say(f"  model ratio     {summary.model_ratio:.2f}x  {times}, without views")
    if summary.geometric_mean is not None and summary.worst_ratio is not None:
        large = f"{counted(summary.large_calls, 'call')} of 10,000 elements or more"
        say(f"  geometric mean  {summary.geometric_mean:.2f}x  {large}")
        say(f"  worst call      {summary.worst_ratio:.2f}x  {summary.worst_call}")
