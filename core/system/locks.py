"""Advisory locks on files and folders, by which processes take turns."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


def lock(descriptor: int, how: int) -> bool:
    """False only if another process is in the way: a file system may have no locks at all."""
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def locked(path: Path, how: int, flags: int = 0) -> Iterator[bool]:
    descriptor = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        yield lock(descriptor, how)
    finally:
        lock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
        os.close(descriptor)
