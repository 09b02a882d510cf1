"""`doctor`: what this machine offers, and the remedy for what it lacks."""

from __future__ import annotations

import os
import platform
import shlex
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opforge.core.errors import BadInput, Unsupported
from opforge.core.spelling import format_megabytes
from opforge.core.system.requirements import (
    TooOld,
    installed_version,
    not_installed,
    require_recent,
)

from .parameters import PathLike, path_or_none


class Finding(NamedTuple):
    status: str  # "ok", "note", "too old", "missing" or "wrong"
    detail: str


def doctor(registry: PathLike | None = None) -> dict[str, Finding]:
    """The state of the compiler, the cache, the generated files and each optional tool."""
    from opforge.core.system import settings
    from opforge.runner.backends.cpu import toolchain

    probes: dict[str, Callable[[], Finding]] = {
        "opforge": _versions,
        "compiler": _compiler,
        "python headers": lambda: Finding("ok", str(toolchain.python_headers())),
        "cpu": lambda: Finding("ok", toolchain.cpu_model()),
        "instruction set": lambda: Finding("ok", toolchain.instruction_set()),
        "threads": _threads,
        "cache": lambda: _cache(settings.cache_folder()),
        "generated": lambda: _generated(path_or_none("registry", registry)),
        "vulkan": _vulkan,
        "triton": lambda: _optional(_triton, "triton"),
        "tosa": lambda: _optional(_dialect, "tosa"),
        "stablehlo": lambda: _optional(_dialect, "stablehlo"),
        "torch": lambda: _optional(_peer, "torch"),
        "executorch": lambda: _optional(_peer, "executorch"),
        "onnxruntime": lambda: _optional(_peer, "onnxruntime"),
        "openvino": lambda: _optional(_peer, "openvino"),
    }
    return {name: _examine(probe) for name, probe in probes.items()}


def version() -> str:
    return installed_version("opforge") or "(a checkout that is not installed)"


def _examine(probe: Callable[[], Finding]) -> Finding:
    try:
        return probe()
    except TooOld as error:
        return Finding("too old", str(error))
    except Unsupported as error:
        return Finding("missing", str(error))
    except (BadInput, OSError) as error:
        return Finding("wrong", str(error))


def _versions() -> Finding:
    require_recent()
    python, numpy = platform.python_version(), installed_version("numpy")
    return Finding("ok", f"{version()}, on Python {python} with NumPy {numpy}")


def _threads() -> Finding:
    from opforge.core.system.cgroups import cpu_quota
    from opforge.core.system.settings import thread_count

    count = thread_count()
    is_by_quota = count == cpu_quota() and not os.environ.get("OPFORGE_THREADS")
    return Finding("ok", f"{count}" + ", by the container's CPU quota" * is_by_quota)


def _compiler() -> Finding:
    from opforge.runner.backends.cpu.toolchain import find_compiler

    compiler = find_compiler()
    return Finding("ok", f"{shlex.join(compiler.command)}: {compiler.version()}")


def _cache(folder: Path) -> Finding:
    from opforge.core.system.cache_upkeep import KINDS, entries
    from opforge.core.system.settings import cache_limit, require_executable, require_private

    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding("wrong", f"{nearest} is not a writable folder; set OPFORGE_CACHE to one")
    for each in filter(Path.exists, [folder, *(folder / kind for kind in KINDS)]):
        require_private(each, is_root=each is folder)
    kernels = folder / "kernels"
    try:
        require_executable(kernels if kernels.exists() else nearest)
    except Unsupported as error:
        return Finding("wrong", str(error))
    size = format_megabytes(sum(entry.size for kind in KINDS for entry in entries(kind)))
    return Finding("ok", f"{folder}, {size} of at most {format_megabytes(cache_limit())}")


def _generated(registry: Path | None) -> Finding:
    from opforge.runner.catalog import load_catalog

    catalog = load_catalog(registry)
    if catalog.stale:
        return Finding("note", "generated/ is out of date; `opforge gen` updates it")
    return Finding("ok", f"up to date; {len(catalog.names)} ops")


def _vulkan() -> Finding:
    from opforge.runner.backends.vulkan.buffers.indexing import preferred_index_bits
    from opforge.runner.backends.vulkan.host import status

    preferred_index_bits()  # refuses a wrong setting
    found = status()
    if found.missing:
        return Finding("note", f"optional, and not usable: {found.summary()}")
    limits = ", ".join(f"{key}={value}".replace(" ", "") for key, value in found.limits.items())
    lacking = [feature for feature, present in found.features.items() if not present]
    lacking += [] if found.validation_layers else ["the validation layers"]
    lines = [
        found.summary(),
        *([f"devices: {'; '.join(found.all_devices)}"] if len(found.all_devices) > 1 else []),
        f"shader compiler: {found.compiler}",
        *textwrap.wrap(f"limits: {limits}", 74, subsequent_indent="  "),
        f"lacks: {', '.join(lacking) or 'nothing that opforge uses'}",
    ]
    return Finding("ok", "\n".join(lines))


def _optional(probe: Callable[[str], Finding], extra: str) -> Finding:
    try:
        require_recent(extra)
        return probe(extra)
    except Unsupported as error:
        return Finding("note", f"optional, and not usable: {error}")


def _triton(_: str) -> Finding:
    from opforge.runner.backends.triton.backend import open_device

    return Finding("ok", str(open_device()))


def _dialect(name: str) -> Finding:
    from opforge.runner.backends.mlir import tool_status
    from opforge.runner.backends.mlir.tools import require_working_jaxlib

    if found := tool_status()[name]:
        if name == "stablehlo":
            require_working_jaxlib("interpreter", "xla")
        return Finding("ok", found)
    remedy = f"`pip install 'opforge[{name}]'` runs what `opforge lower` prints"
    return Finding("note", f"optional, and not installed; {remedy}")


def _peer(name: str) -> Finding:
    remedy = f"`pip install 'opforge[{name}]'` adds it as a peer"
    if not (installed := installed_version(name)):
        return Finding("note", f"optional, and not installed; {remedy}")
    if absent := not_installed(name):
        return Finding("note", f"optional, and not usable without {', '.join(absent)}; {remedy}")
    return Finding("ok", installed)
