"""The sources of the kernels that a model's steps use. Each build of one is a file of its own."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from opforge.runner.backends.cpu.build import C_FOLDER, Library

from .. import Files
from ..c.runtime import Runtime, defined_in, external_names
from ..rendering import FOLDER, render
from .targets import Symbol

_REPLAY = FOLDER / "model" / "replay.h"
_ENGINE = C_FOLDER / "host" / "engine"
_COPY = "of_copy_run"  # which replay.c has too


@dataclass
class _Unit:
    stem: str
    about: str
    included: str  # its way to the kernel's source
    defines: dict[str, str]


class Kernels:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.runtime = Runtime()
        self.runtime.add_header(_REPLAY)
        self._units: dict[Library, _Unit] = {}
        self._sources: dict[Path, str] = {}  # where each is in the export
        self._counts: Counter[str] = Counter()

    def name_of(self, symbol: Symbol, title: str) -> str:
        """In the export. `title` names the first step to use it."""
        if symbol.name == _COPY:
            return _COPY
        unit = self._units.get(symbol.library) or self._add(symbol.library, title)
        return unit.defines.setdefault(symbol.name, self._renamed(unit.stem, symbol.name))

    def _renamed(self, stem: str, name: str) -> str:
        ending = name.removeprefix("of_") if name.startswith("of_") else name.rpartition("_")[2]
        return f"{self._prefix}_{stem}_{ending}"

    def _add(self, library: Library, title: str) -> _Unit:
        source = library.source
        defines = dict(flag.removeprefix("-D").split("=") for flag in library.own_flags)
        built_for = [value[3:].lower() for value in defines.values() if value.startswith("OF_")]
        if source.name.startswith("fused_"):
            kind = source.name.removeprefix("fused_").partition(".")[0]
            self._counts[kind] += 1
            base = stem = f"{kind}_{self._counts[kind]}"
            about = f"A fused formula, first used for {title}"
        else:
            base = source.stem
            stem, about = "_".join([base, *built_for]), " in ".join([base, *built_for])
        while any(unit.stem.lower() == stem.lower() for unit in self._units.values()):
            stem += "_"
        path = self._sources.setdefault(source, f"src/kernels/{stem}.kernel.h")
        self.runtime.add(source, path)
        reached = Runtime()
        reached.add(source, path)
        own = (text for name, text in reached.texts.items() if name == path or "/host/" in name)
        names = [name for text in own for name in defined_in(text)]
        # An op's two functions come together, though only one may be called.
        names += re.findall(r"^of_status (\w+_(?:plan|run))\(", reached.texts[path], re.MULTILINE)
        defines |= {name: self._renamed(stem, name) for name in names}
        self._units[library] = _Unit(stem, about, Path(path).name, defines)
        return self._units[library]

    def header(self, name: str) -> str:
        """Adds one of the engine's, and gives its path from src/."""
        return self.runtime.add_header(_ENGINE / name).removeprefix("src/")

    def externals(self) -> list[str]:
        return sorted({*external_names(self.runtime.texts), "of_the_model"})

    def files(self) -> Files:
        units = {
            f"src/kernels/{unit.stem}.c": render("model/kernel.c.j2", unit=unit)
            for unit in self._units.values()
        }
        return units | {path: text.encode() for path, text in self.runtime.texts.items()}
