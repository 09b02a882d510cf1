"""Calls are tried in worker processes, so that a crash or a hang costs one of them."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Self

from opforge.core.errors import BadInput, ToolCrash
from opforge.core.op import OpDef

from ..adapters import LIBRARIES
from ..cases.case_files import Fields, Recorded
from ..findings import Finding, Status, ending
from ..verdict.trial import Ticket
from .sanitizers import sanitized_environment, sanitizer_finding
from .tally import Heading
from .worker import FORK, MESSAGE_BYTES, Judging, Reply, Target, Task

PATIENCE = 300.0  # seconds, for all that is not the code under test: loading, drawing, judging
_MOST_OUTPUT_BYTES = 1 << 16
_MOST_OUTPUT_LINES = 20


class Nursery:
    """A fresh process from which workers are forked, so that one starts in milliseconds."""

    def __init__(self, targets: Iterable[Target], sanitize: bool = False) -> None:
        names = {name for t in targets for name in (t.is_peer and t.name, t.against)}
        # There is a worker for each core, and idle BLAS threads spin.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        environment |= sanitized_environment() if sanitize else {}
        self.cannot_warm_up: set[tuple[Target, OpDef]] = set()
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        start = f"from {__package__}.worker import main; main()"
        libraries = [name for name in LIBRARIES if name in names]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), *libraries],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # so that Ctrl-C reaches only us; it ends when we do
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every worker."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        with self._lock:
            self._control.close()

    def ask(self, message: bytes, files: Iterable[int] = ()) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [message], list(files))
                return int(self._control.recv(MESSAGE_BYTES))
            except (OSError, ValueError):
                raise ToolCrash("the process that starts the checker's workers has ended") from None


class Lost(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass(frozen=True)
class Attempt:
    heading: Heading
    finding: Finding
    seconds: float


class Worker:
    """One process at a time, replaced when it is lost."""

    def __init__(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self._connection: Connection | None = None
        self._pid = 0
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._done: set[tuple[str, Target, OpDef]] = set()
        self._heading: Heading | None = None
        self._judging = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._log, contextlib.suppress(ToolCrash):
            self.restart()

    def restart(self) -> int:
        """The next call gets a fresh process. Returns this one's exit status."""
        connection, self._connection = self._connection, None
        self._done.clear()
        if connection is None:
            return 0
        with connection:
            return self._nursery.ask(str(self._pid).encode())

    def attempt(self, target: Target, op: OpDef, ticket: Ticket, timeout: float) -> Attempt:
        is_fresh, start = self._connection is None, time.monotonic()
        try:
            self._get_ready(target, op, ticket.valid or target.is_peer, timeout)
            start = time.monotonic()
            finding = self._ask("attempt", target, op, ticket, timeout=timeout)
            if finding.failed:
                finding = replace(finding, output=_last_lines(self._output()))
        except Lost as lost:
            finding = lost.finding
            if self._heading is None and is_fresh:
                error = BadInput if target.is_peer else ToolCrash
                raise error(f"loading {target.name} for {op.schema.name} {finding.text}") from None
            if self._heading is None:
                finding = replace(finding, text=f"{finding.text}, between two calls")
            elif self._judging:
                finding = Finding(Status.UNCHECKED, f"{target.against} {finding.text}")
        return Attempt(self._heading or Heading(), finding, time.monotonic() - start)

    def answers(self, target: Target, op: OpDef, case: Recorded) -> Fields | None:
        """The judge's, if it has any."""
        try:
            fields: Fields = self._ask("answers", target, op, case)
        except Exception:
            return None
        return fields

    def perform(self, target: Target, task: Task, timeout: float) -> Any:
        """Raises Lost if it crashes or hangs."""
        try:
            return self._ask("perform", target, None, task, timeout=timeout)
        except Lost as lost:
            if self._judging:
                lost.finding = Finding(Status.UNCHECKED, f"{target.against} {lost.finding.text}")
            raise

    def _get_ready(self, target: Target, op: OpDef, is_warm: bool, timeout: float) -> None:
        if ("prepare", target, op) not in self._done:
            self._ask("prepare", target, op)
            self._done.add(("prepare", target, op))
        is_warm = is_warm or ("warm_up", target, op) in self._done
        if not is_warm and (target, op) not in self._nursery.cannot_warm_up:
            try:
                self._ask("warm_up", target, op, timeout=timeout)
                self._done.add(("warm_up", target, op))
            except Lost:  # which the valid calls will report
                self._nursery.cannot_warm_up.add((target, op))
                self._get_ready(target, op, True, timeout)

    def _ask(
        self, request: str, target: Target, op: OpDef | None, *args: Any, timeout: float = PATIENCE
    ) -> Any:
        connection = self._connection or self._start()
        self._log.seek(0)  # for the worker too, which shares the position
        self._log.truncate()
        self._heading, self._judging = None, False
        try:
            connection.send((request, (target, op and op.schema.name, *args)))
            while True:
                is_tested = request != "attempt" or (self._heading and not self._judging)
                limit = timeout if is_tested else max(timeout, PATIENCE)
                if not connection.poll(limit):
                    self.restart()
                    problem = f"gave no answer in {limit:.3g} s"
                    raise Lost(Finding(Status.HANG, problem, _last_lines(self._output())))
                match message := connection.recv():
                    case Heading():
                        self._heading = message
                    case Judging():
                        self._judging = message.started
                    case Reply():
                        break
        except (EOFError, OSError):
            raise Lost(self._cause_of_death()) from None
        if message.error:
            raise message.error
        return message.value

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._pid = self._nursery.ask(FORK, [theirs.fileno(), self._log.fileno()])
            self._connection = Connection(ours.detach())
        return self._connection

    def _cause_of_death(self) -> Finding:
        status, output = self.restart(), self._output()
        if found := sanitizer_finding(output):
            return Finding(Status.SANITIZER, *found)
        return Finding(Status.CRASH, ending(status), _last_lines(output))

    def _output(self) -> str:
        file = self._log.fileno()
        start = max(os.fstat(file).st_size - _MOST_OUTPUT_BYTES, 0)
        return os.pread(file, _MOST_OUTPUT_BYTES, start).decode(errors="replace")


def _last_lines(output: str) -> str:
    return "\n".join(line[:200] for line in output.strip().splitlines()[-_MOST_OUTPUT_LINES:])
