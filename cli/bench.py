"""`opforge bench`: times one call or a workload, beside other libraries."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from opforge.api.parameters import is_pair
from opforge.core.errors import BadInput

from .options import (
    BackendName,
    Contiguous,
    DeviceName,
    Examples,
    Finite,
    Fixed,
    Json,
    Registry,
    Seed,
    Tensors,
    Types,
    complete_op,
    open_ops,
    with_pair_named,
)
from .output import Terminal, print_json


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
            help="Among torch, numpy, executorch and xnnpack; for a model, among torch, "
            "onnxruntime, openvino and xnnpack; or all, or none. "
            "torch,numpy by default, and torch for a program. "
            "Or the reference of --impl, as for `check`.",
        ),
    ] = None,
    impl: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION|FILE.c|LIB.so", help="Time your own kernel as well."
        ),
    ] = None,
    tensors: Tensors = None,
    examples: Examples = None,
    types: Types = None,
    fixed: Fixed = None,
    contiguous: Contiguous = False,
    finite: Finite = False,
    device: DeviceName = None,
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
    words, impl, against = with_pair_named(words, impl, against)
    if types and not is_pair(words[0] if words else None, impl, against, examples or None):
        raise BadInput("--args is for a kernel and a reference function, with --example")
    report = open_ops(registry).bench(
        words[0] if words else None,
        types or (shlex.join(words[1:]) if words else None) or None,
        against=against,
        impl=impl,
        tensors=tensors,
        examples=examples or None,
        fixed=fixed or None,
        contiguous=contiguous,
        finite=finite,
        device=device,
        backend=backend,
        threads=None if threads is None else _thread_counts(threads),
        ops=ops or None,
        turns=turns,
        avx2=avx2,
        baseline=baseline,
        save=save,
        csv=csv,
        plot=plot,
        seed=seed,
        observer=_Printing(as_json),
    )
    if report.kind == "pair":
        from .check_pair import print_timings

        print_timings(report, as_json)
    if not report.ok:
        raise typer.Exit(1)


class _Printing(Terminal):
    """Prints each measurement as it comes, and JSON before any file is written."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def reported(self, report: Any, is_whole: bool) -> None:
        if is_whole and self._as_json:
            print_json(report.as_dict())
        if is_whole or self._as_json:
            return
        if report.kind == "device":
            from .bench_device import print_device, print_on_device

            if len(report.measurements) == 1:
                print_device(report.device)
            print_on_device(report.measurements[-1], report.device)
        else:
            from .bench_program import print_program
            from .bench_report import print_calls

            show = print_program if report.kind == "program" else print_calls
            show(report.measurements[-1], report.cpu)


def _thread_counts(text: str) -> list[int]:
    from opforge.core.system.settings import MAX_THREADS

    words = text.split(",")
    if not all(w.isdecimal() and len(w) < 5 and 1 <= int(w) <= MAX_THREADS for w in words):
        wanted = f"counts from 1 to {MAX_THREADS}, such as 1,2"
        raise BadInput(f"--threads takes {wanted}, but got '{text}'")
    return [*map(int, words)]
