"""Finds a registry's own templates. Only these are hashed, and only these can be rendered."""

from __future__ import annotations

import os
import re
from pathlib import Path

from opforge.core.errors import BadInput, SourceError, did_you_mean

from .load import Entry, load
from .source import read_text

_NAMED = re.compile(r"""\{%[-+]?\s*(?:include|import|from|extends)\s*["']([^"'\n]{1,255})["']""")


def template_sources(entry: Entry, folder: Path) -> dict[str, str]:
    """The entry's template, and then those that it names, each by its name in `folder`."""
    written = entry.fields["template"]
    if not _is_template(written.text, folder):
        advice = did_you_mean(written.text, (path.name for path in folder.glob("*.j2")))
        advice = advice or "; name a .j2 file in the registry's folder, or below it"
        raise SourceError(written.start, f"there is no template {written.text[:255]!r}{advice}")
    names, sources = [written.text], {}
    for name in names:
        sources[name] = read_text(folder / name)
        named = dict.fromkeys(_NAMED.findall(sources[name]))
        names += [each for each in named if each not in names and _is_template(each, folder)]
    return sources


def template_files(registry: Path) -> list[Path]:
    """As far as they can be found. Generating says what is wrong."""
    found: dict[str, str] = {}
    try:
        for entry in load(registry).entries:
            if "template" in entry.fields:
                found |= template_sources(entry, registry.parent)
    except BadInput:
        pass
    return [registry.parent / name for name in found]


def _is_template(name: str, folder: Path) -> bool:
    """Reading a registry must show no file from elsewhere, even through a link."""
    if not name.endswith(".j2") or not name.isprintable() or not os.path.isfile(folder / name):
        return False
    return (folder / name).resolve().is_relative_to(folder.resolve())
