"""Settings that come from the environment."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

from ..errors import BadInput, Unsupported
from .cgroups import cpu_quota

MAX_THREADS = 256  # OF_MAX_THREADS in pool.h
_USUAL_CACHE_MB = 5000
_HOLD_LIBRARIES = ("kernels", "executorch")  # subfolders of the cache


def usable_cores() -> int:
    """A container sees all of its host's cores, but is paused once it has spent its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota() or sys.maxsize)


def thread_count() -> int:
    word = os.environ.get("OPFORGE_THREADS", "").strip()
    if not word:
        return min(usable_cores(), MAX_THREADS)
    if not (word.isdecimal() and len(word) < 9 and 1 <= int(word) <= MAX_THREADS):
        raise BadInput(f"OPFORGE_THREADS is {word!r}, but must be a number from 1 to {MAX_THREADS}")
    return int(word)


def cache_folder() -> Path:
    if chosen := os.environ.get("OPFORGE_CACHE"):
        return Path(chosen).expanduser().absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "opforge"


def cache_limit() -> int:
    """In bytes."""
    word = os.environ.get("OPFORGE_CACHE_MB", "").strip() or str(_USUAL_CACHE_MB)
    if not (word.isdecimal() and len(word) < 16):
        raise BadInput(f"OPFORGE_CACHE_MB is {word!r}, but must be a whole number of megabytes")
    return int(word) * 10**6


def cache_subfolder(name: str) -> Path:
    """Made when missing. The cache holds code that gets run, so only its owner may change it."""
    root = cache_folder()
    try:
        for folder in (root, root / name):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            require_private(folder, is_root=folder is root)
        if name in _HOLD_LIBRARIES:
            require_executable(root / name)
    except OSError as error:
        raise unwritable_cache(error) from None
    return root / name


def require_private(folder: Path, *, is_root: bool) -> None:
    """The root may be like /tmp, where nobody can replace what another has made."""
    status = folder.stat()
    writers = stat.S_IWOTH | (0 if status.st_gid == os.getegid() else stat.S_IWGRP)
    if status.st_uid != os.geteuid() and not (is_root and status.st_uid == 0):
        cause = "belongs to another user; set OPFORGE_CACHE to a folder of your own"
    elif status.st_mode & writers and not (is_root and status.st_mode & stat.S_ISVTX):
        cause = "can be written by other users; give it mode 700, or set OPFORGE_CACHE to another"
    else:
        return
    raise Unsupported(f"the cache holds code that gets run, but the folder {folder} {cause}")


def require_executable(folder: Path) -> None:
    """The loader would say only that it "failed to map segment from shared object"."""
    if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise Unsupported(
            f"the cache cannot hold executables, since {folder} is on a file system that is "
            "mounted noexec; set OPFORGE_CACHE to a folder on another"
        )


def unwritable_cache(error: OSError) -> Unsupported:
    return Unsupported(
        f"cannot write to the cache in {cache_folder()}: {error.strerror}; "
        "set OPFORGE_CACHE to a folder that you can write to"
    )
