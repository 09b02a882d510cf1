"""`opforge run`: one call or a program, checked and timed."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput, Unsupported
from opforge.core.quoting import shell_word

from .crash_guard import CrashGuard
from .options import (
    Explain,
    Json,
    NoFold,
    Registry,
    Seed,
    Subject,
    complete_backend,
    complete_words,
    is_program,
    open_catalog,
)
from .output import say
from .targets import Against, Impl, require_one_target, require_seconds

if TYPE_CHECKING:
    from opforge.runner.backends import Backend


def run(
    name: Subject,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ARGS",
            help="In order, or as name=value. With none, a valid call is generated and printed.",
            autocompletion=complete_words,
        ),
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(
            "--backend",
            "-b",
            metavar="NAME",
            help="Where to run (cpu).",
            autocompletion=complete_backend,
        ),
    ] = None,
    impl: Impl = None,
    against: Against = None,
    seed: Seed = 0,
    no_check: Annotated[bool, typer.Option("--no-check", help="Skip the reference.")] = False,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the results to .npy, .npz or .safetensors."),
    ] = None,
    expect: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Compare with saved results, not with the reference."),
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(metavar="X", help="Allow this relative error instead.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="Allow this absolute error instead.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Fail if it has not answered by then.")
    ] = None,
    explain: Explain = False,
    no_fold: NoFold = False,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Run an op, a program or a model once, check its results against the reference, and time it.

    \b
    Each argument is read by its parameter's type:
      random tensor   2x6   5   0x3   f16:2x6   i64:4   'f32[]'
      from a file     x.npy   d.npz:name   w.safetensors:name
      typed in        @1,2,3   i64@0,2,1   '@[[1,2],[3,nan]]'   @2.5
      list            1,2,3   -1,5,-1   '[]'   2x3,4x3
      other           2   -1.5   inf   true   none   tanh   f16

    \b
      opforge run add.Tensor 2x3 3 alpha=2 --save y.npy
      opforge run split_with_sizes_copy 2x3 1,2 dim=1 out=2x4,2x2
      opforge run gelu 2x3 --impl kernels.py:gelu --against torch
      opforge run block.ops x=x.npy --backend tosa --explain
      opforge run model.pt2 --save y.npz
    """
    require_seconds("--timeout", timeout)
    with _starting_up():
        guard = CrashGuard(timeout, as_json)

        # First: from deep inside other imports, Python's frame stack makes it up to 50 ms slower.
        import numpy  # noqa: F401

        from opforge.checker.arguments.calls import COPIES_TO_CHECK, read_call
        from opforge.checker.arguments.spelling import example_words, shortest_name
        from opforge.core.tensor_files import check_target, save_tensors
        from opforge.runner.backends import get_backend

        from . import run_once, run_report, subjects
        from .judged_call import JudgedCall

    _check_options(expect, no_check, {"--rtol": rtol, "--atol": atol})
    if against and (expect is not None or no_check):
        raise BadInput("--against names a judge, so it goes with neither --expect nor --no-check")
    if is_program(name) and (impl or against not in (None, "reference")):
        raise BadInput("--impl and --against take a single call, not a program")
    require_one_target(backend, impl, against)
    if save:
        check_target(save)
    if impl:
        from opforge.checker.adapters import load_peer

        with guard.loading(impl):
            chosen: Backend = load_peer(impl)
    else:
        chosen = get_backend(backend or "cpu")
    catalog = open_catalog(registry)
    options: dict[str, object] = {
        "--backend": None if backend == "cpu" else backend,
        "--impl": impl,
        "--against": against,
        "--seed": seed or None,
        "--registry": registry,
        "--expect": expect,
        "--rtol": rtol,
        "--atol": atol,
        "--timeout": timeout and f"{timeout:g}",
    }

    spelled = [shell_word(word.strip()) for word in words or []]
    flags = [f"{key} {shell_word(str(val))}" for key, val in options.items() if val is not None]
    subject: subjects.Subject
    if is_program(name):
        from .program_run import ProgramRun
        from .programs import prepare_with_inputs

        prepared, inputs = prepare_with_inputs(Path(name), catalog, words or [], no_fold, seed)
        subject = ProgramRun(name, prepared, inputs)
        flags += ["--no-fold"] * no_fold
        command = " ".join(["opforge run", shell_word(name), *spelled, *flags])
        if explain and not as_json:
            of_backend = [] if no_fold else chosen.explain(prepared.folded)
            for line in prepared.explanation() + of_backend:
                say(line)
    else:
        copies = 1 if no_check or expect else COPIES_TO_CHECK
        op, arguments = read_call(catalog, name, words or [], seed, copies)
        subject = JudgedCall(op, arguments, chosen, against, guard.judging)
        spelled = spelled or example_words(op, seed)
        command = " ".join(["opforge run", shortest_name(catalog, op), *spelled, *flags])
        if not words and not as_json:
            say((command, "bold"))
        if explain and not as_json:
            say("nothing was folded: a single call runs as it is")
    if save:
        check_target(save, subject.result_dtypes())

    with guard.running(subject.title, subject.identity, chosen.name, command):
        if expect:
            outcome = run_once.against_file(subject, chosen, expect, rtol, atol)
        elif no_check:
            outcome = replace(subject.run(chosen), basis="--no-check was given")
        else:
            outcome = subject.against_reference(chosen)
            if (rtol, atol) != (None, None) and (judge := _judge(against)).name != chosen.name:
                outcome = run_once.with_tolerances(subject, outcome, judge, rtol, atol)
        is_timed = not outcome.failed and (outcome.comparison or outcome.tensors)
        seconds = run_once.warm_seconds(subject, chosen) if is_timed else None

    if outcome.failed and not outcome.tensors:
        save = None
    saved = outcome.tensors_for(save) if save else {}
    if save:
        save_tensors(save, saved)
    report = run_report.Report(
        subject, chosen.name, seed, command, outcome, seconds, save, list(saved)
    )
    if as_json:
        report.print_json()
    else:
        report.print_text()
    if outcome.failed:
        raise typer.Exit(1)
    if expect and outcome.status == "inconclusive":
        raise Unsupported(f"nothing was learnt from {expect}; --rtol or --atol would set a bound")


def _judge(against: str | None) -> Backend:
    from opforge.checker.adapters import load_peer
    from opforge.runner.backends import get_backend

    return load_peer(against) if against and against != "reference" else get_backend("reference")


@contextlib.contextmanager
def _starting_up() -> Iterator[None]:
    """Modules live as long as the process, so the cycle collector need never visit them."""
    if "numpy" in sys.modules:  # called from a program, whose garbage is its own affair
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _check_options(expect: str | None, no_check: bool, limits: dict[str, float | None]) -> None:
    if expect is not None and no_check:
        raise BadInput("--expect asks for a check and --no-check for none; give one of them")
    if expect == "":
        raise BadInput("--expect needs the name of a file")
    for option, limit in limits.items():
        if limit is not None and no_check:
            raise BadInput(f"{option} sets what a check allows, and --no-check asks for none")
        if limit is not None and not 0 <= limit < float("inf"):
            raise BadInput(f"{option} is {limit}, but must be finite and not negative")
