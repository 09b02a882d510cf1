"""`opforge bench` on a whole program or model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from opforge.checker.adapters.function import locate
from opforge.checker.bench.library import OURS, Setup
from opforge.checker.bench.measure import peers_named
from opforge.checker.bench.program import FORMAT, VERSION, ProgramMeasurement, measure_program
from opforge.checker.bench.program_worker import Subject
from opforge.core.errors import BadInput
from opforge.core.spelling import counted, format_megabytes
from opforge.runner.backends.cpu.toolchain import cpu_model

from .bench_report import print_failures
from .output import format_seconds, print_table, progress, say
from .programs import prepare_with_inputs

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog


def peers_of_program(against: str | None, impl: str | None) -> list[str]:
    peers = ["torch"] if against in (None, "all") else peers_named(against or "")
    if strays := [peer for peer in peers if peer != "torch"]:
        raise BadInput(f"{strays[0]} cannot run a whole program; --against takes torch or none")
    if impl:
        locate(impl)
    return [*peers, *filter(None, [impl])]


def bench_program(
    catalog: Catalog,
    words: Sequence[str],
    setups: Sequence[Setup],
    peers: Sequence[str],
    turns: int,
    seed: int,
    is_quiet: bool,
) -> tuple[dict[str, object], bool]:
    """The report, and whether every result was right."""
    path = Path(words[0])
    prepared, arrays = prepare_with_inputs(path, catalog, words[1:], False, seed)
    program = prepared.folded
    inputs = {tensor.name: array for tensor, array in zip(program.inputs, arrays, strict=True)}
    subject = Subject(path, seed, inputs, frozenset(t.name for t in program.written_inputs()))
    measurements = []
    for setup in setups:
        measurements.append(measure_program(program, subject, setup, peers, progress, turns))
        if not is_quiet:
            _print(measurements[-1], cpu_model() + " limited to AVX2" * setup.avx2)
    report = {
        "format": FORMAT,
        "version": VERSION,
        "cpu": cpu_model(),
        "limited_to_avx2": setups[0].avx2,
        "measurements": [*map(_fields, measurements)],
    }
    return report, not any(measured.failures for measured in measurements)


def _fields(measured: ProgramMeasurement) -> dict[str, object]:
    fields = asdict(measured)
    for name, timing in measured.libraries.items():
        fields["libraries"][name] |= {
            "seconds": timing.seconds,
            "spread": timing.spread,
            "ratio": measured.ratio(name),
            "share_of_peak": measured.share_of_peak(name),
        }
    return fields


def _print(measured: ProgramMeasurement, cpu: str) -> None:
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
