"""Checks every call of a workload in every library, then times the libraries in turns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence

from opforge.core.errors import BadInput, OpError, Unsupported, did_you_mean

from ..verdict.verify import verify
from .engines.table import ENGINES
from .figures import Measurement, Row
from .library import OURS, Setup
from .limits import Probe
from .process import Crash, Remote, Worker
from .work import work_of
from .worker import PEERS
from .workloads import Item, Workload

TURNS = 8
_SECONDS_A_TURN = 0.5  # shared among the calls
_MOST_SECONDS_A_CALL = 0.1
SECONDS_TO_SETTLE = 0.06  # idle OpenMP and OpenBLAS threads spin for less than this
ON_THE_CPU = ("cpu", "portable")


def peers_named(words: str, known: Sequence[str] = tuple(PEERS)) -> list[str]:
    """From a list such as "torch,numpy". `known` are those that can run the subject."""
    if words == "all":
        return [*known]
    names = [] if words in ("", "none") else list(dict.fromkeys(words.split(",")))
    for name in (name for name in names if name not in known):
        listed = f"the peers for this are {', '.join(known)}"
        if name in PEERS:
            raise BadInput(f"{name} cannot run a whole program; {listed}")
        if name in ENGINES:
            raise BadInput(f"{name} runs only a whole .pt2 model; {listed}")
        raise BadInput(f"unknown peer '{name}'{did_you_mean(name, known) or f'; {listed}'}")
    return names


def measure(
    workload: Workload,
    setup: Setup,
    peers: Sequence[str],
    track: Callable[[range, str], Iterable[int]] = lambda steps, label: steps,
    turns: int = TURNS,
) -> Measurement:
    """A peer may be the user's `file.py:function`. If any result of that or of ours is wrong,
    nothing is timed. `track` may show progress."""
    measurement = Measurement(workload.name, setup.backend, setup.threads, workload.is_model)
    with contextlib.ExitStack() as stack:
        workers = _start(stack, setup, peers, measurement)
        ready: dict[Worker, list[int]] = {worker: [] for worker in workers}
        for key in track(range(len(workload.items)), f"checking {workload.name}"):
            item = workload.items[key]
            row = Row(item.label, item.count, item.elements, item.is_view, work_of(item))
            measurement.rows.append(row)
            for worker in workers:
                if _check(worker, key, item, measurement):
                    ready[worker].append(key)
        if measurement.failures:
            return measurement
        probe = _probe(setup, measurement)
        for _ in track(range(turns), f"timing {workload.name}"):
            if probe:
                time.sleep(SECONDS_TO_SETTLE)
                probe.take_turn()
            for worker, keys in ready.items():
                if keys:
                    _take_turn(worker, keys, measurement)
    return measurement


def _is_on_trial(worker: Worker) -> bool:
    return worker.library not in PEERS


def _fail(worker: Worker, what: str, problem: object, measurement: Measurement) -> None:
    where = measurement.backend if worker.is_ours else worker.library
    measurement.failures.append(f"{what} on {where}: {problem}")


def _start(
    stack: contextlib.ExitStack, setup: Setup, peers: Sequence[str], measurement: Measurement
) -> list[Worker]:
    launched = [
        stack.enter_context(contextlib.closing(Worker(name, setup))) for name in (OURS, *peers)
    ]
    workers = []
    for worker in launched:
        try:
            measurement.versions[worker.library] = worker.start()
            workers.append(worker)
        except (Unsupported, Crash) as error:
            if _is_on_trial(worker):
                raise Unsupported(f"cannot start {worker.library}: {error}") from error
            measurement.missing_peers[worker.library] = str(error)
    return workers


def _probe(setup: Setup, measurement: Measurement) -> Probe | None:
    if setup.backend not in ON_THE_CPU:
        return None
    try:
        probe = Probe(setup, (row.work for row in measurement.rows))
    except Unsupported as error:
        measurement.missing_peers["the machine's limits"] = str(error)
        return None
    measurement.limits = probe.limits
    return probe


def _check(worker: Worker, key: int, item: Item, measurement: Measurement) -> bool:
    """Whether this call may be timed in this library. If not, the reason is recorded."""
    row, remote = measurement.rows[key], Remote(worker, key, item)
    try:
        if not worker.is_ours and any(param.is_seed for param in item.op.schema.params):
            remote.run(item.op, item.arguments)  # its random numbers are its own
            return True
        comparison = verify(item.op, item.arguments, remote, external=not worker.is_ours).comparison
        if worker.is_ours:
            row.checked = comparison is not None and comparison.ok
        if comparison is None or not comparison.failed:
            return True
        problem = f"wrong result: {comparison.problem}"
    except Unsupported as error:
        if worker.is_ours:
            raise
        row.skipped[worker.library] = str(error)
        return False
    except OpError as error:
        problem = f"refused the call: {error}"
    except Crash as error:
        problem = str(error)
    if _is_on_trial(worker):
        _fail(worker, item.label, problem, measurement)
    else:
        row.skipped[worker.library] = problem
    return False


def _take_turn(worker: Worker, keys: list[int], measurement: Measurement) -> None:
    if measurement.failures or worker.library in measurement.missing_peers:
        return
    time.sleep(SECONDS_TO_SETTLE)
    seconds_each = min(_SECONDS_A_TURN / len(measurement.rows), _MOST_SECONDS_A_CALL)
    try:
        times: dict[int, float] = worker.ask("time", keys, seconds_each)
    except (Crash, OpError, Unsupported) as error:
        if _is_on_trial(worker):
            _fail(worker, measurement.workload, error, measurement)
        else:
            measurement.missing_peers[worker.library] = str(error)
        return
    for key, seconds in times.items():
        measurement.rows[key].add_turn(worker.library, seconds)
