"""Entries of the cache: made aside by one process at a time, and verified at each use.

Each carries a digest, since a damaged library or shader would crash the process that loads it.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .atomic import staging_folder
from .cache_upkeep import MARKED_EVERY, machine, trim_if_due
from .forking import delaying_fork
from .locks import lock, locked
from .settings import cache_limit, unwritable_cache

_DIGEST_BYTES = 32
_CONTENTS = ".contents"  # in a folder: the names of its files, and then their digest
_MOST_HELD = 32  # of each kind, as each costs a file descriptor

_held: dict[Path, int] = {}  # folders that this process may still read, each with a shared lock


def file(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, in a `cache_subfolder`. Unless it is whole, `make` writes it under another name."""
    if read(path) is None:
        with _making(path) as partial:
            if read(path) is None:
                make(partial)
                with partial.open("r+b") as stream:
                    stream.write(hashlib.sha256(stream.read()).digest())
                partial.chmod(0o600)
                partial.replace(path)
    return path


def read(path: Path) -> bytes | None:
    """A file's contents without their digest, or None if it is missing or damaged."""
    try:
        with path.open("rb", buffering=0) as stream:
            if not _mark_used(stream.fileno()):
                return None
            stored = stream.readall()
    except OSError:
        return None
    body, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return body if hashlib.sha256(body).digest() == digest else None


def contents(path: Path, make: Callable[[Path], object]) -> bytes:
    """What `file` holds."""
    found = read(path)
    return file(path, make).read_bytes()[:-_DIGEST_BYTES] if found is None else found


def folder(path: Path, make: Callable[[Path], object]) -> Path:
    """As `file`, for a folder. The last few that a process asked for stay while it lives."""
    if not _is_whole(path):
        with _making(path) as partial:
            if not _is_whole(path):
                partial.mkdir(mode=0o700)
                make(partial)
                files = (each for each in sorted(partial.rglob("*")) if each.is_file())
                names = [str(each.relative_to(partial)) for each in files]
                listing = "\n".join([*names, _digest_of(partial, names)])
                (partial / _CONTENTS).write_bytes(os.fsencode(listing))
                with contextlib.suppress(FileNotFoundError):
                    path.rename(partial.with_name("damaged"))
                _hold(partial, path)
                partial.rename(path)
    return path


def _is_whole(path: Path) -> bool:
    try:
        if not _hold(path, path):
            return False
        *names, digest = os.fsdecode((path / _CONTENTS).read_bytes()).split("\n")
        return _digest_of(path, names) == digest
    except (OSError, ValueError):
        return False


def _digest_of(top: Path, names: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with open(os.path.join(top, name), "rb", buffering=0) as stream:
            digest.update(hashlib.sha256(stream.readall()).digest())
    return digest.hexdigest()


def _hold(path: Path, known_as: Path) -> bool:
    """A folder's files are read when an op is first called, which may be days later."""
    descriptor = os.open(path, os.O_RDONLY)
    lock(descriptor, fcntl.LOCK_SH)
    is_there = _mark_used(descriptor)
    alike = [each for each in list(_held) if each.parent == known_as.parent]
    for stale in (known_as, *alike[:-_MOST_HELD]):
        if (earlier := _held.pop(stale, None)) is not None:
            os.close(earlier)
    _held[known_as] = descriptor
    return is_there


def _mark_used(descriptor: int) -> bool:
    """Keeps the entry from being evicted for a while. False if that comes too late."""
    if time.time() - os.fstat(descriptor).st_mtime < MARKED_EVERY:
        return True
    lock(descriptor, fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(descriptor)
    return os.fstat(descriptor).st_nlink > 0


@contextlib.contextmanager
def _making(target: Path) -> Iterator[Path]:
    """Waits for whoever is making the same entry, and gives a place to make it. The wait only
    saves work: where locks fail, whichever rename comes last wins, whole."""
    limit = cache_limit()
    turn = target.with_name(f"{target.name}.lock")
    aside = target.with_name(f"building-{machine()}-{os.getpid()}-{os.urandom(4).hex()}")
    try:
        with delaying_fork(), locked(turn, fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT):
            try:
                with staging_folder(aside, 0o700), locked(aside, fcntl.LOCK_SH):
                    yield aside / target.name
            finally:
                turn.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable_cache(error) from None
    trim_if_due(limit)
