"""Messages between two of our processes, and the words for a process that was lost.

`opforge run` imports this before it forks, so it must stay cheap to import.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import select
import signal
from typing import Any

_LONGEST_POLL = 2e6  # seconds, which as milliseconds still fit a C int


class _TimedFile(io.FileIO):
    timeout: float | None = None

    def is_ready(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(1000 * min(timeout, _LONGEST_POLL)))

    def readinto(self, buffer: Any) -> int:
        if self.timeout is not None and not self.is_ready(self.timeout):
            raise TimeoutError
        return super().readinto(buffer) or 0


class Channel:
    """Pickles over a pipe or a socket. They are streamed, so a large array is not copied first."""

    def __init__(self, descriptor: int) -> None:
        self._file = _TimedFile(descriptor, closefd=False)
        self._reader = io.BufferedReader(self._file)
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115

    def send(self, message: object) -> None:
        pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
        self._writer.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Raises TimeoutError, or EOFError if the other side has gone."""
        self._file.timeout = timeout
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:  # it died in the middle of a message
            raise EOFError from error

    def is_quiet(self) -> bool:
        """Whether the other side has neither sent more nor gone."""
        return not self._file.is_ready(0)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()
        os.close(self._file.fileno())


def describe_exit(status: int) -> str:
    """How a process ended, from an exit status that is negative for a signal."""
    if status >= 0:
        return f"crashed: it ended its process with exit status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"crashed with {name} ({signal.strsignal(-status)})"


def describe_timeout(seconds: float | None) -> str:
    return f"gave no answer in {seconds:.4g} s"
