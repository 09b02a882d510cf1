"""`opforge run`: one call or a program, checked and timed."""

from __future__ import annotations

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..generator.errors import BadInput
from .options import (
    BackendName,
    Explain,
    Json,
    NoFold,
    Registry,
    Seed,
    Subject,
    complete_words,
    is_program,
    open_catalog,
)
from .output import say

if TYPE_CHECKING:
    from ..runner.catalog import Catalog
    from ..runner.op import Op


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
    backend: BackendName = "cpu",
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
        float | None, typer.Option(metavar="X", help="The relative error allowed by --expect.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="X", help="The absolute error allowed by --expect.")
    ] = None,
    explain: Explain = False,
    no_fold: NoFold = False,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Run an op or a program once, check its results against the reference, and time it.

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
      opforge run block.ops x=x.npy --backend tosa --explain
    """
    from ..runner.backends import get_backend
    from ..runner.tensor_files import check_target, save_tensors
    from . import run_once, run_report, subjects
    from .words import example_words, read_call

    _check_options(expect, no_check, {"--rtol": rtol, "--atol": atol})
    if save:
        check_target(save)
    chosen = get_backend(backend)
    catalog = open_catalog(registry)
    options: dict[str, object] = {
        "--backend": None if backend == "cpu" else backend,
        "--seed": seed or None,
        "--registry": registry,
        "--expect": expect,
        "--rtol": rtol,
        "--atol": atol,
    }

    spelled = [shlex.quote(word.strip()) for word in words or []]
    flags = [f"{key} {shlex.quote(str(val))}" for key, val in options.items() if val is not None]
    subject: subjects.Subject
    if is_program(name):
        from .program_run import ProgramRun
        from .programs import prepare, read_inputs

        prepared = prepare(Path(name), catalog, no_fold)
        subject = ProgramRun(name, prepared, read_inputs(prepared.written, words or [], seed))
        flags += ["--no-fold"] * no_fold
        command = " ".join(["opforge run", shlex.quote(name), *spelled, *flags])
        for line in prepared.explanation() if explain and not as_json else []:
            say(line)
    else:
        op, arguments = read_call(catalog, name, words or [], seed)
        subject = subjects.Call(op, arguments)
        spelled = spelled or example_words(op, seed)
        command = " ".join(["opforge run", _shortest_name(catalog, op), *spelled, *flags])
        if not words and not as_json:
            say((command, "bold"))
        if explain and not as_json:
            say("nothing was folded: a single call runs as it is")
    if save:
        check_target(save, subject.result_dtypes())

    if expect:
        outcome = run_once.against_file(subject, chosen, expect, rtol, atol)
    elif no_check:
        outcome = replace(subject.run(chosen), basis="--no-check was given")
    else:
        outcome = subject.against_reference(chosen)
    seconds = None if outcome.failed else run_once.warm_seconds(subject, chosen)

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


def _check_options(expect: str | None, no_check: bool, limits: dict[str, float | None]) -> None:
    if expect is not None and no_check:
        raise BadInput("--expect asks for a check and --no-check for none; give one of them")
    if expect == "":
        raise BadInput("--expect needs the name of a file")
    for option, limit in limits.items():
        if limit is not None and expect is None:
            raise BadInput(f"{option} applies only to --expect; the reference has its own bounds")
        if limit is not None and not 0 <= limit < float("inf"):
            raise BadInput(f"{option} is {limit}, but must be finite and not negative")


def _shortest_name(catalog: Catalog, op: Op) -> str:
    short = op.schema.short_name
    is_unique = sum(name.partition("::")[2] == short for name in catalog.names) == 1
    return short if is_unique else op.schema.name
