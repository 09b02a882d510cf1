"""Running our C under AddressSanitizer and UndefinedBehaviorSanitizer."""

from __future__ import annotations

import os
import platform
import re
import shlex
from pathlib import Path

from opforge.core.errors import Unsupported
from opforge.core.spelling import option
from opforge.runner.backends.cpu.toolchain import Compiler, find_compiler

_FLAGS = (
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-fno-omit-frame-pointer",
    "-g1",
    "-DOF_SANITIZE",
)
_OPTIONS = {
    # Python frees little at exit, and a refused allocation is one of our refusals.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:print_legend=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
_FINDING = re.compile(r"(?:SUMMARY: (?=Address)|(\S+): runtime error: )(.*)")
_FRAME = re.compile(r"\s+#(\d+) ")
_FRAMES_SHOWN = 5


def sanitized_environment() -> dict[str, str]:
    """For a new process. The flags go into CC, so they reach all the C that any backend builds,
    and the cache keeps those builds apart."""
    compiler = find_compiler()
    is_clang = "clang" in compiler.version()
    runtime = f"libclang_rt.asan-{platform.machine()}.so" if is_clang else "libasan.so"
    if (library := _library(compiler, runtime)) is None:
        raise Unsupported(
            f"{option('sanitize')} needs {runtime}, which {compiler.command[0]} does not have "
            "(Debian and Ubuntu: apt install libasan8 libubsan1, or libclang-rt-dev)"
        )
    # The runtime must be the first library, and must find C++'s `throw` when it starts.
    preloaded = filter(None, [library, _library(compiler, "libstdc++.so")])
    return {
        "CC": shlex.join([*compiler.command, *_FLAGS, *["-shared-libasan"] * is_clang]),
        "LD_PRELOAD": ":".join(preloaded),
        **{name: f"{ours}:{os.environ.get(name, '')}" for name, ours in _OPTIONS.items()},
    }


def _library(compiler: Compiler, name: str) -> str | None:
    path = Path(compiler.run(f"-print-file-name={name}").stdout.strip())
    return str(path.resolve()) if path.is_absolute() and path.is_file() else None


def sanitizer_finding(output: str) -> tuple[str, str] | None:
    """One line, and the report without its memory map and Python's own frames."""
    found = _FINDING.search(output)
    if found is None:
        return None
    summary = f"UndefinedBehaviorSanitizer: {found[2]} at {found[1]}" if found[1] else found[2]
    lines = output.partition("\nSUMMARY: ")[0].splitlines()
    near = (x for x in lines if not (frame := _FRAME.match(x)) or int(frame[1]) < _FRAMES_SHOWN)
    return summary, "\n".join(line for line in near if line.strip("= "))
