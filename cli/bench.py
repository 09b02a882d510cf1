"""`opforge bench`: times one call or a workload, beside other libraries."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput, OpError, did_you_mean
from opforge.core.spelling import counted
from opforge.runner.frontends.pt2 import is_model

from .options import BackendName, Json, Registry, Seed, complete_op, open_catalog
from .output import note, print_json, progress

if TYPE_CHECKING:
    from opforge.checker.bench.baseline import Baseline
    from opforge.checker.bench.workloads import Workload
    from opforge.runner.catalog import Catalog

_ON_DEVICE = ("vulkan", "vulkan-texture")


def bench(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP ARGS... | PROGRAM INPUTS... | WORKLOAD]",
            help="A call, a program or a model, as for `run`; a .jsonl file; "
            "or a built-in workload: "
            "distilgpt2, minilm_l6, mobilenet_v2, resnet18, smollm2_135m, remap, facts or "
            "catalogue. By default, the models and remap; on Vulkan, a small suite.",
            autocompletion=complete_op,
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="PEERS",
            help="Among torch, numpy, executorch and xnnpack; or all, or none. "
            "torch,numpy by default, and torch for a program.",
        ),
    ] = None,
    impl: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION|FILE.c|LIB.so", help="Time your own kernel as well."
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
    avx2: Annotated[
        bool, typer.Option("--avx2", help="Limit opforge, PyTorch and NumPy to AVX2.")
    ] = False,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with a report that was saved.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report as JSON, for --baseline.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the times as CSV.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Draw the ratios.")] = None,
    backend: BackendName = "cpu",
    seed: Seed = 0,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Time a call, a model or a workload beside other libraries, once its results are checked.

    On Vulkan, compare index widths and storages by the device's timestamps instead, unless
    --against, --threads or another option about peers or files is given.
    """
    files = [path for path in (save, csv, plot) if path]
    is_program = bool(words and (words[0].lower().endswith(".ops") or is_model(words[0])))
    is_beside_peers = against or threads or impl or baseline or files or avx2 or is_program
    if backend in _ON_DEVICE and not is_beside_peers:
        _bench_on_device(open_catalog(registry), words, ops, seed, as_json)
        return

    from opforge.checker.bench.baseline import read_baseline
    from opforge.checker.bench.library import Setup
    from opforge.checker.bench.measure import measure
    from opforge.checker.bench.narrowing import require_avx2
    from opforge.checker.bench.plot import as_svg
    from opforge.checker.bench.report import as_csv, as_fields
    from opforge.core.system.atomic import require_writable
    from opforge.core.system.settings import thread_count
    from opforge.runner.backends import get_backend
    from opforge.runner.backends.cpu.toolchain import cpu_model

    from .bench_report import print_measurement, write_whole

    thread_counts = [thread_count()] if threads is None else _thread_counts(threads)
    get_backend(backend)
    if avx2:
        require_avx2()
    for path in files:
        require_writable(path)
    setups = [Setup(n, backend, str(registry) if registry else None, avx2) for n in thread_counts]
    if words and is_program:
        from .bench_program import bench_program, peers_of_program

        unfit = {"--op": ops, "--baseline": baseline, "--csv": csv, "--plot": plot}
        if given := [option for option, value in unfit.items() if value]:
            raise BadInput(f"{given[0]} is for calls and workloads, but {words[0]} is a program")
        peers = peers_of_program(against, impl)
        outcome = bench_program(open_catalog(registry), words, setups, peers, turns, seed, as_json)
        _conclude(*outcome, as_json, save)
        return
    if plot and plot.suffix.lower() != ".svg":
        raise BadInput(f"--plot draws SVG, so its file must end in .svg, unlike {plot}")
    earlier = read_baseline(baseline) if baseline else None
    workloads = _workloads(open_catalog(registry), words or [], ops, seed)
    peers = _peers(against, impl, workloads)
    if plot and not (peers or earlier):
        raise BadInput("--plot draws ratios, so it needs a peer or a baseline")
    if earlier:
        _require_overlap(earlier, workloads, backend, thread_counts)
        if earlier.cpu != cpu_model():
            note(f"{baseline} was measured on another CPU: {earlier.cpu}")

    cpu = cpu_model() + " limited to AVX2" * avx2
    measurements = []
    for workload, setup in itertools.product(workloads, setups):
        measurements.append(measure(workload, setup, peers, progress, turns))
        if earlier:
            earlier.apply_to(measurements[-1])
        if not as_json:
            print_measurement(measurements[-1], cpu)
    is_right = not any(measurement.failures for measurement in measurements)
    _conclude(as_fields(measurements, cpu_model(), avx2), is_right, as_json, save)
    if csv:
        write_whole(csv, as_csv(measurements))
    if plot:
        write_whole(plot, as_svg(measurements, cpu))


def _conclude(report: dict[str, object], is_right: bool, as_json: bool, save: Path | None) -> None:
    from .bench_report import write_whole

    if as_json:
        print_json(report)
    if not is_right:
        raise typer.Exit(1)
    if save:
        write_whole(save, json.dumps(report, indent=2) + "\n")


def _peers(against: str | None, impl: str | None, workloads: list[Workload]) -> list[str]:
    from opforge.checker.adapters import is_compiled, require_peer
    from opforge.checker.bench.measure import peers_named
    from opforge.checker.bench.worker import PEERS

    peers = peers_named("torch,numpy" if against is None else against)
    if impl is None:
        return peers
    if is_compiled(impl):
        require_peer(impl)
    elif impl not in PEERS:
        from opforge.checker.adapters.function import locate

        locate(impl)
        ops = {item.op.schema.name for workload in workloads for item in workload.items}
        if len(ops) > 1:
            raise BadInput(f"--impl {impl} is one op, but there are {len(ops)}; pick with --op")
    return list(dict.fromkeys([impl, *peers]))


def _require_overlap(
    baseline: Baseline, workloads: list[Workload], backend: str, thread_counts: list[int]
) -> None:
    for workload, count in itertools.product(workloads, thread_counts):
        if baseline.covers((workload.name, backend, count), (i.label for i in workload.items)):
            return
    held = [f"{name} on {on}, {counted(n, 'thread')}" for name, on, n in baseline.seconds]
    raise BadInput(f"{baseline.path} has none of these calls; it has {'; '.join(held) or 'none'}")


def _bench_on_device(
    catalog: Catalog, words: list[str] | None, ops: list[str] | None, seed: int, as_json: bool
) -> None:
    from opforge.checker.bench.workloads import shader_suite

    from .bench_device import bench_on_device

    workloads = (
        _workloads(catalog, words or [], ops, seed)
        if words or ops
        else [shader_suite(catalog, seed)]
    )
    if not bench_on_device(workloads, as_json):
        raise typer.Exit(1)


def _thread_counts(text: str) -> list[int]:
    from opforge.core.system.settings import MAX_THREADS

    words = text.split(",")
    if not all(w.isdecimal() and len(w) < 5 and 1 <= int(w) <= MAX_THREADS for w in words):
        wanted = f"counts from 1 to {MAX_THREADS}, such as 1,2"
        raise BadInput(f"--threads takes {wanted}, but got '{text}'")
    return list(dict.fromkeys(map(int, words)))


def _workloads(
    catalog: Catalog, words: list[str], ops: list[str] | None, seed: int
) -> list[Workload]:
    from opforge.checker.arguments.calls import COPIES_TO_CHECK, read_call
    from opforge.checker.bench.workloads import (
        SUITES,
        built_in_names,
        is_workload,
        load_workload,
        single_call,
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
    return [single_call(*read_call(catalog, name, rest, seed, COPIES_TO_CHECK))]
