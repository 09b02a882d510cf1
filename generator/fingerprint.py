"""Tells, without parsing anything, whether generated files still match their sources."""

from __future__ import annotations

import hashlib
from pathlib import Path

from .errors import BadInput
from .paths import GENERATOR, REGISTRY, TEMPLATES

INDEX = "index.json"


def source_files(registry: Path) -> list[Path]:
    """Hand-written C is not among them: it is compiled from where it lies, and keyed there."""
    rendering = sorted(TEMPLATES.rglob("*.j2")) + sorted(GENERATOR.rglob("*.py"))
    return [*dict.fromkeys([registry, REGISTRY]), *rendering]


def fingerprint(registry: Path) -> str:
    digest = hashlib.sha256()
    for path in source_files(registry):
        try:
            with path.open("rb") as file:
                # A registry past its size limit is refused later, by name.
                content = file.read(11 * 1024 * 1024).replace(b"\r\n", b"\n")
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        digest.update(f"{path.name} {len(content)} ".encode(errors="replace") + content)
    return digest.hexdigest()[:32]
