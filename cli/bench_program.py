"""What `opforge bench` prints of a whole program or model."""

from __future__ import annotations

from opforge.checker.bench.library import OURS
from opforge.checker.bench.program import ProgramMeasurement
from opforge.core.spelling import counted, format_megabytes

from .bench_report import print_failures
from .output import format_seconds, print_table, say


def print_program(measured: ProgramMeasurement, cpu: str) -> None:
    where = f"{measured.backend}, {counted(measured.threads, 'thread')}"
    versions = ", ".join(f"{name} {t.version}".strip() for name, t in measured.libraries.items())
    say((f"{measured.program} on {where}", "bold"), (f"  ({cpu}; {versions})", "faint"))
    if measured.failures:
        print_failures(measured.failures)
        return
    header = ["", "time", "spread", "ratio", "of FMA peak", "peak memory", "load", "results"]
    print_table([header, *(_cells(measured, name) for name in measured.libraries)])
    if measured.flops and measured.peak_flops:
        work, peak = f"{measured.flops / 1e9:.3g} GFLOP", f"{measured.peak_flops / 1e9:.0f} GFLOP/s"
        say((f"{work} in products and convolutions; the peak is {peak}", "faint"))
    for peer, reason in measured.skipped.items():
        say(("skipped ", "note"), f"{peer}: {reason}")
    if (fastest := measured.fastest_peer) and len(measured.libraries) > 2:
        ratio = f"{measured.ratio(fastest):.2f}x; above 1x, opforge is faster"
        say(("against the fastest peer", "bold"), f", {fastest}: {ratio}")
    if total := sum(row.seconds for row in measured.profile):
        say()
        rows = (
            [format_seconds(row.seconds), f"{row.seconds / total:.1%}", str(row.launches), row.ops]
            for row in measured.profile
        )
        print_table([["time", "share", "launches", "ops"], *rows])
    say()


def _cells(measured: ProgramMeasurement, name: str) -> list[str]:
    timing, share = measured.libraries[name], measured.share_of_peak(name)
    apart = "" if timing.difference is None else f" ({timing.difference:.0e} of the largest apart)"
    return [
        name,
        format_seconds(timing.seconds),
        f"{timing.spread:.0%}",
        "-" if name == OURS else f"{measured.ratio(name):.2f}x",
        "-" if share is None else f"{share:.0%}",
        format_megabytes(timing.peak_bytes),
        format_seconds(timing.load_seconds),
        timing.checked + apart,
    ]
