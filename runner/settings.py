"""Settings that come from the environment."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..generator.errors import BadInput, Unsupported

MAX_THREADS = 256  # OF_MAX_THREADS in pool.h


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


def cache_subfolder(name: str) -> Path:
    """Made when missing. The cache holds code that gets run, so only its owner may enter."""
    root = cache_folder()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / name).mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise unwritable_cache(error) from None
    return root / name


def unwritable_cache(error: OSError) -> Unsupported:
    return Unsupported(
        f"cannot write to the cache in {cache_folder()}: {error.strerror}; "
        "set OPFORGE_CACHE to a folder that you can write to"
    )
