"""The control groups through which a container limits this process, in either version."""

from __future__ import annotations

import contextlib
import functools
import re
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def folders(controller: str) -> list[tuple[int, Path]]:
    """The version and the folder of our group, and of each above it, whose limits hold too.

    Some may not exist: a container can have its own group mounted as the root."""
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape")
    except OSError:
        return []
    found = []
    for controllers, group in re.findall(r"^\d+:([^:\n]*):/(.*)", lines, re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            version, top = (1, _ROOT / controller) if controllers else (2, _ROOT)
            found += [(version, top / level) for level in (Path(group), *Path(group).parents)]
    return found


@functools.cache
def cpu_quota() -> int | None:
    """In cores, rounded up."""
    quotas = []
    for version, folder in folders("cpu"):
        names = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        with contextlib.suppress(OSError, ValueError):  # "max" means none, as -1 does
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0 and period > 0:
                quotas.append(-(-quota // period))
    return min(quotas, default=None)
