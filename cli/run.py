"""`opforge run`: one call or a program, checked and timed."""

from __future__ import annotations

import contextlib
import gc
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opforge.api.parameters import require_seconds
from opforge.core.errors import Unsupported

from .options import (
    Against,
    Explain,
    Impl,
    Json,
    NoFold,
    Registry,
    Seed,
    Subject,
    Tensors,
    complete_backend,
    complete_words,
    open_ops,
)
from .output import Terminal, say

if TYPE_CHECKING:
    from .crash_guard import CrashGuard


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
    tensors: Tensors = None,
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
    require_seconds("timeout", timeout)
    with _starting_up():
        from .crash_guard import CrashGuard

        guard = CrashGuard(timeout, as_json)

        # First: from deep inside other imports, Python's frame stack makes it up to 50 ms slower.
        import numpy  # noqa: F401

        from . import run_report

        ops = open_ops(registry)

    observer = _Guarded(guard, timeout, is_generated=not (words or as_json))
    report = ops.run(
        name,
        shlex.join(words or []),
        backend=backend,
        impl=impl,
        against=against,
        tensors=tensors,
        seed=seed,
        check=not no_check,
        save=save,
        expect=expect,
        rtol=rtol,
        atol=atol,
        fold=not no_fold,
        explain=explain and not as_json,
        observer=observer,
    )
    report = report._replace(command=observer.command)
    if as_json:
        run_report.print_fields(report)
    else:
        run_report.print_text(report)
    if report.status == "failed":
        raise typer.Exit(1)
    if expect and report.status == "inconclusive":
        raise Unsupported(f"nothing was learnt from {expect}; --rtol or --atol would set a bound")


class _Guarded(Terminal):
    """Tells the guard what is running, and prints a generated call before it can crash."""

    def __init__(self, guard: CrashGuard, timeout: float | None, is_generated: bool) -> None:
        self._guard, self._is_generated = guard, is_generated
        self._timeout = f" --timeout {timeout:g}" if timeout else ""

    def starting(self, command: str, is_call: bool, explanation: Sequence[str]) -> None:
        self.command = command + self._timeout
        if self._is_generated and is_call:
            say((self.command, "bold"))
        for line in explanation:
            say(line)

    def loading(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._guard.loading(name)

    def running(
        self, title: str, identity: dict[str, Any], backend: str
    ) -> contextlib.AbstractContextManager[None]:
        return self._guard.running(title, identity, backend, self.command)

    def judging(self, started: bool) -> None:
        self._guard.judging(started)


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
