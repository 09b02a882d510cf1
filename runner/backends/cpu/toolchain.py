"""The C compiler, and the CPU that it compiles for."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from opforge.core.errors import Unsupported
from opforge.core.system.requirements import require_recent

_HOW_TO_GET_ONE = (
    "install one (Debian and Ubuntu: apt install build-essential; Fedora: dnf install gcc; "
    "macOS: xcode-select --install; anywhere: pip install 'opforge[compiler]'), or set CC to it. "
    "The reference backend needs none"
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    def identity(self) -> str:
        """Changes when the compiler is replaced, and costs no process to find."""
        words = []
        for word in self.command:
            words.append(word)
            if program := shutil.which(word):
                status = os.stat(program)
                words += [os.path.realpath(program), str(status.st_size), str(status.st_mtime_ns)]
        return shlex.join(words)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self.command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            cause = f"cannot run the C compiler {self.command[0]}: {error.strerror}"
            raise Unsupported(f"{cause}; {_HOW_TO_GET_ONE}") from None

    def version(self) -> str:
        answer = self.run("--version")
        if answer.returncode or not answer.stdout.strip():
            raise Unsupported(f"{self.command[0]} is not a working C compiler; {_HOW_TO_GET_ONE}")
        return answer.stdout.strip().split("\n")[0]


def find_compiler() -> Compiler:
    chosen = os.environ.get("CC", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise Unsupported(f"cannot read CC={chosen!r}: {error}") from None
    for name, *flags in candidates:
        if program := shutil.which(name):
            return Compiler((program, *flags))
    if not chosen and (zig := _zig()):
        return Compiler((zig, "cc"))
    cause = f"the C compiler CC={chosen!r} was not found" if chosen else "no C compiler was found"
    raise Unsupported(f"{cause}; {_HOW_TO_GET_ONE}")


def _zig() -> str | None:
    """The ziglang package's program, which holds clang, a linker and the C library's headers."""
    import importlib.util

    require_recent("compiler")
    spec = importlib.util.find_spec("ziglang")
    return shutil.which("zig", path=os.path.dirname(spec.origin)) if spec and spec.origin else None


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise Unsupported(
            f"Python.h is not in {folder}; install Python's headers "
            "(Debian and Ubuntu: apt install python3-dev; Fedora: dnf install python3-devel)"
        )
    return folder


@functools.cache
def _cpu_facts() -> dict[str, str]:
    facts = {}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                name, colon, value = line.partition(":")
                if not colon:
                    break
                facts[name.strip()] = value.strip()
    except OSError:
        if sysctl := shutil.which("sysctl"):
            asked = subprocess.run([sysctl, "-n", "machdep.cpu.brand_string"], capture_output=True)
            facts["model name"] = asked.stdout.decode().strip()
    return facts


def cpu_model() -> str:
    return _cpu_facts().get("model name") or platform.machine()


def cpu_identity() -> str:
    """Differs between CPUs that `-march=native` would treat differently."""
    names = (
        "model name",
        "cpu family",
        "model",
        "flags",
        "CPU implementer",
        "CPU part",
        "Features",
    )
    return " ".join([platform.machine(), *(_cpu_facts().get(name, "") for name in names)])


def instruction_set() -> str:
    features = _cpu_facts().get("flags", "").split()
    if "avx512f" in features and "avx512bw" in features:
        return "AVX-512"
    if "avx2" in features:
        return "AVX2"
    return {"x86_64": "SSE2", "aarch64": "NEON", "arm64": "NEON"}.get(platform.machine(), "scalar")


def native_flags() -> tuple[str, ...]:
    return ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
