"""`gen` and `new`: a registry's generated files, and a starter entry."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from opforge.core import paths
from opforge.core.errors import BadInput

from .parameters import PathLike, path_of, path_or_none

if TYPE_CHECKING:
    from opforge.generator.generate import Changes as Changes
    from opforge.generator.starters import Started

DEFAULT_REGISTRY = Path("my_ops.yaml")


def gen(
    registry: PathLike | None = None, *, output: PathLike | None = None, check: bool = False
) -> Changes:
    """Generates each op's checks, kernels and tests, by default in generated/ beside the registry.

    It returns the files `written`, `removed` and `unchanged`; with `check`, those that would be.
    """
    from opforge.generator.generate import generate, stale_files

    return (stale_files if check else generate)(*places(registry, output))


def places(registry: PathLike | None, output: PathLike | None) -> tuple[Path, Path]:
    """The registry that `gen` reads, and the folder that it writes."""
    source, folder = path_or_none("registry", registry), path_or_none("output", output)
    folder = folder or (source.parent / "generated" if source else paths.GENERATED)
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder}: it is not a folder")
    return source or paths.REGISTRY, folder


def stamps(registry: Path) -> list[tuple[Path, int, int]]:
    """Each file that `gen` reads, when it changed, and its size."""
    from opforge.generator.fingerprint import source_files

    try:
        looks = [(path, path.stat()) for path in source_files(registry)]
    except (BadInput, OSError):
        return []  # a file is being replaced, or is gone; generating will say which
    return [(path, look.st_ctime_ns, look.st_size) for path, look in looks]


def new(name: str, *, family: str = "map", registry: PathLike = DEFAULT_REGISTRY) -> Started:
    """Adds an op to `registry`, with a NumPy reference. Both pass as they are, to be edited."""
    from opforge.generator.starters import start_op

    return start_op(str(name), str(family), path_of("registry", registry))
