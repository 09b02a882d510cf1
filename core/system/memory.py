"""Refuses allocations that the machine cannot meet, before they are tried."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from ..errors import OpError
from . import cgroups

_ALWAYS_FITS = 1 << 26
_PROC = Path("/proc")
_NO_LIMIT = 1 << 62  # or more, in the first version of cgroups


def available_bytes() -> int:
    return min(_limits())[0]


def check_fits(size: int, what: str) -> None:
    if size < _ALWAYS_FITS:
        return
    available, source = min(_limits())
    if size > available:
        raise OpError(
            f"{what} needs {_shown(size)}, but the limit is the available memory, "
            f"{_shown(max(available, 0))}{source}"
        )


def _shown(size: int) -> str:
    if size >= 2**70:
        return "more than 2^70 bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size >> 20} MiB"


def _limits() -> Iterator[tuple[int, str]]:
    """The bytes that are left under each limit, and the words that name it."""
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), ""
    if free := _field(_PROC / "meminfo", "MemAvailable:"):
        yield free * 1024, ""
    for kind, used, flag in (
        (resource.RLIMIT_AS, "VmSize:", "-v"),
        (resource.RLIMIT_DATA, "VmData:", "-d"),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - _field(_PROC / "self/status", used) * 1024, f" under `ulimit {flag}`"
    for limit, statistics, used in _cgroup_limits():
        yield limit - _field(statistics, used), " in this container or cgroup"


@functools.cache
def _cgroup_limits() -> list[tuple[int, Path, str]]:
    """Of our group and those above it: the limit, and where to read what cannot be given back."""
    found = []
    for version, folder in cgroups.folders("memory"):
        name, used = ("limit_in_bytes", "total_rss") if version == 1 else ("max", "anon")
        with contextlib.suppress(OSError, ValueError):  # the word "max" means none
            if (limit := int((folder / f"memory.{name}").read_text())) < _NO_LIMIT:
                found.append((limit, folder / "memory.stat", used))
    return found


def _field(path: Path, name: str) -> int:
    try:
        match = re.search(rf"^{name}\s+(\d+)", path.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return 0
    return int(match[1]) if match else 0
