"""`opforge check`: drawn or recorded calls, valid and invalid, on each chosen op and backend."""

from __future__ import annotations

import re
import shlex
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

import opforge
from opforge.api.parameters import MOST_JOBS, is_pair, is_program
from opforge.core.errors import BadInput, Unsupported

from .options import (
    Against,
    Contiguous,
    DeviceName,
    Examples,
    Finite,
    Fixed,
    Impl,
    Json,
    Patterns,
    Registry,
    Seed,
    Tensors,
    Types,
    complete_backend,
    open_ops,
    with_pair_named,
)
from .output import Terminal, print_json

_OP_OR_GLOB = r"(\w+::)?[A-Za-z_*][\w.*?]*"


def check(
    patterns: Patterns = None,
    backend: Annotated[
        str | None,
        typer.Option(
            "--backend",
            "-b",
            metavar="NAME,...|all",
            help="Where to run (cpu); `all` is every backend but the reference.",
            autocompletion=complete_backend,
        ),
    ] = None,
    impl: Impl = None,
    against: Against = None,
    tensors: Tensors = None,
    examples: Examples = None,
    types: Types = None,
    fixed: Fixed = None,
    contiguous: Contiguous = False,
    finite: Finite = False,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Check ops' gradients, or the example's too.")
    ] = False,
    deterministic: Annotated[
        bool | None,
        typer.Option(help="Whether two runs must give the same bits (only on the CPU)."),
    ] = None,
    device: DeviceName = None,
    rtol: Annotated[
        float | None, typer.Option(metavar="X", help="With an example, allow this relative error.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="With an example, allow this absolute error.")
    ] = None,
    cases: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replay the calls of a .jsonl or .jsonl.xz file."),
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Only calls of these dtypes.")
    ] = None,
    valid_only: Annotated[
        bool, typer.Option("--valid-only", help="Leave out the calls that must be refused.")
    ] = False,
    seed: Seed = 0,
    count: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Valid calls for each op (100), and as many invalid."
        ),
    ] = None,
    only: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Just the calls with this number, or on this line."),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Go on drawing calls for this long, and no longer."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", metavar="N", min=1, max=MOST_JOBS, help="Workers (one a core, up to 8)."
        ),
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", show_default=False, help="Run part I of N, from 1.")
    ] = "1/1",
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="After this a call has hung (120; 20 for --impl)."),
    ] = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Build our C with ASan and UBSan.")
    ] = False,
    no_shrink: Annotated[
        bool, typer.Option("--no-shrink", help="Report failures as they were drawn.")
    ] = False,
    failures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where shrunk failures are saved (the cache)."),
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a JUnit XML report as well.")
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Check ops on drawn calls: results against the reference, and refusals against the rules.

    A failure is shrunk, saved, and printed with a command that reruns it. Given a model or a
    program, and perhaps its inputs, it checks each step on that step's real inputs. Given a
    reference function and an example, it needs no op. Two files alone are in KernelBench's layout.

    \b
      opforge check gelu 'split*' --backend all
      opforge check _softmax --impl kernels.py:softmax --dtype f32 --valid-only
      opforge check --impl k.py:mine --against k.py:plain --example bf16:8x512 --tensors torch
      opforge check --impl model_new.py --against model.py
      opforge check model.pt2 --impl executorch
      opforge check --sanitize --shard 1/4 --junit report.xml
    """
    from opforge.api.check_report import OpsReport
    from opforge.api.gradient_check import GradientReport
    from opforge.core.system.atomic import require_writable
    from opforge.core.tensor_files import TensorFile

    from .check_report import print_gradients, print_ops

    if junit:
        require_writable(junit)  # now, and not after a long run
    patterns, impl, against = with_pair_named(patterns, impl, against)
    subject: str | list[str] | None = patterns or None
    inputs, ops = [], []
    if patterns and is_program(patterns[0]):
        subject, *words = patterns
        ops = [w for w in words if re.fullmatch(_OP_OR_GLOB, w) and not TensorFile.named(w)]
        inputs = [word for word in words if word not in ops]
        if junit:
            raise BadInput(f"--junit is for checking ops, not the steps of {subject}")
    of_pair = is_pair(subject, impl, against, examples or None)
    if types and not of_pair:
        raise BadInput("--args is for a kernel and a reference function, with --example")
    report = open_ops(registry).check(
        subject,
        types or shlex.join(inputs) or None,
        ops=ops or None,
        backend=backend,
        impl=impl,
        against=against,
        tensors=tensors,
        examples=examples or None,
        fixed=fixed or None,
        contiguous=contiguous,
        finite=finite,
        gradients=gradients,
        deterministic=deterministic,
        device=device,
        rtol=rtol,
        atol=atol,
        cases=cases,
        dtypes=dtype or None,
        valid_only=valid_only,
        seed=seed,
        count=count,
        only=only,
        budget=budget,
        jobs=jobs,
        shard=_shard(shard),
        timeout=timeout,
        sanitize=sanitize,
        shrink=not no_shrink,
        failures=failures,
        observer=_Progress(budget, as_json),
    )
    if as_json:
        print_json(report.as_dict())
    elif isinstance(report, OpsReport):
        print_ops(report)
    elif isinstance(report, GradientReport):
        print_gradients(report)
    elif of_pair:
        from .check_pair import print_pair

        print_pair(report)
    if junit:
        opforge.write_junit(report, junit)
    if report.failed:
        raise typer.Exit(1)
    if not report.ok:
        if of_pair:
            raise Unsupported(report.why_nothing_was_compared())
        what = "result" if isinstance(report, OpsReport | GradientReport) else "step"
        raise Unsupported(f"no {what} was compared: {report.why_nothing_was_compared()}")


class _Progress(Terminal):
    def __init__(self, budget: float | None, as_json: bool) -> None:
        self._budget, self._as_json = budget, as_json

    def checking(self, calls: float) -> AbstractContextManager[Any]:
        from .check_progress import progress_bar

        return progress_bar(calls, self._budget)

    def reported(self, report: Any, is_whole: bool) -> None:
        from .check_program import print_program

        if not (is_whole or self._as_json):
            print_program(report.checks[-1])


def _shard(word: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", word.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard is '{word}', but must be I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])
