"""`run`: one call or a program, checked and timed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from opforge.checker.arguments.calls import COPIES_TO_CHECK, Args, call_of, words_of
from opforge.checker.arguments.spelling import example_words, shortest_name
from opforge.checker.runs import run_once
from opforge.checker.runs.judged_call import JudgedCall
from opforge.checker.runs.subjects import Outcome, Subject
from opforge.core.errors import BadInput
from opforge.core.quoting import shell_word
from opforge.core.spelling import option
from opforge.core.tensor_files import check_target, save_tensors
from opforge.runner.backends import Backend, get_backend

from . import parameters
from .observer import SILENT, Observer
from .parameters import Impl, PathLike

if TYPE_CHECKING:
    from opforge.core.arrays import Array
    from opforge.runner.catalog import Catalog


class RunReport(NamedTuple):
    subject: Subject
    backend: str
    seed: int
    command: str  # that runs it again; empty if it took values or a callable
    outcome: Outcome
    seconds: float | None  # of a warm call; a wrong result is not timed
    saved_to: Path | None
    saved_names: list[str]

    @property
    def status(self) -> str:
        """One of "ok", "failed", "inconclusive" and "not checked"."""
        return self.outcome.status

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def results(self) -> dict[str, Array]:
        return self.outcome.results

    @property
    def message(self) -> str | None:
        """Why it is not ok."""
        comparison = self.outcome.comparison
        return comparison.problem or comparison.doubt if comparison else self.outcome.basis

    def __bool__(self) -> bool:
        return self.ok


def run(
    catalog: Catalog,
    /,
    subject: PathLike,
    args: Args | None = None,
    *,
    backend: str | None = None,
    impl: Impl | None = None,
    against: str | None = None,
    tensors: str | None = None,
    seed: int = 0,
    check: bool = True,
    save: PathLike | None = None,
    expect: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fold: bool = True,
    explain: bool = False,
    observer: Observer = SILENT,
) -> RunReport:
    """Runs an op, a program or a model once, checks its results, and times it, in this process.

    `args` is a list or a dict of values, or text such as "f16:2x3 dim=1". Without it, a valid call
    is generated. With `explain`, the observer hears what was folded and fused. The other
    parameters are the options of `opforge run`.
    """
    name, path = parameters.text_of("subject", subject), parameters.program_path(subject)
    expected = None if expect is None else parameters.text_of("expect", expect)
    _require_one_judge(against, expected, check, {"rtol": rtol, "atol": atol})
    parameters.require_integer("seed", seed, 0)
    if path and (impl or against not in (None, "reference")):
        both = f"{option('impl')} and {option('against')}"
        raise BadInput(f"{both} take a single call, not a program")
    peer = parameters.impl_name(impl)
    parameters.require_one_target(backend, peer, against)
    peer, against = parameters.with_tensors(tensors, peer, against)
    if file := parameters.path_or_none("save", save):
        check_target(file)
    if peer:
        with observer.loading(peer):
            chosen = _peer(peer)
    else:
        chosen = get_backend(backend or "cpu")

    words = words_of(args)
    spelled = [shell_word(word.strip()) for word in words or []]
    what: Subject
    folds = ["nothing was folded: a single call runs as it is"] * explain
    if path:
        from opforge.checker.arguments.programs import Prepared, open_with_inputs
        from opforge.checker.runs.flow_run import FlowRun
        from opforge.checker.runs.program_run import ProgramRun

        prepared, inputs = open_with_inputs(path, catalog, args, not fold, seed, observer.note)
        spelled, folds = [shell_word(name), *spelled], prepared.explanation() if explain else []
        if isinstance(prepared, Prepared):
            what = ProgramRun(name, prepared, inputs)
            folds += chosen.explain(prepared.folded) if explain and fold else []
        else:
            what = FlowRun(name, prepared, inputs)
    else:
        copies = COPIES_TO_CHECK if check and not expect else 1
        op, arguments = call_of(catalog, name, args, seed, copies)
        what = JudgedCall(op, arguments, chosen, against, observer.judging)
        spelled = example_words(op, seed) if words == [] else spelled
        spelled.insert(0, shortest_name(catalog, op))
    options: dict[str, object] = {
        "--backend": None if backend == "cpu" else backend,
        "--impl": peer,
        "--against": against,
        "--tensors": tensors,
        "--seed": seed or None,
        "--registry": catalog.registry,
        "--expect": expected,
        "--rtol": rtol,
        "--atol": atol,
    }
    spelled += [f"{key} {shell_word(str(v))}" for key, v in options.items() if v is not None]
    spelled += ["--no-fold"] * bool(path and not fold)
    command = "" if words is None or callable(impl) else " ".join(["opforge run", *spelled])
    observer.starting(command, path is None, folds)
    if file:
        check_target(file, what.result_dtypes())

    with observer.running(what.title, what.identity, chosen.name):
        if expected:
            outcome = run_once.against_file(what, chosen, expected, rtol, atol)
        elif not check:
            outcome = replace(what.run(chosen), basis=f"{_no_check()} was given")
        else:
            outcome = what.against_reference(chosen)
            if (rtol, atol) != (None, None) and (judge := _judge(against)).name != chosen.name:
                outcome = run_once.with_tolerances(what, outcome, judge, rtol, atol)
        is_timed = not outcome.failed and (outcome.comparison or outcome.tensors)
        seconds = run_once.warm_seconds(what, chosen) if is_timed else None

    if outcome.failed and not outcome.tensors:
        file = None
    saved = outcome.tensors_for(file) if file else {}
    if file:
        save_tensors(file, saved)
    return RunReport(what, chosen.name, seed, command, outcome, seconds, file, list(saved))


def _peer(name: str) -> Backend:
    from opforge.checker.adapters import load_impl

    return load_impl(name)


def _judge(against: str | None) -> Backend:
    return _peer(against) if against and against != "reference" else get_backend("reference")


def _no_check() -> str:
    return option("check=False", "--no-check")


def _require_one_judge(
    against: str | None, expect: str | None, check: bool, limits: dict[str, float | None]
) -> None:
    if expect is not None and not check:
        both = f"{option('expect')} asks for a check and {_no_check()} for none"
        raise BadInput(f"{both}; give one of them")
    if expect == "":
        raise BadInput(f"{option('expect')} needs the name of a file")
    for name, limit in limits.items():
        if limit is not None and not check:
            why = f"sets what a check allows, and {_no_check()} asks for none"
            raise BadInput(f"{option(name)} {why}")
        parameters.require_tolerance(name, limit)
    if against and (expect is not None or not check):
        neither = f"neither {option('expect')} nor {_no_check()}"
        raise BadInput(f"{option('against')} names a judge, so it goes with {neither}")
