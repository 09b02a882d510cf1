"""Compiles GLSL to SPIR-V, and caches it by the source, its includes, defines and the compiler."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from opforge.core.errors import Unsupported
from opforge.core.paths import TEMPLATES
from opforge.core.system import cache
from opforge.core.system.settings import cache_subfolder

GLSL = TEMPLATES / "glsl"
Defines = Mapping[str, str | int]

_OPTIONS = {
    "glslangValidator": ("--quiet", "--target-env", "vulkan1.1", "-S", "comp"),
    "glslang": ("--quiet", "--target-env", "vulkan1.1", "-S", "comp"),
    "glslc": ("--target-env=vulkan1.1", "-fshader-stage=compute"),
}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_ERROR_LINES = 12


def find_compiler() -> Path:
    for name in _OPTIONS:
        if found := shutil.which(name):
            return Path(found)
    raise Unsupported(
        "there is no GLSL compiler; install glslangValidator or glslc "
        "(Debian and Ubuntu: `apt install glslang-tools`; macOS: `brew install glslang`)"
    )


def compile_shader(source: Path, defines: Defines) -> bytes:
    """`#include` looks beside the including file, then in templates/glsl."""
    compiler = find_compiler()
    options = [*_OPTIONS[compiler.stem]]
    options += [
        f"-D{name}={int(value) if isinstance(value, bool) else value}"
        for name, value in sorted(defines.items())
    ]
    key = _key(compiler, options, source)

    def make(partial: Path) -> None:
        import subprocess

        command = [str(compiler), *options, f"-I{GLSL}", str(source), "-o", str(partial)]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Unsupported(f"cannot run {compiler}: {error.strerror}") from None
        if answer.returncode or not partial.exists():
            said = "\n".join((answer.stdout + answer.stderr).strip().split("\n")[:_ERROR_LINES])
            raise Unsupported(f"{compiler.name} could not compile {source.name}:\n{said}")
        if _key(compiler, options, source) != key:
            raise Unsupported("a shader changed while it was being compiled; try again")

    return cache.contents(cache_subfolder("spirv") / f"{source.stem}-{key}.spv", make)


def _key(compiler: Path, options: list[str], source: Path) -> str:
    installed = compiler.stat()
    digest = hashlib.sha256(
        repr((str(compiler), installed.st_size, installed.st_mtime_ns, options)).encode()
    )
    files = [source.resolve()]
    for file in files:
        try:
            text = file.read_bytes()
        except OSError as error:
            raise Unsupported(f"cannot read the shader {file}: {error.strerror}") from None
        digest.update(hashlib.sha256(text).digest())
        for name in _INCLUDE.findall(text):
            for folder in (file.parent, source.parent, GLSL):
                included = folder / name.decode()
                if included.is_file() and included.resolve() not in files:
                    files.append(included.resolve())
    return digest.hexdigest()[:32]
