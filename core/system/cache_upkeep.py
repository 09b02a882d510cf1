"""Lists, bounds and clears the cache. OPFORGE_CACHE may name a folder that holds other files too,
so only what has the name of an entry is ever counted or removed."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from .locks import locked
from .settings import cache_folder

MARKED_EVERY = 60  # seconds. An entry's modification time is that of its last use, to within this.
SPARED_FOR = 10 * MARKED_EVERY  # seconds since its last use: a process may be about to load it
_TRIMMED_EVERY = 60  # seconds
_LAST_TRIM = ".opforge-trimmed"
_ENTRY_NAMES = {
    "kernels": r".+-[0-9a-f]{24}\.(o|so)",
    "spirv": r".+-[0-9a-f]{32}\.spv",
    "generated": r"[0-9a-f]{32}",
    "fused": r"[0-9a-f]{32}",
    "executorch": r".+-[0-9a-f]{24}\.(so|pte)",
    "models": r"decomposed-[0-9a-f]{32}\.pt2",
    "peers": r"[a-z]+-[0-9a-f]{32}",
    "failures": r".+-[0-9a-f]{10}\.jsonl",
    "crashes": r"[0-9a-f]{16}\.mlir",
}
_BUILDING = re.compile(r"building-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8}")  # machine and process
KINDS = tuple(_ENTRY_NAMES)


class Entry(NamedTuple):
    path: Path
    size: int
    used: float
    is_unfinished: bool  # the lock or the scratch folder of a build, perhaps of a killed one


def machine() -> str:
    return hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:8]


def entries(kind: str) -> list[Entry]:
    names = _ENTRY_NAMES[kind]
    ours = re.compile(rf"(?P<whole>{names})|(?:{names})\.lock|{_BUILDING.pattern}")
    found = []
    with contextlib.suppress(OSError), os.scandir(cache_folder() / kind) as listing:
        for each in listing:
            if (match := ours.fullmatch(each.name)) and not each.is_symlink():
                with contextlib.suppress(FileNotFoundError):
                    used = each.stat().st_mtime
                    found.append(Entry(Path(each), _size(each), used, not match["whole"]))
    return found


def _size(entry: os.DirEntry[str]) -> int:
    if not entry.is_dir(follow_symlinks=False):
        return entry.stat(follow_symlinks=False).st_size
    with os.scandir(entry) as listing:
        return sum(map(_size, listing))


def trim_if_due(limit: int) -> None:
    """Called after a build. Listing a large cache takes longer than most builds do."""
    stamp = cache_folder() / _LAST_TRIM
    with contextlib.suppress(OSError):
        if not stamp.exists() or abs(time.time() - stamp.stat().st_mtime) > _TRIMMED_EVERY:
            stamp.touch(mode=0o600)
            trim(limit)


def trim(limit: int) -> None:
    """Removes what killed builds left, and then the least recently used entries."""
    found = sweep()
    excess = sum(entry.size for entry in found) - limit
    for entry in sorted(found, key=lambda entry: entry.used):
        if excess > 0 and _remove(entry.path, SPARED_FOR):
            excess -= entry.size


def sweep() -> list[Entry]:
    """Removes what killed builds left, and returns the finished entries."""
    found = [entry for kind in KINDS for entry in entries(kind)]
    for path in (entry.path for entry in found if entry.is_unfinished):
        with contextlib.suppress(OSError):
            _remove(path, SPARED_FOR if _may_be_building(path) else -math.inf)
    return [entry for entry in found if not entry.is_unfinished]


def sweep_after_kill() -> None:
    """A process that was just killed holds its files for a moment longer."""
    for _ in range(10):
        sweep()
        if not any(entry.is_unfinished for kind in KINDS for entry in entries(kind)):
            return
        time.sleep(0.05)


def _may_be_building(path: Path) -> bool:
    """The folder's lock says so too, but perhaps only on the machine that took it."""
    if not (match := _BUILDING.fullmatch(path.name)):
        return False
    if match[1] == machine():
        try:
            os.kill(int(match[2]), 0)
        except ProcessLookupError:
            return False
    return True


def clear(kind: str) -> list[Entry]:
    """Waits for builds under way, and removes all that no process holds. Returns what went."""
    folder = cache_folder() / kind
    if not folder.is_dir():
        return []
    with locked(folder, fcntl.LOCK_EX):
        return [entry for entry in entries(kind) if _remove(entry.path, -math.inf)]


def _remove(path: Path, unused_for: float) -> bool:
    try:
        with locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
            # Read under the lock, which a process also takes to mark its use.
            if not is_free or time.time() - path.stat().st_mtime < unused_for:
                return False
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    except FileNotFoundError:
        return False
    return True
