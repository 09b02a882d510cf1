"""The hand-written C that exported kernels reach, rearranged to need no include path."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from opforge.runner.backends.cpu.build import C_FOLDER, INCLUDE_FOLDERS

CONFIG = "src/config.h"
CONVENTION = "include/opforge.h"
_INCLUDE = re.compile(r'^(\s*#\s*include\s+)"([^"\n]+)"', re.MULTILINE)
_LINE_MARK = re.compile(r"^#line .*\n", re.MULTILINE)  # they name files that are not exported
# A definition that the linker sees: a function or a variable, at the margin and not static.
_EXTERNAL = re.compile(r"^(?!static|typedef|extern)\w[\w *]*[ *](of_\w+)(?:\(|\[| =)", re.MULTILINE)


class Runtime:
    """Collects each header that is included, and the .c file beside it."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}  # by path in the export

    def add(self, source: Path, path: str) -> None:
        """Puts a file at `path` in the export, with all that it needs."""
        if path in self.texts:
            return
        self.texts[path] = ""  # headers may include each other
        text = _LINE_MARK.sub("", source.read_text(encoding="utf-8"))
        text = _INCLUDE.sub(lambda match: self._redirected(match, source, path), text)
        if path.endswith(".c"):
            text = f'#include "{_way(path, CONFIG)}"\n\n{text}'
        self.texts[path] = text

    def add_header(self, header: Path) -> str:
        """Returns its path in the export."""
        self.add(header, _place(header))
        if (beside := header.with_suffix(".c")).is_file():
            self.add(beside, _place(beside))
        return _place(header)

    def _redirected(self, include: re.Match[str], source: Path, path: str) -> str:
        places = (folder / include[2] for folder in (source.parent, *INCLUDE_FOLDERS))
        header = next((place.resolve() for place in places if place.is_file()), None)
        return f'{include[1]}"{_way(path, self.add_header(header))}"' if header else include[0]


def external_names(texts: Mapping[str, str]) -> list[str]:
    """What the shared routines define, which each export must call by names of its own."""
    sources = [text for path, text in texts.items() if path.endswith(".c")]
    return sorted({name for text in sources for name in defined_in(text)})


def defined_in(text: str) -> list[str]:
    return _EXTERNAL.findall(text)


def _place(source: Path) -> str:
    if source == C_FOLDER / "runtime" / "opforge.h":
        return CONVENTION
    if source.is_relative_to(C_FOLDER):
        return f"src/{source.relative_to(C_FOLDER).as_posix()}"
    return f"src/runtime/{source.name}"


def _way(start: str, end: str) -> str:
    return posixpath.relpath(f"/{end}", posixpath.dirname(f"/{start}"))
