"""Checks every call of a workload in every library, then times the libraries in turns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence

from ...generator.errors import BadInput, Unsupported, did_you_mean
from ..checking.verify import verify
from .figures import Measurement, Row
from .library import OURS, Setup
from .process import Remote, Worker
from .worker import PEERS, Crash
from .workloads import Item, Workload

TURNS = 8
_SECONDS_A_TURN = 0.5  # shared among the calls
_MOST_SECONDS_A_CALL = 0.1
_SECONDS_TO_SETTLE = 0.06  # idle OpenMP and OpenBLAS threads spin for less than this
_PLANNED_PEERS = ("executorch",)


def peers_named(words: str) -> list[str]:
    """From a list such as "torch,numpy"."""
    names = [] if words in ("", "none") else list(dict.fromkeys(words.split(",")))
    for name in names:
        if name not in (*PEERS, *_PLANNED_PEERS):
            hint = did_you_mean(name, PEERS) or f"; the peers are {', '.join(PEERS)}"
            raise BadInput(f"unknown peer '{name}'{hint}")
    return names


def measure(
    workload: Workload,
    setup: Setup,
    peers: Sequence[str],
    track: Callable[[range, str], Iterable[int]] = lambda steps, label: steps,
    turns: int = TURNS,
) -> Measurement:
    """If any result of ours is wrong, nothing is timed. `track` may show progress."""
    measurement = Measurement(workload.name, setup.backend, setup.threads, workload.is_model)
    with contextlib.ExitStack() as stack:
        workers = _start(stack, setup, peers, measurement)
        ready: dict[Worker, list[int]] = {worker: [] for worker in workers}
        for key in track(range(len(workload.items)), f"checking {workload.name}"):
            item = workload.items[key]
            row = Row(item.label, item.count, item.elements, item.is_view)
            measurement.rows.append(row)
            for worker in workers:
                problem = _check(worker, key, item, row)
                if problem is None:
                    ready[worker].append(key)
                elif worker.is_ours:
                    measurement.failures.append(f"{item.label} on {setup.backend}: {problem}")
                else:
                    row.skipped[worker.library] = problem
            if not workers[0].alive:
                break
        for _ in track(range(turns), f"timing {workload.name}"):
            for worker, keys in ready.items():
                if keys:
                    _take_turn(worker, keys, measurement)
    return measurement


def _start(
    stack: contextlib.ExitStack, setup: Setup, peers: Sequence[str], measurement: Measurement
) -> list[Worker]:
    workers = []
    for name in (OURS, *peers):
        if name in _PLANNED_PEERS:
            measurement.missing_peers[name] = "opforge cannot call it yet"
            continue
        worker = stack.enter_context(contextlib.closing(Worker(name, setup.threads)))
        try:
            measurement.versions[name] = worker.ask("start", name, setup)
            workers.append(worker)
        except (Unsupported, Crash) as error:
            if worker.is_ours:
                raise Unsupported(f"cannot start a process for opforge: {error}") from error
            measurement.missing_peers[name] = str(error)
    return workers


def _check(worker: Worker, key: int, item: Item, row: Row) -> str | None:
    """Why this call must not be timed in this library, if there is a reason."""
    try:
        remote = Remote(worker, key, item)
        comparison = verify(item.op, item.arguments, remote, foreign=not worker.is_ours).comparison
    except Crash as error:
        return str(error)
    except Unsupported as error:
        if worker.is_ours:
            raise
        return str(error)
    if worker.is_ours:
        row.checked = comparison is not None
    elif any(param.is_seed for param in item.op.schema.params):
        return None  # its random numbers are its own
    return None if comparison is None or comparison.ok else f"wrong result: {comparison.problem}"


def _take_turn(worker: Worker, keys: list[int], measurement: Measurement) -> None:
    if measurement.failures or worker.library in measurement.missing_peers:
        return
    time.sleep(_SECONDS_TO_SETTLE)
    seconds_each = min(_SECONDS_A_TURN / len(measurement.rows), _MOST_SECONDS_A_CALL)
    try:
        times: dict[int, float] = worker.ask("time", keys, seconds_each)
    except Crash as error:
        if worker.is_ours:
            measurement.failures.append(f"{measurement.workload} on {measurement.backend}: {error}")
        else:
            measurement.missing_peers[worker.library] = str(error)
        return
    for key, seconds in times.items():
        kept = measurement.rows[key].seconds
        kept[worker.library] = min(seconds, kept.get(worker.library, seconds))
