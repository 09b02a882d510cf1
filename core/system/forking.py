"""Makes `fork` wait until other threads have finished setting something up.

A child has only the thread that forked. What another one held, such as the lock of a module being
imported or the pipe of a compiler, would never be let go there.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_LONGEST_WAIT = 60  # seconds, in case the thread that forks holds what the others need

_changed = threading.Condition(threading.Lock())
_busy: list[int] = []  # thread ids, once for each `with`


@contextlib.contextmanager
def delaying_fork() -> Iterator[None]:
    thread = threading.get_ident()
    with _changed:
        _busy.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(thread)
            _changed.notify_all()


def _wait_for_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy) <= {threading.get_ident()}, _LONGEST_WAIT)


def _forget_others() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    _changed.release()


os.register_at_fork(
    before=_wait_for_others, after_in_parent=_changed.release, after_in_child=_forget_others
)
