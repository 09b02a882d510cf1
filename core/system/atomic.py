"""Writes a user's file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import BadInput


def require_writable(path: Path) -> None:
    """Refuses now what `replacing` would refuse only after the work is done."""
    folder = path.resolve().parent
    if path.is_dir():
        cause = "it is a folder, not a regular file"
    elif _is_special(path):
        return
    elif not folder.is_dir():
        cause = f"there is no folder {folder}"
    elif not os.access(folder, os.W_OK | os.X_OK):
        cause = f"{folder} is not writable"
    else:
        return
    raise BadInput(f"cannot save to {path}: {cause}")


def _is_special(path: Path) -> bool:
    """Such as /dev/stdout, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose contents take the file's place once they are whole."""
    try:
        with path.open("wb") if _is_special(path) else _written_aside(path.resolve()) as stream:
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
