"""Tries calls in this process: for the generated tests, and for what no worker can load."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from opforge.core.errors import BadInput
from opforge.core.op import OpDef
from opforge.runner.backends import Backend
from opforge.runner.catalog import Catalog

from ..cases.case_files import Fields, Recorded
from ..verdict.trial import Case, Generated, Ticket, Trial, case_of
from .tally import Heading, Report, Tally
from .worker import Judging, Server, Target, Task
from .workers import PATIENCE, Attempt, Lost, Nursery, Worker

DEFAULT_COUNT = 100


def check_valid(
    op: OpDef, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """Runs calls number `first` onwards, and compares each result with the reference's."""
    tally = _run_here(op, Trial(backend), seed, range(first, first + count), valid=True)
    tally.doubt_empty_results()
    tally.check_expected_failures(seed, count)
    return tally.valid


def check_invalid(
    op: OpDef, backend: Backend, seed: int = 0, count: int = DEFAULT_COUNT, *, first: int = 0
) -> Report:
    """The backend must refuse each call in the words of `op.plan`, and write nothing."""
    trial = Trial(backend)
    trial.warm_up(op)
    return _run_here(op, trial, seed, range(first, first + count), valid=False).invalid


def _run_here(op: OpDef, trial: Trial, seed: int, indices: range, valid: bool) -> Tally:
    tally = Tally(op, trial.backend.name, ["--backend", trial.backend.name])
    tally.origin = ["--seed", str(seed)]
    for index in indices:
        ticket = Generated(seed, index, valid)
        if isinstance(case := case_of(op, ticket, trial.is_external(valid)), Case):
            heading = Heading.of(op, case, tally.entries)
            tally.add(ticket, heading, trial.attempt(op, case))
    return tally


class InProcess:
    """Stands in for a Worker. A crash ends this process, and no timeout holds."""

    def __init__(self) -> None:
        self._events: list[Heading | Judging] = []
        self._server = Server(self._events.append)

    def restart(self) -> None:
        pass

    def attempt(self, target: Target, op: OpDef, ticket: Ticket, timeout: float) -> Attempt:
        name, start = op.schema.name, time.monotonic()
        self._server.prepare(target, name)
        if not (ticket.valid or target.is_impl):
            self._server.warm_up(target, name)
        self._events.clear()
        finding = self._server.attempt(target, name, ticket)
        heading = next((event for event in self._events if isinstance(event, Heading)), Heading())
        return Attempt(heading, finding, time.monotonic() - start)

    def answers(self, target: Target, op: OpDef, case: Recorded) -> Fields | None:
        with contextlib.suppress(Exception):  # the reference may have none
            return self._server.answers(target, op.schema.name, case)
        return None

    def perform(self, target: Target, task: Task, timeout: float) -> Any:
        return self._server.perform(target, None, task)


def can_load(nursery: Nursery, target: Target) -> bool:
    """Whether a worker can. What was pickled may need a module that only this process has."""
    with Worker(nursery) as worker:
        try:
            worker.perform(target, _nothing, PATIENCE)
        except (BadInput, Lost):
            return False
    return True


def _nothing(trial: Trial, catalog: Catalog) -> None:
    pass
