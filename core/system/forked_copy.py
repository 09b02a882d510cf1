"""Workers that are copies of this process: they start at once, and nothing need be pickled."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import NoReturn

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
        with warnings.catch_warnings(action="ignore"):  # about other threads
            pid = os.fork()
        if not pid:
            self._serve(list(files))
        return pid

    def _serve(self, files: list[int]) -> NoReturn:
        try:
            gc.freeze()
            faulthandler.disable()  # pytest's would write to the terminal
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            # A notebook's streams belong to threads that are gone.
            sys.stdout = sys.stderr = open(2, "w", 1, errors="replace", closefd=False)  # noqa: SIM115
            # OpenMP keeps a pool for each thread. This one's is gone, and would be waited for.
            thread = threading.Thread(target=work, args=(self._load, *files))
            thread.start()
            thread.join()
        finally:
            os._exit(1)
