"""`check` and `bench` of a kernel against a reference function, with no registry."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from opforge.checker.adapters import TENSORS, require_impl
from opforge.checker.adapters.numpy_tensors import NumpyTensors
from opforge.checker.adapters.torch_tensors import TorchTensors
from opforge.checker.adapters.triton_interpreter import uses_triton
from opforge.checker.pairs import files
from opforge.checker.pairs.campaign import Campaign
from opforge.checker.pairs.campaign import Options as Options
from opforge.checker.pairs.declared import declare, read_params
from opforge.checker.pairs.examples import Example as Example
from opforge.checker.pairs.examples import (
    declared_names,
    kind_of,
    parameters_of,
    positional_names,
    read_examples,
    taken_apart,
)
from opforge.checker.pairs.session import Session
from opforge.checker.pairs.sides import Pair, Side
from opforge.checker.pairs.study import Study
from opforge.core.errors import BadInput, Unsupported
from opforge.core.spelling import option
from opforge.core.system.worker import WorkerError, WorkerLost

from . import parameters
from .observer import Observer
from .pair_report import PairBenchReport, PairReport, PairTiming


@dataclass
class Request:
    """The parameters of `check` that say what a pair is."""

    kernel: Any
    reference: Any
    examples: Any
    tensors: str | None = None
    device: str | None = None
    args: Any = None
    fixed: Any = None
    rtol: float | None = None
    atol: float | None = None
    timeout: float | None = None
    in_process: bool = False
    is_scaled_on_device: bool = True
    notes: list[str] = field(default_factory=list)


def check_pair(request: Request, options: Options, observer: Observer) -> PairReport:
    with _opened(request, options) as (session, studies):
        return _checked(request, session, studies, options, observer)


def bench_pair(
    request: Request, options: Options, turns: int, threads: int | None, observer: Observer
) -> PairBenchReport:
    """Nothing is timed unless the check finds no fault."""
    request.is_scaled_on_device = False
    timings = []
    with _opened(request, options) as (session, studies):
        if threads and session.pair.kind.name != "torch":
            raise BadInput(
                f"{option('threads')} sets PyTorch's threads, but the tensors are NumPy's"
            )
        report = _checked(request, session, studies, options, observer)
        for study in () if report.failed else studies:
            asked = (study.example, study.traits, threads)
            try:
                times = [session.turn(*asked) for _ in observer.track(range(turns), "timing")]
            except (WorkerError, WorkerLost) as error:
                raise Unsupported(f"the example could not be timed: {error}") from error
            ours, theirs = map(min, zip(*times, strict=True))
            ratios = [reference / kernel for kernel, reference in times]
            spread = (max(ratios) - min(ratios)) / (theirs / ours)
            timings.append(
                PairTiming(str(study.example), session.pair.kind.device, ours, theirs, spread)
            )
    return PairBenchReport(report, timings)


def _checked(
    request: Request,
    session: Session,
    studies: Sequence[Study],
    options: Options,
    observer: Observer,
) -> PairReport:
    pair, notes = session.pair, request.notes
    if any(study.traits.evaluates for study in studies):
        notes.append(
            "the reference is random while training, so both modules were put in eval mode"
        )
    if pair.kind.device == "cpu" and uses_triton(pair.kernel.function):
        notes.append("the tensors are on the CPU, so Triton's interpreter runs the kernel")
    if all(study.is_stuck for study in studies):
        notes.append("the reference accepted no other sizes than the example's")
    tally = Campaign(session, studies, options, notes.append).run()
    for note in (notes := session.notes + notes):
        observer.note(note)
    return PairReport(pair.kernel.label, pair.reference.label, options.seed, tally, notes)


@contextlib.contextmanager
def _opened(request: Request, options: Options) -> Iterator[tuple[Session, list[Study]]]:
    for name in ("rtol", "atol"):
        parameters.require_tolerance(name, getattr(request, name))
    if request.tensors is not None:
        parameters.require_among("tensors", request.tensors, TENSORS)
    request.device = None if request.device is None else str(request.device)
    _require_device(request.device)
    params, fixed = (
        read_params(request.args),
        parameters.names_of("fixed", request.fixed, commas=True),
    )
    kernel, reference, examples = _read(request, options.seed)
    kind, functions = kind_of(examples, request.device), (reference.function, kernel.function)
    if request.tensors not in (None, kind.name):
        cause = f"is {request.tensors}, but the examples hold {kind.name} tensors"
        raise BadInput(f"{option('tensors')} {cause}")
    if options.gradients and kind.name != "torch":
        raise BadInput(f"{option('gradients')} come from autograd, so they need torch tensors")
    forms, calls = [], []
    for number, example in enumerate(examples):
        names = positional_names(functions, example)
        names = declared_names(names, [param.name for param in params], example)
        form, call = taken_apart(example, number, names, kind)
        forms.append(form)
        calls.append(call)
    declared = [declare(call, params, fixed) for call in calls]
    mutable = frozenset(n for each in declared for n, param in each.params.items() if param.mutable)
    pair = Pair(kernel, reference, kind, forms, request.rtol, request.atol, mutable)
    with Session(pair, request.timeout, request.in_process) as session:
        yield session, [Study(session, *both) for both in zip(calls, declared, strict=True)]


def _read(request: Request, seed: int) -> tuple[Side, Side, list[Example]]:
    load = functools.cache(files.load_file)
    if request.examples is None and isinstance(request.kernel, str):
        request.kernel = request.kernel.removesuffix(":ModelNew")
    if request.examples is None and isinstance(request.reference, str):
        request.reference = request.reference.removesuffix(":Model")
    if parameters.is_python_file(request.kernel) or parameters.is_python_file(request.reference):
        return _kernelbench(request, load, seed)
    kernel = _side(request.kernel, "kernel", load)
    reference = _side(request.reference, "reference", load)
    given = request.examples
    if given is None:
        example = option("examples=[(x, weight, 1e-6)]", "--example 'f32:8x512 f32:512 1e-6'")
        raise BadInput(f"a reference function needs a call to start from, such as {example}")
    given = [given] if isinstance(given, str) else given
    if isinstance(given, list | tuple) and any(isinstance(each, str) for each in given):
        kind, rng = _kind_for_words(request, kernel), np.random.default_rng(seed)
        known = [*(parameters_of(reference.function) or parameters_of(kernel.function)).values()]
        given = [files.example_of(e, kind, rng, known) if isinstance(e, str) else e for e in given]
    return kernel, reference, read_examples(given, (reference.function, kernel.function))


def _side(given: Any, role: str, load: files.Loader) -> Side:
    if isinstance(given, str) and ":" in given:
        return files.side_named(given, role, load)
    if isinstance(given, type) and hasattr(given, "forward"):
        raise BadInput(f"the {role} is the class {given.__name__}; pass an instance of it")
    if not callable(given):
        named = f"{option('impl')} FILE.py:FUNCTION" if role == "kernel" else option("against")
        raise BadInput(f"the {role} is {given!r}, but must be a function; give it as {named}")
    return Side.of(given, role)


def _kind_for_words(request: Request, kernel: Side) -> NumpyTensors:
    if request.tensors != "torch":
        return NumpyTensors()
    request.device = _device(request.device, wants_gpu=uses_triton(kernel.function))
    return TorchTensors()


def _device(asked: str | None, wants_gpu: bool) -> str:
    require_impl("torch")
    torch = importlib.import_module("torch")
    return asked or ("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def _require_device(device: str | None) -> None:
    if device in (None, "cpu"):
        return
    require_impl("torch")
    torch = importlib.import_module("torch")
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError):
        raise BadInput(
            f"{option('device')} is {device!r}, but must be such as cpu or cuda:0"
        ) from None
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type != kind:
        raise Unsupported(f"PyTorch finds no {kind} device")


def _kernelbench(
    request: Request, load: Callable[[Path], Any], seed: int
) -> tuple[Side, Side, list[Example]]:
    from opforge.checker.pairs.kernelbench import Problem

    paths = []
    for given in (request.kernel, request.reference):
        if not parameters.is_python_file(given):
            forms = "as FILE.py:FUNCTION, or both as files in KernelBench's layout"
            raise BadInput(f"give both the kernel and the reference {forms}")
        if not (path := Path(os.fspath(given)).expanduser()).is_file():
            raise BadInput(f"there is no file {path}")
        paths.append(path.absolute())
    if request.examples is not None:
        cause = "needs functions, named as FILE.py:FUNCTION; whole files bring get_inputs"
        raise BadInput(f"{option('examples', '--example')} {cause}")
    device = request.device = _device(request.device, wants_gpu=True)
    problem = Problem(*map(load, paths))
    scaling = problem.scaling() if request.is_scaled_on_device or device == "cpu" else {}
    if scaling:
        changes = ", ".join(f"{was} to {now}" for was, now in scaling.items())
        request.notes.append(f"the problem is large, so sizes were scaled down: {changes}")
    return *problem.sides(scaling, seed, device), [problem.example(scaling, seed)]
