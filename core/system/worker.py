"""Runs code that may crash or hang in a worker process.

Workers are children of a fork server, which kills them and all that they started once its socket
to us closes. So none is orphaned, even if we are killed while it is stuck in a kernel.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self

from ..errors import ToolCrash
from .channel import Channel, describe_exit, describe_timeout
from .worker_main import FORK, MESSAGE_BYTES, Reply
from .worker_main import WorkerError as WorkerError


class WorkerLost(Exception):
    """It crashed or hung, and is gone. The next request gets a fresh process."""


class WorkerHung(WorkerLost):
    pass


class Forker(Protocol):
    def ask(self, message: bytes, files: Iterable[int] = ()) -> int:
        """Asked to fork, it answers with the worker's id; given an id, with its exit status."""


class ForkServer:
    """`server` is "module" or "module:Class"; its functions are the requests that workers answer.
    The `preloaded` modules are imported before any fork, so a worker starts in milliseconds."""

    def __init__(
        self, server: str, environment: Mapping[str, str], preloaded: Iterable[str] = ()
    ) -> None:
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        start = f"from {__package__}.worker_main import main; main()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", start, str(theirs.fileno()), server, *preloaded],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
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
                raise ToolCrash("the process that starts opforge's workers has ended") from None


class WorkerProcess:
    """One process at a time, replaced when it is lost. What it prints is kept for `output`, or
    else goes to our standard error."""

    def __init__(self, fork_server: Forker, keeps_output: bool = True) -> None:
        self.pid = 0  # while there is no process
        self._fork_server = fork_server
        self._log = tempfile.TemporaryFile(buffering=0) if keeps_output else None  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._log or contextlib.nullcontext(), contextlib.suppress(ToolCrash):
            self.restart()

    def restart(self) -> int:
        """The next request gets a fresh process. Returns this one's exit status."""
        pid, self.pid = self.pid, 0
        if not pid:
            return 0
        with contextlib.closing(self._channel):
            return self._fork_server.ask(str(pid).encode())

    def is_alive(self) -> bool:
        return bool(self.pid) and self._channel.is_quiet()

    def ask(
        self,
        request: str,
        *args: Any,
        timeout: float | None = None,
        on_event: Callable[[Any], float | None] = lambda event: None,
    ) -> Any:
        """Calls one of the server's functions. `on_event` hears what the worker passes to `notify`,
        and gives the timeout from then on."""
        if self._log:
            self._log.seek(0)  # for the worker too, which shares the position
            self._log.truncate()
        if not self.pid:
            self._fork()
        try:
            self._channel.send((request, args))
            while not isinstance(message := self._channel.receive(timeout), Reply):
                timeout = on_event(message)
        except TimeoutError:
            self.restart()
            raise WorkerHung(describe_timeout(timeout)) from None
        except (EOFError, OSError):
            raise WorkerLost(describe_exit(self.restart())) from None
        except BaseException:  # such as an interrupt, which leaves part of a message behind
            self.restart()
            raise
        if message.error:
            raise message.error
        return message.value

    def output(self, last_bytes: int = sys.maxsize) -> str:
        """What the latest request printed."""
        assert self._log is not None
        size = os.fstat(self._log.fileno()).st_size
        wanted = min(size, last_bytes)
        return os.pread(self._log.fileno(), wanted, size - wanted).decode(errors="replace")

    def _fork(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            files = [file.fileno() for file in (theirs, self._log) if file]
            pid = self._fork_server.ask(FORK, files)
            self._channel, self.pid = Channel(ours.detach()), pid


class SoleWorker(WorkerProcess):
    """With a fork server of its own. It starts to import its server at once."""

    def __init__(
        self, server: str, environment: Mapping[str, str] = os.environ, keeps_output: bool = True
    ) -> None:
        self._own_server = ForkServer(server, environment)
        super().__init__(self._own_server, keeps_output)
        self._fork()

    def close(self) -> None:
        with self._own_server:
            super().close()
