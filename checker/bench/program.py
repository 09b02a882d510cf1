"""Checks a whole program or model in each library, then times the libraries in turns."""

from __future__ import annotations

import collections
import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph
from opforge.runner.backends.reference import has_reference
from opforge.runner.frontends.pt2 import is_model

from ..verdict.model.results import compare_results
from .engines.converted import Converted
from .engines.table import ENGINES
from .engines.yardstick import Yardstick, ordinary_size
from .library import OURS, Setup
from .limits import Probe
from .measure import ON_THE_CPU, SECONDS_TO_SETTLE
from .process import Crash, Worker
from .program_worker import ProfileRow
from .subject import Subject
from .work import flops_of

FORMAT, VERSION = "opforge bench program", 1
AGREEMENT = 1e-4  # of a result's largest element
_SECONDS_A_TURN = 0.25


@dataclass
class Timing:
    version: str
    load_seconds: float = 0
    checked: str = ""  # how its results were found to be right
    difference: float | None = None  # from ours, as a share of the largest element
    turns: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # resident in its process, the interpreter and libraries included

    @property
    def seconds(self) -> float:
        return min(self.turns)

    @property
    def spread(self) -> float:
        return statistics.median(self.turns) / self.seconds - 1


@dataclass
class ProgramMeasurement:
    program: str
    backend: str
    threads: int
    flops: int  # of its products and convolutions, by the direct method
    peak_flops: float = 0
    libraries: dict[str, Timing] = field(default_factory=dict)
    profile: list[ProfileRow] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def ratio(self, library: str) -> float:
        return self.libraries[library].seconds / self.libraries[OURS].seconds

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.libraries if name != OURS)
        return min(peers, key=self.ratio, default=None)

    def share_of_peak(self, library: str) -> float | None:
        if not (self.flops and self.peak_flops):
            return None
        return self.flops / self.libraries[library].seconds / self.peak_flops

    def drop(self, library: str, problem: object) -> None:
        self.libraries.pop(library, None)
        if library == "torch" or library in ENGINES:
            self.skipped[library] = str(problem)
        else:
            self.failures.append(f"{self.backend if library == OURS else library}: {problem}")


def measure_program(
    program: Graph,
    subject: Subject,
    setup: Setup,
    peers: Sequence[str],
    track: Callable[[range, str], Iterable[int]],
    turns: int,
) -> ProgramMeasurement:
    """A peer is `torch`, an engine, or the user's `file.py:function`. If the results of that
    function or of opforge are wrong, nothing is timed."""
    flops = sum(_flops_by_dtype(program).values())
    measured = ProgramMeasurement(str(subject.path), setup.backend, setup.threads, flops)
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(contextlib.closing(Worker(name, setup, "program_worker")))
            for name in (OURS, *peers)
        }
        results, written = {}, {}
        with Converted(subject, setup.registry) as converted:
            for number in track(range(len(workers)), f"loading {program.name}"):
                name, worker = [*workers.items()][number]
                try:
                    timing = measured.libraries[name] = Timing(worker.start())
                    loaded = _load(worker, program, subject, converted)
                    results[name], written[name], timing.load_seconds = loaded
                except (Crash, OpError, Unsupported) as error:
                    if name == OURS and not isinstance(error, Crash):
                        raise
                    measured.drop(name, error)
            if not measured.failures:
                _check_by_agreement(subject, results, measured)
                _check_by_yardstick(converted, results, measured)
                _check_by_reference(program, subject, results, written[OURS], measured)
        if not measured.failures:
            _time(workers, setup, measured, track(range(turns), f"timing {program.name}"))
    if measured.failures:
        measured.libraries.clear()
    return measured


def _flops_by_dtype(program: Graph) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for step in program.steps:
        if flops := flops_of(step.op, step.arguments, step.plan):
            counts[step.plan.outputs[0].dtype] += flops
    return counts


def _precision(program: Graph) -> str:
    """The float of most of its products, or else of its results."""
    products = (dtype for dtype, _ in _flops_by_dtype(program).most_common())
    results = (each.dtype for each in program.outputs if each.dtype in dtypes.FLOATS)
    return next(products, None) or next(results, "float32")


def _load(
    worker: Worker, program: Graph, subject: Subject, converted: Converted
) -> tuple[list[Array], list[Array], float]:
    request: tuple[Any, ...] = "load", subject
    if engine := ENGINES.get(worker.library):
        if subject.written:
            raise Unsupported("a model that writes its inputs or buffers is not converted")
        if (precision := _precision(program)) not in worker.ask("precisions"):
            raise Unsupported(f"it does not compute in {precision} on this CPU")
        forms = [(tuple(each.shape), each.dtype) for each in program.outputs]
        request = "load_converted", subject, converted.folder(engine.conversion), forms, precision
    results, written, seconds = worker.ask(*request)
    return results, written, seconds


def _check_by_agreement(
    subject: Subject, results: dict[str, list[Array]], measured: ProgramMeasurement
) -> None:
    for name in results.keys() - {OURS}:
        difference = measured.libraries[name].difference = _difference(results[OURS], results[name])
        is_close = difference is not None and difference <= AGREEMENT
        if is_model(subject.path) and is_close and all(map(_agree, results[OURS], results[name])):
            measured.libraries[name].checked = "agrees with opforge"
            measured.libraries[OURS].checked = f"agrees with {name}"


def _check_by_yardstick(
    converted: Converted, results: dict[str, list[Array]], measured: ProgramMeasurement
) -> None:
    """Engines round at other places than the graph, so the reference cannot judge them. Another
    library that does not pass here is left to the reference."""
    unchecked = [name for name, timing in measured.libraries.items() if not timing.checked]
    if ENGINES.keys().isdisjoint(unchecked):
        return
    try:
        yardstick = Yardstick.saved_in(converted.folder("eager"))
    except Unsupported as error:
        for name in ENGINES.keys() & unchecked:
            measured.drop(name, f"its results cannot be checked: {error}")
        return
    for name in unchecked:
        if (verdict := yardstick.judge(results[name])).ok:
            measured.libraries[name].checked = "as accurate as eager PyTorch"
        elif name in ENGINES and verdict.failed:
            measured.drop(name, f"wrong result: {verdict.problem}")
        elif name in ENGINES:
            measured.libraries[name].checked = f"inconclusive: {verdict.doubt}"


def _check_by_reference(
    program: Graph,
    subject: Subject,
    results: dict[str, list[Array]],
    written: list[Array],
    measured: ProgramMeasurement,
) -> None:
    """It is slow on a model, so it comes last."""
    unjudged = next((step.op for step in program.steps if not has_reference(step.op)), None)
    for name, timing in list(measured.libraries.items()):
        if timing.checked:
            continue
        got = results[name]
        if name != OURS and timing.difference is None:
            measured.drop(name, "its results have other shapes or dtypes")
        elif unjudged and name != OURS and (timing.difference or 0) > AGREEMENT:
            measured.drop(name, f"its results differ by {timing.difference:.1e} of the largest")
        elif unjudged:
            timing.checked = f"not checked: {unjudged.schema.short_name} has no reference"
        elif (
            verdict := compare_results(program, list(subject.inputs.values()), got + written)
        ).failed:
            measured.drop(name, f"wrong result: {verdict.problem}")
        elif verdict.doubt:
            timing.checked = f"inconclusive: {verdict.doubt}"
        else:
            timing.checked = "agrees with the reference"


def _agree(ours: Array, theirs: Array) -> bool:
    """On the scale of the ordinary elements, which a mask's huge values must not set."""
    a, b = (np.real(x).astype(np.float64) for x in (ours, theirs))
    return np.allclose(a, b, rtol=AGREEMENT, atol=AGREEMENT * ordinary_size(b), equal_nan=True)


def _difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float | None:
    """The worst, as a share of its result's largest finite element. None if the forms differ."""
    if [(a.shape, a.dtype) for a in ours] != [(a.shape, a.dtype) for a in theirs]:
        return None
    worst = 0.0
    for a, b in zip(ours, theirs, strict=True):
        apart = (a != b) & ((a == a) | (b == b))
        if not apart.any():
            continue
        if a.dtype.name not in dtypes.FLOATS:
            return np.inf
        with np.errstate(all="ignore"):
            gap = np.abs(a[apart].astype(np.float64) - b[apart].astype(np.float64)).max()
            share = gap / float(np.abs(b[np.isfinite(b)]).max(initial=0))
        worst = max(worst, np.inf if np.isnan(share) else float(share))
    return worst


def _time(
    workers: dict[str, Worker], setup: Setup, measured: ProgramMeasurement, turns: Iterable[int]
) -> None:
    probe = Probe(setup, ()) if setup.backend in ON_THE_CPU else None
    for _ in turns:
        if probe:
            time.sleep(SECONDS_TO_SETTLE)
            probe.take_turn()
            measured.peak_flops = probe.limits.flops
        for name, timing in list(measured.libraries.items()):
            time.sleep(SECONDS_TO_SETTLE)
            try:
                timing.turns.append(workers[name].ask("time", _SECONDS_A_TURN))
                timing.peak_bytes = workers[name].ask("peak_bytes")
            except (Crash, OpError, Unsupported) as error:
                measured.drop(name, error)
        if measured.failures:
            return
    time.sleep(SECONDS_TO_SETTLE)
    measured.profile = workers[OURS].ask("profile")


def as_fields(
    measurements: Sequence[ProgramMeasurement], cpu: str, avx2: bool
) -> dict[str, object]:
    head = {"format": FORMAT, "version": VERSION, "cpu": cpu, "limited_to_avx2": avx2}
    return {**head, "measurements": [*map(_fields, measurements)]}


def _fields(measured: ProgramMeasurement) -> dict[str, object]:
    fields = asdict(measured)
    for name, timing in measured.libraries.items():
        fields["libraries"][name] |= {
            "seconds": timing.seconds,
            "spread": timing.spread,
            "ratio": measured.ratio(name),
            "share_of_peak": measured.share_of_peak(name),
        }
    fastest = measured.fastest_peer
    return fields | {"fastest_peer": fastest, "ratio": fastest and measured.ratio(fastest)}
