"""Compiles C on first use, and caches it by source, flags, compiler and CPU."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from opforge.core.errors import Location, SourceError, Unsupported
from opforge.core.paths import TEMPLATES
from opforge.core.system import cache
from opforge.core.system.forking import delaying_fork
from opforge.core.system.locks import locked
from opforge.core.system.progress import tracked
from opforge.core.system.settings import cache_subfolder, usable_cores

from .toolchain import Compiler, cpu_identity, find_compiler

C_FOLDER = TEMPLATES / "c"
INCLUDE_FOLDERS = (C_FOLDER, C_FOLDER / "runtime")
_INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
_TEMPLATE_ERROR = re.compile(r"^(.+\.j2):(\d+):(\d+): (?:fatal )?error: (.*)", re.MULTILINE)
_ERROR_LINES = 30


@dataclass(frozen=True)
class Library:
    """A shared library made of `source` and of the .c file beside each header that it includes."""

    source: Path
    flags: tuple[str, ...]
    own_flags: tuple[str, ...] = ()  # for `source` alone, so that the other objects are shared
    depends_on: str = ""  # whatever else should make it stale


@delaying_fork()
def build(libraries: Sequence[Library]) -> list[Path]:
    """Compiles whatever is missing, side by side."""
    compiler = find_compiler()
    keys = _Keys(compiler)
    objects: dict[Path, list[str]] = {}
    links: dict[Path, list[str]] = {}
    sizes: dict[Path, int] = {}
    paths = []
    for library in libraries:
        own = (*library.flags, *library.own_flags)
        units = {keys.object_for(library.source, own, library.depends_on): (library.source, own)}
        for source in keys.support_for(library.source):
            units[keys.object_for(source, library.flags)] = source, library.flags
        paths.append(keys.path(library.source, ".so", [unit.name.encode() for unit in units]))
        if cache.read(paths[-1]) is not None:
            continue
        include = [f"-I{folder}" for folder in INCLUDE_FOLDERS]
        for unit, (source, flags) in units.items():
            objects[unit] = [*flags, "-fPIC", "-pipe", *include, "-c", str(source)]
            sizes[unit] = sum(len(keys.contents[path]) for path in keys.reached_from(source))
        lookup = (
            ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,-Bsymbolic"]
        )
        links[paths[-1]] = ["-shared", *lookup, *map(str, units), "-lm", "-pthread"]
    if links:
        with locked(keys.folder, fcntl.LOCK_SH):  # or `cache clear` might take an object
            # The longest go first, so that no core is left alone with one at the end.
            order = sorted(objects, key=lambda unit: -sizes[unit])
            _run_all(compiler, {unit: objects[unit] for unit in order}, keys, "compiling kernels")
            _run_all(compiler, links, keys, "linking kernels")
    return paths


class _Keys:
    """Names cache entries after all that goes into them."""

    def __init__(self, compiler: Compiler) -> None:
        self.folder = cache_subfolder("kernels")
        self.machine = f"{compiler.identity()}\0{cpu_identity()}".encode(errors="replace")
        self.contents: dict[Path, bytes] = {}
        self._includes: dict[Path, list[Path]] = {}

    def path(self, source: Path, suffix: str, parts: Iterable[bytes]) -> Path:
        digest = hashlib.sha256(b"\0".join([self.machine, *parts])).hexdigest()
        return self.folder / f"{source.stem[:80]}-{digest[:24]}{suffix}"

    def object_for(self, source: Path, flags: tuple[str, ...], extra: str = "") -> Path:
        texts = [self.contents[path] for path in self.reached_from(source)]
        return self.path(source, ".o", [os.fsencode(shlex.join([*flags, extra])), *texts])

    def reached_from(self, source: Path) -> list[Path]:
        reached = [source]
        for path in reached:
            reached += [header for header in self._included_by(path) if header not in reached]
        return reached

    def support_for(self, source: Path) -> list[Path]:
        sources = [source]
        for each in sources:
            beside = [header.with_suffix(".c") for header in self.reached_from(each)]
            sources += [path for path in beside if path not in sources and path.exists()]
        return sources[1:]

    def _included_by(self, path: Path) -> list[Path]:
        if path not in self._includes:
            self.contents[path] = path.read_bytes()
            found = (
                next(
                    (f / name for f in (path.parent, *INCLUDE_FOLDERS) if (f / name).exists()), None
                )
                for name in map(os.fsdecode, _INCLUDE.findall(self.contents[path]))
            )
            self._includes[path] = list(dict.fromkeys(header for header in found if header))
        return self._includes[path]

    def still_hold(self) -> bool:
        return all(path.read_bytes() == content for path, content in self.contents.items())


def _run_all(compiler: Compiler, jobs: dict[Path, list[str]], keys: _Keys, label: str) -> None:
    def make(partial: Path) -> None:
        answer = compiler.run(*jobs[keys.folder / partial.name], "-o", str(partial))
        if answer.returncode or not partial.exists():
            compiler.version()
            if found := _TEMPLATE_ERROR.search(answer.stderr):  # in the user's own C
                raise SourceError(Location(found[1], int(found[2]), int(found[3])), found[4])
            said = "\n".join(answer.stderr.strip().split("\n")[:_ERROR_LINES])
            name = partial.name.rpartition("-")[0]
            raise Unsupported(f"{compiler.command[0]} could not build {name}:\n{said}")
        if not keys.still_hold():
            raise Unsupported("a C source changed while it was being compiled; try again")

    shown = tracked(list(jobs), label, lambda target: target.name.rpartition("-")[0])
    _side_by_side(lambda target: cache.file(target, make), shown, len(jobs))


def _side_by_side(run: Callable[[Path], object], targets: Iterable[Path], count: int) -> None:
    """Not concurrent.futures, which stops taking work while a fork waits for this to end."""
    waiting, taking = iter(targets), threading.Lock()
    errors: list[BaseException] = []

    def take() -> Path | None:
        with taking:
            return None if errors else next(waiting, None)

    def work() -> None:
        try:
            while target := take():
                run(target)
        except BaseException as error:  # Ctrl-C too: the others must stop, and tidy up
            errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(1, min(count, usable_cores()))]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        if isinstance(waiting, Generator):
            waiting.close()  # which takes its bar off the screen
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
