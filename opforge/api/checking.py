"""`check`: generated or recorded calls, valid and invalid, on each chosen op and backend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from opforge.checker.adapters import NamedCallable, is_compiled
from opforge.checker.cases.case_files import Recorded, read_cases
from opforge.checker.runs.campaign import Check, NewWorker, Selection, run_checks, select
from opforge.checker.runs.expected_failures import expected_failures, naming_no_op
from opforge.checker.runs.in_process import DEFAULT_COUNT, InProcess, can_load
from opforge.checker.runs.worker import Target
from opforge.checker.runs.workers import Nursery, Worker
from opforge.core.errors import BadInput, OpError
from opforge.core.op import OpDef
from opforge.core.spelling import option
from opforge.core.system.settings import usable_cores
from opforge.runner.backends import BACKENDS, get_backend
from opforge.runner.backends.cpu.backend import NativeBackend
from opforge.runner.catalog import Catalog

from . import parameters
from .check_report import CheckReport, OpsReport
from .observer import SILENT, Observer
from .parameters import Dtypes, Impl, Names, PathLike

if TYPE_CHECKING:
    from opforge.checker.arguments.calls import Args

USUAL_JOBS = 8  # each may have a thread for every core, or a device of its own


def check(
    catalog: Catalog,
    /,
    subject: Names | PathLike | Impl | None = None,
    args: Args | None = None,
    *,
    ops: Names | None = None,
    backend: Names | None = None,
    impl: Impl | None = None,
    against: Impl | PathLike | None = None,
    tensors: str | None = None,
    examples: Any = None,
    fixed: Names | None = None,
    contiguous: bool = False,
    finite: bool = False,
    gradients: bool = False,
    deterministic: bool | None = None,
    device: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    cases: PathLike | None = None,
    dtypes: Dtypes = None,
    valid_only: bool = False,
    seed: int = 0,
    count: int | None = None,
    only: int | None = None,
    budget: float | None = None,
    jobs: int | None = None,
    shard: tuple[int, int] = (1, 1),
    timeout: float | None = None,
    sanitize: bool = False,
    shrink: bool = True,
    failures: PathLike | None = None,
    in_process: bool = False,
    observer: Observer = SILENT,
) -> CheckReport:
    """Checks results against the reference, and validation errors against the rules.

    `check(kernel, against=reference, examples=[(x, weight, 1e-6)])` compares two functions or
    modules, with no registry, on calls that are varied from the examples. `args` may then give the
    types of the arguments, and `fixed`, `contiguous` and `finite` hold back what must not vary.

    Otherwise `subject` is an op, a glob or a list of them; by default, every op. It may also be the
    path of a model or a program, whose steps (or those of `ops`) are checked on the inputs `args`.

    `impl` takes the place of a backend. It is a callable that takes the op's arguments, with NumPy
    arrays for tensors, or "torch", "executorch", "file.py:function", "kernel.c" or "lib.so".
    It runs in worker processes, so that a crash or a hang costs one call, unless it cannot be sent
    to one or `in_process` is set. The other parameters are the options of `opforge check`.

    With `gradients`, each op's gradient is compared with finite differences of its reference.

    A wrong result raises nothing: see the report's `ok` and `failures`.
    """
    parameters.require_seconds("budget", budget)
    parameters.require_seconds("timeout", timeout)
    _require_numbers(seed, count, only, jobs, shard)
    file = parameters.path_or_none("cases", cases)
    folder = parameters.path_or_none("failures", failures)
    if folder and folder.exists() and not folder.is_dir():
        raise BadInput(f"{option('failures')} needs a folder, but {folder} is a file")
    if in_process and (sanitize or timeout):
        raise BadInput("sanitize and timeout need a worker, so neither goes with in_process")
    if parameters.is_pair(subject, impl, against, examples):
        from . import pairs

        of_ops = {"ops": ops, "backend": backend, "cases": cases, "dtypes": dtypes, "only": only}
        of_ops |= {"sanitize": sanitize or None, "shard": None if shard == (1, 1) else shard}
        parameters.refuse_given(
            {option(key, "--dtype" * (key == "dtypes")): value for key, value in of_ops.items()},
            "is for checking ops, not a kernel against a reference function",
        )
        kernel = parameters.kernel_of(subject, impl, against)
        request = pairs.Request(
            kernel, against, examples, tensors, device, args, fixed, rtol, atol, timeout, in_process
        )
        options = pairs.Options(
            int(seed), count, budget, contiguous, finite, gradients, deterministic, shrink, folder
        )
        return pairs.check_pair(request, options, observer)

    of_pairs = {"fixed": fixed, "device": device, "rtol": rtol, "atol": atol}
    switches = {"contiguous": contiguous, "finite": finite}
    of_pairs |= {key: value or None for key, value in switches.items()}
    parameters.refuse_given(
        {
            option(key): value
            for key, value in (of_pairs | {"deterministic": deterministic}).items()
        },
        f"is for a kernel and a reference function, with {option('examples', '--example')}",
    )
    if callable(subject):
        forms = "check(kernel, against=reference, examples=[...]); or check(OP, impl=kernel)"
        raise BadInput(f"give a reference, or name an op and give the function as impl: {forms}")
    is_program = parameters.program_path(subject)
    patterns = [] if is_program else parameters.names_of("subject", subject)
    if gradients or (any(map(catalog.differentiated, patterns)) and not (impl or against or cases)):
        from .gradient_check import Calls, check_gradients, differentiated_ops

        others: dict[str, object] = {"impl": impl, "against": against, "cases": cases, "ops": ops}
        others |= {"budget": budget, "timeout": timeout, "sanitize": sanitize or None}
        others |= {"shard": None if tuple(shard) == (1, 1) else shard}
        parameters.refuse_given(
            {option(key): value for key, value in others.items()} | {"a model": is_program},
            "does not go with a check of gradients",
        )
        wanted = parameters.dtype_names(option("dtypes", "--dtype"), dtypes)
        return check_gradients(
            catalog,
            differentiated_ops(catalog, patterns, gradients),
            _target_names(backend, None, False),
            Calls(int(seed), count, only, wanted),
        )
    name = parameters.impl_name(impl)
    parameters.require_one_target(backend, name, against)
    name, against = parameters.with_tensors(tensors, name, cast(str | None, against))
    registry = catalog.parts[-1].registry if catalog.registry else None
    names = _target_names(backend, name, sanitize)
    targets = [Target(each, name is not None, against, registry) for each in names]
    flags = ["--sanitize"] * sanitize + ["--timeout", f"{timeout or 0:g}"] * bool(timeout)
    workers = _workers(targets, sanitize, in_process, observer)

    if is_program:
        from .model_check import check_program, open_program

        unfit = {"cases": cases, "dtypes": dtypes, "count": count, "only": only, "budget": budget}
        unfit["shard"] = None if tuple(shard) == (1, 1) else shard
        parameters.refuse_given(
            {option(key, "--dtype" * (key == "dtypes")): value for key, value in unfit.items()},
            f"is for checking ops, not the steps of {subject}",
        )
        program = open_program(catalog, str(subject), args, ops, name, seed, observer)
        with workers as (new_worker, _), new_worker() as worker:
            return check_program(program, worker, targets, timeout, folder, flags, observer)

    parameters.refuse_given({"args": args, "ops": ops}, "is for a model or a program, not for ops")
    chosen = _chosen_ops(catalog, patterns, name, has_file=file is not None)
    selection = Selection(
        seed=int(seed),
        count=count or (None if budget or file else DEFAULT_COUNT),
        only=only,
        dtypes=parameters.dtype_names(option("dtypes", "--dtype"), dtypes),
        valid_only=valid_only,
        shard=shard,
        file=file,
        recorded=_recorded(file, catalog, may_be_unknown=bool(patterns)) if file else {},
    )
    if not (chosen := [op for op in chosen if next(selection.tickets(op), None)]):
        raise BadInput(_why_no_calls(selection, " or ".join(patterns)))
    stray = [
        advice
        for path in dict.fromkeys(op.registry for op in chosen)
        for each in names
        for advice in naming_no_op(expected_failures(path, each), catalog.names)
    ]

    checks = select([Check(op, t, flags, timeout) for op in chosen for t in targets], selection)
    calls = sum(selection.size(c.op) / (1 if c.is_whole else shard[1]) for c in checks)
    with workers as (new_worker, in_process):
        jobs = 1 if in_process else jobs or min(usable_cores(), USUAL_JOBS)
        with observer.checking(calls) as advance:
            run_checks(new_worker, checks, selection, jobs, budget, advance)
        if shrink and any(each.tally.failures for each in checks):
            from opforge.checker.runs.shrinking import Shrinking

            Shrinking(new_worker, catalog, folder, sanitize).apply(checks)
    return OpsReport(checks, selection, stray, budget)


def _require_numbers(
    seed: int, count: int | None, only: int | None, jobs: int | None, shard: tuple[int, int]
) -> None:
    parameters.require_integer("seed", seed, 0)
    limits = [("count", count, 1, None), ("only", only, 0, None)]
    for name, number, least, most in [*limits, ("jobs", jobs, 1, parameters.MOST_JOBS)]:
        if number is not None:
            parameters.require_integer(name, number, least, most)
    match shard:
        case (int(part), int(parts)) if 1 <= part <= parts:
            return
    raise BadInput(f"shard is {shard!r}, but must be (I, N) with I from 1 to N, such as (1, 4)")


@contextlib.contextmanager
def _workers(
    targets: Sequence[Target], sanitize: bool, in_process: bool, observer: Observer
) -> Iterator[tuple[NewWorker, bool]]:
    """Gives what makes a worker, and whether that is this process."""
    name = targets[0].name
    if not in_process and (not isinstance(name, NamedCallable) or name.pickled):
        with Nursery(targets, sanitize) as nursery:
            if not isinstance(name, NamedCallable) or can_load(nursery, targets[0]):
                yield functools.partial(Worker, nursery), False
                return
    if not in_process:
        observer.note(f"{name} cannot be sent to a worker, so it runs in this process")
    yield lambda: contextlib.nullcontext(InProcess()), True


def _target_names(backend: Names | None, impl: str | None, sanitize: bool) -> list[str]:
    if impl:
        if sanitize:
            why = f"builds our own C, so it does not go with {option('impl')}"
            raise BadInput(f"{option('sanitize')} {why}")
        return [impl]
    if backend == "all":
        names = [name for name in BACKENDS if name != "reference"]
        return [n for n in names if not sanitize or isinstance(get_backend(n), NativeBackend)]
    names = list(dict.fromkeys(parameters.names_of("backend", backend, commas=True) or ["cpu"]))
    for name in names:
        if not isinstance(get_backend(name), NativeBackend) and sanitize:
            raise BadInput(f"{option('sanitize')} builds our C, and the {name} backend runs none")
    return names


def _chosen_ops(
    catalog: Catalog, patterns: list[str], impl: str | None, has_file: bool
) -> list[OpDef]:
    ops = catalog.select(patterns)
    if impl and is_compiled(impl) and not patterns:
        from opforge.checker.adapters.compiled_library import implemented

        return implemented(impl, ops)
    if impl and ":" in impl and not patterns and not has_file:
        example = option("check(OP, impl=...)", f"opforge check OP --impl {impl}")
        raise BadInput(f"name the op that {impl} implements: {example}")
    return ops


def _recorded(path: Path, catalog: Catalog, may_be_unknown: bool) -> dict[str, list[Recorded]]:
    """By the op's full name. Once ops are named, the file may hold others that nobody knows."""
    by_op: dict[str, list[Recorded]] = {}
    for case in read_cases(path, catalog):
        name = case.fields["op"]
        try:
            name = name if name in catalog.names else catalog.op(name).schema.name
        except OpError as error:
            if not may_be_unknown:
                raise BadInput(f"{path}:{case.index}: {error}") from None
        by_op.setdefault(name, []).append(case)
    return by_op


def _why_no_calls(selection: Selection, named: str) -> str:
    dtypes = " or ".join(selection.dtypes)
    if selection.file is None:
        cause = f"no call of {named or 'any op'} is {dtypes}"
        return f"{option('dtypes', '--dtype')} matches nothing: {cause}"
    wanted = [f"of {named}"] * bool(named) + [f"with {dtypes}"] * bool(dtypes)
    wanted += [f"on line {selection.only}"] * (selection.only is not None)
    valid = "valid " * selection.valid_only
    return f"{selection.file} holds no {valid}call {' '.join(wanted)}".rstrip()
