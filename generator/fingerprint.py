"""Tells, without parsing anything, whether generated files still match their sources."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from .errors import BadInput
from .paths import GENERATOR, REGISTRY, TEMPLATES

INDEX = "index.json"
_USUAL_BYTES = 1 << 15


def source_files(registry: Path) -> list[Path]:
    """Hand-written C is not among them: it is compiled from where it lies, and keyed there."""
    return [Path(name) for name in _source_names(registry)]


def _source_names(registry: Path) -> list[str]:
    """Strings, because every command starts here, and Path is several times slower."""
    names = list(dict.fromkeys(map(str, (registry, REGISTRY))))
    for top, suffix in (TEMPLATES, ".j2"), (GENERATOR, ".py"):
        found = (os.path.join(at, name) for at, _, files in os.walk(top) for name in files)
        names += sorted(name for name in found if name.endswith(suffix))
    return names


def fingerprint(registry: Path) -> str:
    digest = hashlib.sha256()
    for path in _source_names(registry):
        try:
            with open(path, "rb") as file:
                # A registry past its size limit is refused later, by name. Few files need the
                # large buffer that asking for so much allocates.
                content = file.read(_USUAL_BYTES)
                if len(content) == _USUAL_BYTES:
                    content += file.read(11 * 1024 * 1024)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        content = content.replace(b"\r\n", b"\n")
        name = os.path.basename(path)
        digest.update(f"{name} {len(content)} ".encode(errors="replace") + content)
    return digest.hexdigest()[:32]
