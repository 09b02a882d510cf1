"""Spreads the ops of a large registry over forked copies of this process."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Callable
from typing import BinaryIO, TypeVar

Made = TypeVar("Made")


def in_shares(make: Callable[[slice], Made], count: int) -> list[Made]:
    """What `make` gives for each of `count` slices, which take a list's items in turn.

    If a share fails, one process does the whole again, so that the first mistake is reported."""
    # A lock that another thread holds would never be let go in a copy.
    if count > 1 and threading.active_count() == 1:
        with contextlib.suppress(Exception), contextlib.ExitStack() as copies:
            pipes = [_started(make, slice(k, None, count), copies) for k in range(1, count)]
            return [make(slice(0, None, count)), *map(pickle.load, pipes)]
    return [make(slice(None))]


def _started(
    make: Callable[[slice], object], share: slice, copies: contextlib.ExitStack
) -> BinaryIO:
    reader, writer = os.pipe()
    pipe = copies.enter_context(open(reader, "rb"))  # noqa: SIM115
    with open(writer, "wb") as answer:
        with warnings.catch_warnings(action="ignore"):  # about a library's native threads
            pid = os.fork()
        if not pid:
            try:
                pipe.close()  # so that writing fails if the parent is gone
                pickle.dump(make(share), answer)
                answer.flush()
            finally:
                os._exit(0)
    copies.callback(_end, pid)
    return pipe


def _end(pid: int) -> None:
    with contextlib.suppress(OSError):  # a caller that ignores SIGCHLD has no child to wait for
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
