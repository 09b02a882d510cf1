"""The far side of workers.py: a process that imports what is slow, and forks the workers."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput, Unsupported
from opforge.core.op import OpDef
from opforge.runner.backends import get_backend
from opforge.runner.catalog import Catalog, load_catalog

from ..adapters import Peer, load_peer
from ..cases.case_files import Fields, Recorded
from ..findings import Finding
from ..verdict.recorded import answers
from ..verdict.trial import Case, Ticket, Trial, case_of
from .tally import Heading, listed_for

FORK = b"fork"
MESSAGE_BYTES = 32
Task = Callable[[Trial, Catalog], Any]


@dataclass(frozen=True)
class Target:
    """The code under test, and its judge."""

    name: str
    is_peer: bool = False
    against: str | None = None  # None: the reference, or a case file's own answers
    registry: Path | None = None

    @property
    def options(self) -> list[str]:
        judge = ["--against", self.against] if self.against else []
        return ["--impl" if self.is_peer else "--backend", self.name, *judge]

    @property
    def foreign_judge(self) -> str | None:
        return None if self.against == "reference" else self.against

    def case_of(self, op: OpDef, ticket: Ticket) -> Case | Finding:
        foreign = self.is_peer or (ticket.valid and self.foreign_judge is not None)
        return case_of(op, ticket, foreign, judged=self.against is not None)


@dataclass(frozen=True)
class Judging:
    started: bool


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None


class _Server:
    """Each public method answers a request."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._catalog = functools.cache(load_catalog)
        self._listed = functools.cache(listed_for)
        self._trials: dict[Target, Trial] = {}

    def prepare(self, target: Target, name: str | None) -> None:
        if target not in self._trials:
            backend = (load_peer if target.is_peer else get_backend)(target.name)
            judge = load_peer(target.foreign_judge) if target.foreign_judge else None
            self._trials[target] = Trial(backend, judge, self._announce)
        if name and isinstance(peer := self._trials[target].backend, Peer):
            peer.require(self._op(target, name))

    def warm_up(self, target: Target, name: str) -> None:
        self._trials[target].warm_up(self._op(target, name))

    def attempt(self, target: Target, name: str, ticket: Ticket) -> Finding:
        op = self._op(target, name)
        case = target.case_of(op, ticket)
        if isinstance(case, Finding):
            return case
        self._connection.send(Heading.of(op, case, self._listed(op, target.name)))
        return self._trials[target].attempt(op, case)

    def answers(self, target: Target, name: str, ticket: Recorded) -> Fields:
        op = self._op(target, name)
        case = target.case_of(op, ticket)
        assert isinstance(case, Case)
        judge = target.foreign_judge
        return answers(op, case.arguments, load_peer(judge) if judge else get_backend("reference"))

    def perform(self, target: Target, name: None, task: Task) -> Any:
        self.prepare(target, name)
        return task(self._trials[target], self._catalog(target.registry))

    def _op(self, target: Target, name: str) -> OpDef:
        return self._catalog(target.registry).op(name)

    def _announce(self, started: bool) -> None:
        self._connection.send(Judging(started))


def _serve(connection: Connection) -> None:
    server = _Server(connection)
    while True:
        request, args = connection.recv()
        try:
            reply = Reply(getattr(server, request)(*args))
        except BadInput as error:
            reply = Reply(error=BadInput(str(error)))
        except Unsupported as error:
            reply = Reply(error=Unsupported(str(error)))
        except Exception as error:
            import traceback

            reply = Reply(error=RuntimeError(f"{type(error).__name__} in a worker: {error}"))
            assert reply.error is not None
            reply.error.add_note(traceback.format_exc())
        sys.stdout.flush()
        connection.send(reply)


def _become_worker(channel: int, log: int) -> None:
    try:
        os.setpgid(0, 0)  # so that its compilers and tools end with it
        for stream in (1, 2):
            os.dup2(log, stream)
        with contextlib.suppress(OSError):  # if memory runs out, this is the process to lose
            Path("/proc/self/oom_score_adj").write_text("1000")
        _serve(Connection(channel))
    finally:
        os._exit(1)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main() -> None:
    """It runs no kernel itself, so it has no thread pool or device that a fork would break.

    Asked to fork, it answers with the worker's id; given an id, with that worker's exit status.
    """
    control, libraries = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    if "OF_SANITIZE" in os.environ.get("CC", ""):
        os.environ.pop("LD_PRELOAD", None)  # the compiler itself is not under test
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for library in libraries:
        with contextlib.suppress(Exception):  # the worker will say why
            importlib.import_module(library)
    gc.freeze()
    workers: set[int] = set()
    try:
        while True:
            message, files, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2)
            if not message:
                break
            if message != FORK:
                workers.remove(int(message))
                answer = _end(int(message))
            elif answer := os.fork():
                workers.add(answer)
            else:
                control.close()
                _become_worker(*files)
            for file in files:
                os.close(file)
            control.sendall(str(answer).encode())
    finally:
        for pid in workers:
            _end(pid)
        os._exit(0)
