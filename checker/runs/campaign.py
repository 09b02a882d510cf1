"""A whole check: which calls to make, and sharing them among workers."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from opforge.core.op import OpDef

from ..cases.case_files import Recorded
from ..cases.valid import accepted_dtypes
from ..findings import Status
from ..verdict.trial import Generated, Ticket, op_label
from .in_process import DEFAULT_COUNT, InProcess
from .tally import Tally
from .worker import Target
from .workers import Attempt, Worker

# Seconds for one call. A backend's may have to compile first.
IMPL_TIMEOUT, BACKEND_TIMEOUT = 20.0, 120.0
_TURN = 20  # calls that a worker takes at a time, unless there are ops enough to go round

NewWorker = Callable[[], AbstractContextManager[Worker | InProcess]]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Selection:
    """Which calls each op gets."""

    seed: int = 0
    count: int | None = DEFAULT_COUNT  # None: as many as there is time for
    only: int | None = None
    dtypes: tuple[str, ...] = ()
    valid_only: bool = False
    shard: tuple[int, int] = (1, 1)
    file: Path | None = None
    recorded: Mapping[str, Sequence[Recorded]] = field(default_factory=dict)  # the file's, by op

    @property
    def options(self) -> list[str]:
        """With `--only`, these select a call again."""
        if self.file:
            return ["--cases", str(self.file)]
        return ["--seed", str(self.seed), *["--dtype", ",".join(self.dtypes)] * bool(self.dtypes)]

    def size(self, op: OpDef) -> int:
        """Of a selection that has an end."""
        if self.file or self.only is not None:
            return sum(1 for _ in self.tickets(op))
        return (self.count or 0) * (1 if self.valid_only else 2)

    def tickets(self, op: OpDef) -> Iterator[Ticket]:
        if self.file:
            wanted = filter(self._wants, self.recorded.get(op.schema.name, ()))
            yield from itertools.islice(wanted, self.count)
            return
        allowed: list[str | None] = [name for name in self.dtypes if name in accepted_dtypes(op)]
        if self.dtypes and not allowed:
            return
        indices = itertools.islice(itertools.count(), self.count)
        for index in indices if self.only is None else [self.only]:
            dtype = allowed[index % len(allowed)] if allowed else None
            yield Generated(self.seed, index, True, dtype)
            if not self.valid_only:
                yield Generated(self.seed, index, False, dtype)

    def _wants(self, case: Recorded) -> bool:
        return (
            self.only in (None, case.index)
            and (case.valid or not self.valid_only)
            and (not self.dtypes or not case.dtypes().isdisjoint(self.dtypes))
        )


class Check:
    """One op on one target."""

    def __init__(
        self, op: OpDef, target: Target, options: Sequence[str], timeout: float | None
    ) -> None:
        self.op, self.label, self.target = op, op_label(op), target
        self.tally = Tally(op, target.name, [*target.options, *options])
        self.tickets: Iterator[Ticket] = iter(())
        self.is_whole = True  # no other shard has some of its calls
        self.attempts = 0
        self.seconds = 0.0
        self.timeout = timeout or (IMPL_TIMEOUT if target.is_impl else BACKEND_TIMEOUT)
        self._slowest = 0.0

    def learn(self, attempt: Attempt) -> None:
        """Once a call has hung others will, and each is given only what a slow one has needed."""
        if attempt.finding.status is Status.HANG:
            least = 2.0 if self.target.is_impl else 10.0
            self.timeout = min(self.timeout, max(least, math.ceil(5 * self._slowest)))
        else:
            self._slowest = max(self._slowest, attempt.seconds)


def select(checks: Sequence[Check], selection: Selection) -> list[Check]:
    """Gives this shard's checks their calls. Shards take whole checks, which saves compiling,
    unless there are too few to go round."""
    number, shards = selection.shard
    if len(checks) >= shards:
        checks, shards = checks[number - 1 :: shards], 1
    for check in checks:
        check.is_whole, check.tally.origin = shards == 1, selection.options
        check.tickets = _share(selection.tickets(check.op), number, shards)
    return list(checks)


def _share(tickets: Iterator[Ticket], number: int, shards: int) -> Iterator[Ticket]:
    numbered = itertools.groupby(tickets, lambda ticket: ticket.index)
    for _, group in itertools.islice(numbered, (number - 1) % shards, None, shards):
        yield from group


def _turns(
    checks: Sequence[Check], size: int | None, in_rounds: bool
) -> Iterator[tuple[Check, list[Ticket]]]:
    """In rounds, every check gets a part of whatever time there is."""
    waiting = list(checks)
    while waiting:
        check = waiting.pop(0)
        if tickets := list(itertools.islice(check.tickets, size)):
            waiting.insert(len(waiting) if in_rounds else 0, check)
            yield check, tickets


def run_checks(
    new_worker: NewWorker,
    checks: Sequence[Check],
    selection: Selection,
    jobs: int,
    budget: float | None,
    advance: Callable[[Check], None],
) -> None:
    """Fills each check's tally. Without a budget, the outcome does not depend on `jobs`."""
    size = None if budget is None and len(checks) >= 4 * jobs else _TURN
    turns, lock = _turns(checks, size, budget is not None), threading.Lock()
    if len(checks) == 1 and jobs > 1 and budget is None and selection.count == DEFAULT_COUNT:
        every = list(turns)  # the last has the walk along the domain, and would run on alone
        turns = iter(every[-1:] + every[:-1])
    deadline = math.inf  # the budget starts with the first answer, once libraries are loaded

    def work() -> Generator[tuple[Check, Ticket, Attempt]]:
        with new_worker() as worker:
            while True:
                with lock:
                    turn = next(turns, None)
                if turn is None:
                    return
                check, tickets = turn
                for ticket in tickets:
                    if time.monotonic() > deadline:
                        return
                    attempt = worker.attempt(check.target, check.op, ticket, check.timeout)
                    check.learn(attempt)
                    yield check, ticket, attempt
                    if attempt.finding.status in (Status.CRASH, Status.ACCEPTED):
                        worker.restart()  # either may leave memory or a device in any state

    try:
        # One job stays on the caller's thread, whose state a function in this process may need.
        with closing(work() if jobs == 1 else _in_threads(work, jobs)) as attempts:
            for check, ticket, attempt in attempts:
                if budget is not None and deadline == math.inf:
                    deadline = time.monotonic() + budget - attempt.seconds
                check.attempts += 1
                check.seconds += attempt.seconds
                check.tally.add(ticket, attempt.heading, attempt.finding)
                advance(check)
    finally:
        deadline = -math.inf

    is_ordinary = not (selection.file or selection.dtypes or selection.only is not None or budget)
    for check in checks:
        for report in (check.tally.valid, check.tally.invalid):
            report.failures.sort(key=lambda failure: failure.ticket.index if failure.ticket else 0)
        if not selection.file:
            check.tally.doubt_empty_results()
        if is_ordinary and check.is_whole and check.target.foreign_judge is None:
            check.tally.check_expected_failures(selection.seed, selection.count or 0)


def _in_threads(work: Callable[[], Iterator[Item]], threads: int) -> Generator[Item]:
    """What each thread's `work` yields, as it comes."""
    news: queue.SimpleQueue[Item | Exception | None] = queue.SimpleQueue()

    def pass_on() -> None:
        try:
            for item in work():
                news.put(item)
        except Exception as error:
            news.put(error)
        finally:
            news.put(None)

    for _ in range(threads):
        threading.Thread(target=pass_on, daemon=True).start()
    for _ in range(threads):
        while (item := news.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
