"""`opforge run`: one call, checked and timed."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..generator.errors import BadInput
from .options import BackendName, Json, OpName, Registry, Seed, complete_words, open_catalog
from .output import say

if TYPE_CHECKING:
    from ..runner.catalog import Catalog
    from ..runner.op import Op


def run(
    name: OpName,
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
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Run an op once, check its results against the reference, and time it.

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
    """
    from ..runner.backends import get_backend
    from ..runner.tensor_files import check_target, save_tensors
    from . import run_once, run_report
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

    op, arguments = read_call(catalog, name, words or [], seed)
    spelled = [shlex.quote(word.strip()) for word in words] if words else example_words(op, seed)
    command = _command_line(catalog, op, spelled, options)
    if not words and not as_json:
        say((command, "bold"))
    if save:
        check_target(save, run_once.planned_dtypes(op, arguments))

    if expect:
        outcome = run_once.against_file(op, arguments, chosen, expect, rtol, atol)
    elif no_check:
        outcome = run_once.unchecked(op, arguments, chosen, "--no-check was given")
    else:
        outcome = run_once.against_reference(op, arguments, chosen)
    seconds = None if outcome.failed else run_once.warm_seconds(op, arguments, chosen)

    saved = outcome.tensors_for(save) if save else {}
    if save:
        save_tensors(save, saved)
    report = run_report.Report(
        op, arguments, chosen.name, seed, command, outcome, seconds, save, list(saved)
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


def _command_line(catalog: Catalog, op: Op, words: list[str], options: dict[str, object]) -> str:
    short = op.schema.short_name
    is_unique = sum(name.partition("::")[2] == short for name in catalog.names) == 1
    flags = [f"{key} {shlex.quote(str(val))}" for key, val in options.items() if val is not None]
    return " ".join(["opforge run", short if is_unique else op.schema.name, *words, *flags])
