"""Refuses allocations that the machine cannot meet, before they are tried."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from pathlib import Path

from ..generator.errors import OpError

_ALWAYS_FITS = 1 << 26


def available_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        free = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
        limits += [int(kilobytes) * 1024 for kilobytes in free]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def check_fits(size: int, what: str) -> None:
    if size >= _ALWAYS_FITS and size > (available := available_bytes()):
        needed = f"{size / 2**30:,.1f} GiB" if size < 2**70 else "more than 2^70 bytes"
        raise OpError(
            f"{what} needs {needed}, but the limit is the machine's available memory, "
            f"{available / 2**30:,.0f} GiB"
        )
