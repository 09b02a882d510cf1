"""`opforge check`: drawn or recorded calls, valid and invalid, on each chosen op and backend."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput, OpError, Unsupported

from .options import (
    Json,
    Patterns,
    Registry,
    Seed,
    complete_backend,
    dtype_names,
    is_program,
    open_catalog,
)
from .targets import Against, Impl, require_one_target, require_seconds

if TYPE_CHECKING:
    from opforge.checker.cases.case_files import Recorded
    from opforge.core.op import OpDef
    from opforge.runner.catalog import Catalog

USUAL_JOBS, MOST_JOBS = 8, 256  # each may have a thread for every core, or a device of its own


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
    program, and perhaps its inputs, it checks each step on that step's real inputs.

    \b
      opforge check gelu 'split*' --backend all
      opforge check _softmax --impl kernels.py:softmax --dtype f32 --valid-only
      opforge check model.pt2 --impl executorch
      opforge check --sanitize --shard 1/4 --junit report.xml
    """
    from opforge.checker.adapters import is_compiled
    from opforge.checker.runs.campaign import Check, Selection, run_checks, select
    from opforge.checker.runs.expected_failures import expected_failures, naming_no_op
    from opforge.checker.runs.in_process import DEFAULT_COUNT
    from opforge.checker.runs.worker import Target
    from opforge.checker.runs.workers import Nursery
    from opforge.core.system.settings import usable_cores

    from .check_progress import progress_bar
    from .check_report import Summary

    require_one_target(backend, impl, against)
    require_seconds("--budget", budget)
    require_seconds("--timeout", timeout)
    _require_places(junit, failures)
    names = _target_names(backend, impl, sanitize)
    targets = [Target(name, impl is not None, against, registry) for name in names]
    if patterns and is_program(patterns[0]):
        from .model_check import check_program

        drawing: dict[str, object] = {"--cases": cases, "--dtype": dtype, "--count": count}
        drawing |= {"--only": only, "--budget": budget, "--junit": junit}
        drawing["--shard"] = None if shard == "1/1" else shard
        if given := [option for option, value in drawing.items() if value is not None]:
            raise BadInput(f"{given[0]} is for checking ops, not the steps of {patterns[0]}")
        check_program(
            patterns,
            targets,
            seed=seed,
            timeout=timeout,
            sanitize=sanitize,
            failures=failures,
            as_json=as_json,
        )
        return
    if impl and ":" in impl and not is_compiled(impl) and not patterns and not cases:
        raise BadInput(f"name the op that {impl} implements: opforge check OP --impl {impl}")

    catalog = open_catalog(registry)
    ops = catalog.select(patterns or [])
    if impl and is_compiled(impl) and not patterns:
        from opforge.checker.adapters.compiled_library import implemented

        ops = implemented(impl, ops)
    recorded = _recorded(cases, catalog, ops if patterns else None) if cases else {}
    selection = Selection(
        seed=seed,
        count=count or (None if budget or cases else DEFAULT_COUNT),
        only=only,
        dtypes=dtype_names("--dtype", [item for word in dtype or [] for item in word.split(",")]),
        valid_only=valid_only,
        shard=_shard(shard),
        file=cases,
        recorded=recorded,
    )
    ops = [op for op in ops if next(selection.tickets(op), None)]
    if not ops:
        raise BadInput(_why_no_calls(cases, patterns, selection.dtypes, only, valid_only))
    stray = [
        advice
        for path in dict.fromkeys(op.registry for op in ops)
        for name in names
        for advice in naming_no_op(expected_failures(path, name), catalog.names)
    ]

    options = ["--sanitize"] * sanitize + ["--timeout", f"{timeout or 0:g}"] * bool(timeout)
    checks = select([Check(op, t, options, timeout) for op in ops for t in targets], selection)
    with Nursery(targets, sanitize) as nursery:
        with progress_bar(checks, selection, budget) as advance:
            workers = jobs or min(usable_cores(), USUAL_JOBS)
            run_checks(nursery, checks, selection, workers, budget, advance)
        if not no_shrink and any(each.tally.failures for each in checks):
            from opforge.checker.runs.shrinking import Shrinking

            Shrinking(nursery, catalog, failures, sanitize).apply(checks)

    summary = Summary(checks, selection, stray, budget)
    if as_json:
        summary.print_json()
    else:
        summary.print_text()
    if junit:
        from .check_junit import write_junit

        write_junit(junit, summary)
    if summary.failed:
        raise typer.Exit(1)
    if not summary.passed:
        raise Unsupported(f"no result was compared: {summary.why_nothing_was_compared()}")


def _target_names(backend: str | None, impl: str | None, sanitize: bool) -> list[str]:
    from opforge.runner.backends import BACKENDS, get_backend
    from opforge.runner.backends.cpu.backend import NativeBackend

    if impl:
        if sanitize:
            raise BadInput("--sanitize builds our own C, so it does not go with --impl")
        return [impl]
    if backend == "all":
        names = [name for name in BACKENDS if name != "reference"]
        return [n for n in names if not sanitize or isinstance(get_backend(n), NativeBackend)]
    names = list(dict.fromkeys(("cpu" if backend is None else backend).split(",")))
    for name in names:
        if not isinstance(get_backend(name), NativeBackend) and sanitize:
            raise BadInput(f"--sanitize builds our C, and the {name} backend runs none")
    return names


def _require_places(junit: Path | None, failures: Path | None) -> None:
    """Now, and not after a long run."""
    from opforge.core.system.atomic import require_writable

    if junit:
        require_writable(junit)
    if failures and failures.exists() and not failures.is_dir():
        raise BadInput(f"--failures needs a folder, but {failures} is a file")


def _shard(word: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", word.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard is '{word}', but must be I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def _recorded(
    path: Path, catalog: Catalog, chosen: list[OpDef] | None
) -> dict[str, list[Recorded]]:
    """By the op's full name. Once ops are named, the file may hold others that nobody knows."""
    from opforge.checker.cases.case_files import read_cases

    by_op: dict[str, list[Recorded]] = {}
    for case in read_cases(path, catalog):
        name = case.fields["op"]
        try:
            name = name if name in catalog.names else catalog.op(name).schema.name
        except OpError as error:
            if chosen is None:
                raise BadInput(f"{path}:{case.index}: {error}") from None
        by_op.setdefault(name, []).append(case)
    return by_op


def _why_no_calls(
    cases: Path | None,
    patterns: list[str] | None,
    dtypes: tuple[str, ...],
    only: int | None,
    valid_only: bool,
) -> str:
    named = " or ".join(patterns or [])
    if cases is None:
        return f"--dtype matches nothing: no call of {named or 'any op'} is {' or '.join(dtypes)}"
    wanted = [f"of {named}"] * bool(named) + [f"with {' or '.join(dtypes)}"] * bool(dtypes)
    wanted += [f"on line {only}"] * (only is not None)
    return f"{cases} holds no {'valid ' * valid_only}call {' '.join(wanted)}".rstrip()
