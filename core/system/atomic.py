"""Writes a file, or a set of files, whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from ..errors import BadInput
from .locks import locked

Change = tuple[Path, bytes | None]  # a file and its new contents, or None to remove it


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


@contextlib.contextmanager
def alone_in(folder: Path, written: Path) -> Iterator[None]:
    """Makes the folder, and waits for any other process that is writing there. A failure
    meanwhile is reported as one to write to `written`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, fcntl.LOCK_EX):
            yield
    except OSError as error:
        raise BadInput(f"cannot write to {written}: {error.strerror}") from None


@contextlib.contextmanager
def staging_folder(path: Path, mode: int = 0o777) -> Iterator[Path]:
    """Empty at first, even if a killed process left one of that name, and removed afterwards."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        path.mkdir(mode)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def apply_changes(changes: Sequence[Change], staging: Path | None = None) -> None:
    """Writes everything aside, so that a full disk changes nothing. Then makes each change in
    order with one rename, and undoes them all if one fails. A kill leaves the first few made.

    Files wait in `staging`, or else beside their places, under names that end as their own do."""
    beside = f".new-{os.urandom(6).hex()}"
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda path: stack.enter_context(staging_folder(path)))
        moves: list[tuple[Path, Path, Path | None]] = []
        for number, (path, content) in enumerate(changes):
            folder, name = opened(staging or path.parent / beside), f"{number}-{path.name[-100:]}"
            old, new = folder / f"old{name}", folder / f"new{name}"
            if content is not None:
                new.write_bytes(content)
            moves.append((path, old, None if content is None else new))
        _rename_all(moves)


def _rename_all(moves: Sequence[tuple[Path, Path, Path | None]]) -> None:
    """Each is a file, the place for what it held, and the file that replaces it, if any."""
    begun = 0
    try:
        for path, old, new in moves:
            if new and path.exists():
                shutil.copy2(path, old)
                shutil.copymode(path, new)
            path.parent.mkdir(parents=True, exist_ok=True)
            begun += 1
            os.replace(*((new, path) if new else (path, old)))
    except BaseException:
        with contextlib.suppress(OSError):  # it then stops, as if it had been killed there
            for path, old, new in reversed(moves[:begun]):
                if new and new.exists():  # this rename was the one that failed
                    continue
                if os.path.lexists(old):
                    os.replace(old, path)
                elif new:
                    path.unlink()
        raise
