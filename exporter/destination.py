"""Writes an export, all or nothing, and touches no file that it cannot prove to be its own.

A record in the folder holds the hash of each file as it was written. A file with another hash has
been edited, and one that is not listed is the user's.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from opforge.core.errors import BadInput
from opforge.core.system.atomic import alone_in, apply_changes, staging_folder

from . import Files

RECORD = ".opforge-export.json"
_VERSION = 1
_STAGING = ".opforge-staging"
_MOST_NAMED = 5

Hashes = Mapping[str, list[str]]  # a file has two while it is being replaced


@dataclass(frozen=True)
class Changes:
    written: tuple[str, ...]
    unchanged: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    abandoned: tuple[str, ...] = ()  # no longer part of the export, but edited, so left in place


def write(files: Files, folder: Path) -> Changes:
    if strange := [name for name in files if not _stays_inside(name)]:
        raise BadInput(f"{strange[0]!r} cannot be the name of an exported file")
    if os.path.lexists(folder) and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    if not os.path.exists(folder):
        with alone_in(folder.parent, folder):
            if not folder.exists():
                return _create(files, folder)
    with alone_in(folder, folder):
        return _update(files, folder)


def _stays_inside(name: str) -> bool:
    parts = name.split("/")
    is_plain = name.isprintable() and "\\" not in name and not {"", ".", ".."} & set(parts)
    return is_plain and parts[0] not in (RECORD, _STAGING)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hashes(files: Files) -> Hashes:
    return {name: [_hash(content)] for name, content in files.items()}


def _record(hashes: Hashes) -> bytes:
    about = "What `opforge export` wrote here. It replaces and removes only these files."
    lines = ",\n".join(f"  {json.dumps(n)}: {json.dumps(hashes[n])}" for n in sorted(hashes))
    return f'{{"about": "{about}",\n "version": {_VERSION},\n "files": {{\n{lines}\n}}}}\n'.encode()


def _recorded(folder: Path) -> Hashes:
    path = folder / RECORD
    if not os.path.lexists(path):
        return {}
    try:
        record = json.loads(path.read_bytes())
        version = record["version"]
        if version <= _VERSION:
            listed = record["files"].items()
            return {name: [*map(str, hashes)] for name, hashes in listed if _stays_inside(name)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadInput(f"{path} is damaged; delete the folder, or export to another") from None
    raise BadInput(f"{path} has version {version}, but this opforge reads up to {_VERSION}")


def _create(files: Files, folder: Path) -> Changes:
    # The name is fixed, so that what a killed export left is cleared by the next.
    with staging_folder(folder.with_name(f"{_STAGING}-{folder.name[:100]}")) as staging:
        for name, content in {**files, RECORD: _record(_hashes(files))}.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
        staging.rename(folder)
    return Changes(tuple(files))


def _present(folder: Path, name: str) -> str | None:
    """The file's hash; None if there is room for it; "" if anything else is in the way."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        above = folder / parent
        if above.is_symlink() or (above.exists() and not above.is_dir()):
            return ""
    path = folder / name
    if not os.path.lexists(path):
        return None
    return _hash(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""


def _update(files: Files, folder: Path) -> Changes:
    old, new = _recorded(folder), _hashes(files)
    found = {name: _present(folder, name) for name in sorted({*old, *new})}
    ours = {name for name in old if found[name] in old[name]}
    unchanged = [name for name in files if found[name] in new[name]]
    written = [name for name in files if found[name] not in new[name]]
    if blocking := [name for name in written if found[name] is not None and name not in ours]:
        raise BadInput(_refusal(folder, blocking, old))
    stale = [name for name in found if name not in files and found[name] is not None]
    removed = [name for name in stale if name in ours]
    if written or old != new:
        either = {name: [*old.get(name, []), *new.get(name, [])] for name in found}
        leaving = [name for name in written if name in ours] + removed
        _replace(folder, leaving, {name: files[name] for name in written}, either, new)
    shutil.rmtree(folder / _STAGING, ignore_errors=True)
    _prune(folder, removed)
    abandoned = [name for name in stale if name not in ours]
    return Changes(tuple(written), tuple(unchanged), tuple(removed), tuple(abandoned))


def _refusal(folder: Path, blocking: list[str], old: Hashes) -> str:
    lines = [
        f"  {name} {'has been edited since' if name in old else 'was not written by'} an export"
        for name in blocking[:_MOST_NAMED]
    ]
    if len(blocking) > _MOST_NAMED:
        lines.append(f"  and {len(blocking) - _MOST_NAMED} more")
    start = f"nothing was written, as files in {folder} would be lost:"
    return "\n".join([start, *lines, "Move or delete them, or export to another folder."])


def _replace(
    folder: Path, leaving: list[str], arriving: Files, either: Hashes, new: Hashes
) -> None:
    """Old files all leave before a new one arrives, so a kill cannot leave a mixture that builds.
    Meanwhile the record owns both kinds, so the next export finishes the job."""
    changes = [
        (RECORD, _record(either)),
        *((name, None) for name in leaving),
        *arriving.items(),
        (RECORD, _record(new)),
    ]
    try:
        apply_changes([(folder / name, content) for name, content in changes], folder / _STAGING)
    except BaseException:
        _prune(folder, arriving)
        raise


def _prune(folder: Path, names: Iterable[str]) -> None:
    """Removes the folders that these files have left empty."""
    parents = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        with contextlib.suppress(OSError):
            (folder / parent).rmdir()
