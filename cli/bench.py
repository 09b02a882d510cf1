"""`opforge bench`: times one call or a workload, beside other libraries."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ..generator.errors import BadInput, OpError, did_you_mean
from .options import BackendName, Json, Registry, Seed, complete_op, open_catalog
from .output import counted, format_seconds, print_json, print_table, progress, say

if TYPE_CHECKING:
    from ..runner.bench.figures import Measurement, Row
    from ..runner.bench.workloads import Workload
    from ..runner.catalog import Catalog

_ON_DEVICE = ("vulkan", "vulkan-texture")


def bench(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP ARGS... | WORKLOAD]",
            help="A call as for `run`; a .jsonl file; or a built-in workload: "
            "distilgpt2, minilm_l6, mobilenet_v2, resnet18, smollm2_135m, remap, facts or "
            "catalogue. By default, the models and remap; on Vulkan, a small suite.",
            autocompletion=complete_op,
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="PEERS", help="Libraries to compare with, or `none`; torch,numpy by default."
        ),
    ] = None,
    threads: Annotated[
        str | None,
        typer.Option(metavar="N,...", help="Thread counts to time; OPFORGE_THREADS by default."),
    ] = None,
    ops: Annotated[
        list[str] | None,
        typer.Option("--op", metavar="OP|GLOB,...", help="Only a workload's calls of these ops."),
    ] = None,
    turns: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="Turns that each library takes.")
    ] = 8,
    backend: BackendName = "cpu",
    seed: Seed = 0,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Time a call or a workload beside other libraries, once its results have been checked.

    On Vulkan, compare index widths and storages by the device's timestamps instead, unless
    --against or --threads is given.
    """
    if backend in _ON_DEVICE and against is None and threads is None:
        _bench_on_device(open_catalog(registry), words, ops, seed, as_json)
        return

    from ..runner.backends import get_backend
    from ..runner.bench.library import Setup
    from ..runner.bench.measure import measure, peers_named
    from ..runner.settings import thread_count
    from ..runner.toolchain import cpu_model

    peers = peers_named("torch,numpy" if against is None else against)
    thread_counts = [thread_count()] if threads is None else _thread_counts(threads)
    get_backend(backend)
    measurements = []
    for workload in _workloads(open_catalog(registry), words or [], ops, seed):
        for count in thread_counts:
            setup = Setup(count, backend, str(registry) if registry else None)
            measurements.append(measure(workload, setup, peers, progress, turns))
            if not as_json:
                _print_measurement(measurements[-1], cpu_model())
    if as_json:
        print_json({"cpu": cpu_model(), "measurements": [*map(_fields, measurements)]})
    if any(measurement.failures for measurement in measurements):
        raise typer.Exit(1)


def _bench_on_device(
    catalog: Catalog, words: list[str] | None, ops: list[str] | None, seed: int, as_json: bool
) -> None:
    from ..runner.bench.workloads import shader_suite
    from .bench_device import bench_on_device

    workloads = (
        _workloads(catalog, words or [], ops, seed)
        if words or ops
        else [shader_suite(catalog, seed)]
    )
    if not bench_on_device(workloads, as_json):
        raise typer.Exit(1)


def _thread_counts(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.isdecimal() and len(word) < 5 and int(word) > 0 for word in words):
        raise BadInput(f"--threads takes counts from 1 to 9999, such as 1,2, but got '{text}'")
    return [int(word) for word in words]


def _workloads(
    catalog: Catalog, words: list[str], ops: list[str] | None, seed: int
) -> list[Workload]:
    from ..runner.bench.workloads import (
        SUITES,
        built_in_names,
        is_workload,
        load_workload,
        single_call,
    )
    from .words import read_call

    if words and words[0].lower().endswith(".ops"):
        raise BadInput(
            f"bench takes a call or a workload; `opforge run {words[0]}` times a program"
        )
    if not words or is_workload(words[0]):
        if strays := [word for word in words if not is_workload(word)]:
            raise BadInput(f"the workload {words[0]} takes no arguments, but got '{strays[0]}'")
        patterns = [pattern for listed in ops or [] for pattern in listed.split(",")]
        kept = {op.schema.name for op in catalog.select(patterns)} if patterns else None
        names = words or [name for name in built_in_names() if name not in SUITES]
        workloads = [load_workload(catalog, name, seed, kept) for name in names]
        if not any(workload.items for workload in workloads):
            raise BadInput(f"no call in {', '.join(names)} matches --op {','.join(patterns)}")
        return [workload for workload in workloads if workload.items]
    if ops:
        raise BadInput("--op picks among a workload's calls, but one call was given")
    name, *rest = words
    try:
        catalog.overloads(name)
    except OpError as error:
        if hint := did_you_mean(name, built_in_names()):
            raise BadInput(f"unknown op or workload '{name}'{hint}") from error
        raise
    return [single_call(*read_call(catalog, name, rest, seed))]


def _fields(measurement: Measurement) -> dict[str, object]:
    summaries = {peer: asdict(measurement.summary(peer)) for peer in measurement.compared}
    return {**asdict(measurement), "summaries": summaries}


def _print_measurement(measurement: Measurement, cpu: str) -> None:
    where = f"{measurement.backend}, {counted(measurement.threads, 'thread')}"
    versions = ", ".join(f"{name} {version}" for name, version in measurement.versions.items())
    say((f"{measurement.workload} on {where}", "bold"), (f"  ({cpu}; {versions})", "faint"))
    for failure in measurement.failures:
        say(("FAIL", "bad"), f" {failure}")
    if measurement.failures:
        say("nothing was timed")
        return

    peers = measurement.timed_peers
    header = ["count", "opforge", *(word for peer in peers for word in (peer, "ratio")), "call"]
    print_table([header, *(_cells(row, peers) for row in measurement.rows)])
    for peer, reason in measurement.missing_peers.items():
        say(("skipped ", "note"), f"{peer}: {reason}")
    skipped = Counter(
        (peer, row.call.split()[0], reason)
        for row in measurement.rows
        for peer, reason in row.skipped.items()
    )
    for (peer, op, reason), calls in skipped.items():
        say(("skipped ", "note"), f"{peer} for {counted(calls, 'call')} of {op}: {reason}")
    for peer in measurement.compared if len(measurement.rows) > 1 else []:
        _print_summary(measurement, peer)
    say()


def _cells(row: Row, peers: list[str]) -> list[str]:
    cells = [str(row.count), format_seconds(row.seconds["opforge"])]
    for peer in peers:
        ratio = row.ratio(peer)
        cells += [format_seconds(row.seconds[peer]), f"{ratio:.2f}x"] if ratio else ["-", "-"]
    return [*cells, row.call + ("" if row.checked else "  (not checked: no reference)")]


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
