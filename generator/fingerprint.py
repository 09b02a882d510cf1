"""Tells, without analysing anything, whether generated files still match their sources."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from opforge.core.errors import BadInput
from opforge.core.paths import CORE, GENERATOR, REGISTRY, TEMPLATES

INDEX = "index.json"
_USUAL_BYTES = 1 << 15


def source_files(registry: Path) -> list[Path]:
    """Hand-written C is not among them: it is compiled from where it lies, and keyed there."""
    return [Path(name) for name in _source_names(registry)]


def _source_names(registry: Path) -> list[str]:
    """Strings, because every command starts here, and Path is several times slower."""
    names = list(dict.fromkeys(map(str, (registry, REGISTRY))))
    if _may_name_templates(registry):
        from .registry.template_files import template_files

        names += map(str, template_files(registry))
    for top, suffix in (TEMPLATES, ".j2"), (GENERATOR, ".py"):
        found = (os.path.join(at, name) for at, _, files in os.walk(top) for name in files)
        names += sorted(name for name in found if name.endswith(suffix))
    return names + sorted(entry.path for entry in os.scandir(CORE) if entry.name.endswith(".py"))


def _may_name_templates(registry: Path) -> bool:
    """Without the YAML parser, which takes longer to import than all the rest here to run."""
    content = _content(str(registry)).replace(b"\0", b"")  # UTF-16 too
    return b"template" in content and b".j2" in content


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            # A registry past its size limit is refused later, by name. Few files need the large
            # buffer that asking for so much allocates.
            content = file.read(_USUAL_BYTES)
            if len(content) == _USUAL_BYTES:
                content += file.read(11 * 1024 * 1024)
    except OSError as error:
        advice = "; `opforge new NAME` starts a registry" * isinstance(error, FileNotFoundError)
        raise BadInput(f"cannot read {path}: {error.strerror}{advice}") from None
    return content.replace(b"\r\n", b"\n")


def fingerprint(registry: Path) -> str:
    digest = hashlib.sha256()
    for path in _source_names(registry):
        content = _content(path)
        name = os.path.basename(path)
        digest.update(f"{name} {len(content)} ".encode(errors="replace") + content)
    return digest.hexdigest()[:32]
