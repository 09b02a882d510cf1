"""Workers that are copies of this process: they start at once, and nothing need be pickled."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import queue
import resource
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from .worker_main import FORK, end_worker, work

_PR_SET_PDEATHSIG = 1


class ForkedCopies:
    """Stands in for a ForkServer. A copy cannot use a device that this process has opened, nor
    wait for one of its threads."""

    def __init__(self, load: Callable[[], object]) -> None:
        self._load = load

    def ask(self, message: bytes, files: Iterable[int] = ()) -> int:
        if message != FORK:
            return end_worker(int(message))
        pools = _thread_pools()
        with warnings.catch_warnings(action="ignore"):  # about other threads
            pid = os.fork()
        if not pid:
            self._serve(list(files), pools)
        return pid

    def _serve(self, files: list[int], pools: list[Any]) -> NoReturn:
        try:
            gc.freeze()
            faulthandler.disable()  # pytest's would write to the terminal
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for pool in pools:  # so that each starts new threads
                with contextlib.suppress(AttributeError):
                    pool._threads.clear()
                    pool._work_queue = queue.SimpleQueue()
                    pool._idle_semaphore = threading.Semaphore(0)
            # A notebook's streams belong to threads that are gone.
            sys.stdout = sys.stderr = open(2, "w", 1, errors="replace", closefd=False)  # noqa: SIM115
            # OpenMP keeps a pool for each thread. This one's is gone, and would be waited for.
            thread = threading.Thread(target=work, args=(self._load, *files))
            thread.start()
            thread.join()
        finally:
            os._exit(1)


def _thread_pools() -> list[Any]:
    """The ThreadPoolExecutors that have threads, each of which was given a weak reference."""
    given = (x for thread in threading.enumerate() for x in getattr(thread, "_args", ()))
    owners = (x() for x in given if isinstance(x, weakref.ref))
    return [owner for owner in owners if hasattr(owner, "_work_queue")]
