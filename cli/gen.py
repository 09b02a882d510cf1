"""`opforge gen`: from a registry to its generated files."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.api import generating
from opforge.core.errors import BadInput
from opforge.core.quoting import shell_line
from opforge.core.spelling import counted

from .options import Json, Registry
from .output import complain, print_json, say

if TYPE_CHECKING:
    from opforge.api.generating import Changes

Stamp = tuple[Path, int, int]  # a file, when it changed, and its size

POLL_SECONDS = 0.1
MOST_LISTED = 20


def gen(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; list stale files, and exit 1 if any.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Generate again on each save, until Ctrl-C.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="Where to write; by default, generated/ beside the registry.",
        ),
    ] = None,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Generate each op's checks, C kernel and tests from the registry."""
    if check and watch:
        raise BadInput("--check writes nothing and --watch keeps writing; give one of them")
    source, target = generating.places(registry, output)
    if watch:
        _watch(source, target, as_json)
    elif check:
        changes = generating.gen(source, output=target, check=True)
        _report_stale(changes, target, as_json, _remedy(registry, output))
        if changes.written or changes.removed:
            raise typer.Exit(1)
    else:
        _report_written(generating.gen(source, output=target), target, as_json)


def _remedy(registry: Path | None, output: Path | None) -> str:
    options = [("--registry", registry), ("-o", output)]
    return shell_line(["opforge", "gen", *(str(x) for pair in options if pair[1] for x in pair)])


def _report_stale(changes: Changes, target: Path, as_json: bool, remedy: str) -> None:
    count = len(changes.written) + len(changes.removed)
    if as_json:
        report = {"stale": changes.written, "orphaned": changes.removed}
        print_json({"target": target, "current": not count, **report})
        return
    for name in changes.written:
        say(f"stale     {target / name}")
    for name in changes.removed:
        say(f"orphaned  {target / name}")
    if count:
        say(("out of date", "bad"), f": {counted(count, 'file')}; run `{remedy}`")
    else:
        say(("up to date", "good"), f": {counted(len(changes.unchanged), 'file')} in {target}")


def _report_written(changes: Changes, target: Path, as_json: bool) -> None:
    if as_json:
        report = {"written": changes.written, "removed": changes.removed}
        print_json({"target": target, **report, "unchanged": len(changes.unchanged)})
        return
    if len(changes.written) <= MOST_LISTED:
        for name in changes.written:
            say(f"wrote    {target / name}")
    for name in changes.removed:
        say(f"removed  {target / name}")
    say(
        (f"{target}: ", "bold"),
        f"{len(changes.written)} written, {len(changes.removed)} removed, "
        f"{len(changes.unchanged)} unchanged",
    )


def _watch(registry: Path, target: Path, as_json: bool) -> None:
    if not registry.is_file():
        raise BadInput(f"{registry}: there is no such file")
    say((f"watching {registry} and its templates; Ctrl-C stops", "faint"), stream=sys.stderr)
    generated = previous = None
    loaded = _of_generator(generating.stamps(registry))
    while True:
        stamps = generating.stamps(registry)
        # An editor saves in several steps, so wait until two looks agree.
        if stamps == previous and stamps != generated:
            generated = stamps
            if stamps and _of_generator(stamps) != loaded:
                # This process holds the old generator, whose output would pass for current.
                os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
            try:
                _report_written(generating.gen(registry, output=target), target, as_json)
            except BrokenPipeError:
                raise
            except (BadInput, OSError) as error:
                complain(str(error))
        previous = stamps
        time.sleep(POLL_SECONDS)


def _of_generator(stamps: list[Stamp]) -> list[Stamp]:
    return [stamp for stamp in stamps if stamp[0].suffix == ".py"]
