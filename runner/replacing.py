"""Writes a user's file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..generator.errors import BadInput


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose contents take the file's place once they are whole."""
    try:
        is_special = path.exists() and not path.is_file()  # such as /dev/stdout, which must stay
        with path.open("wb") if is_special else _written_aside(path.resolve()) as stream:
            yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(f"cannot save to {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _written_aside(target: Path) -> Iterator[IO[bytes]]:
    temporary = target.with_name(f".opforge-{os.urandom(6).hex()}.tmp")
    unnamed = _unnamed_file(target.parent)
    try:
        with temporary.open("xb") if unnamed is None else open(unnamed, "wb") as stream:
            with contextlib.suppress(OSError):
                os.fchmod(stream.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if unnamed is not None:
                # Python follows the link only when it is given a descriptor, which goes unused.
                os.link(f"/proc/self/fd/{unnamed}", temporary, src_dir_fd=unnamed)
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _unnamed_file(folder: Path) -> int | None:
    """Where the system has them: not even a kill can leave one behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
