"""Turns chosen ops, or a whole model, into a project that builds without opforge."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .selection import Selection

Files = dict[str, bytes]  # by relative path, with forward slashes
Note = Callable[[str], None]  # tells the user of something that is not an error

# Each has a project.py with `export(selection, note) -> Project`, which is imported when used.
TARGETS = ("c", "torch", "executorch", "vulkan")
# What a whole model can be tuned for; see model/targets.py.
CPUS = ("native", "x86-64", "avx2", "avx512", "avx512-vnni", "neon", "neon-dotprod", "neon-i8mm")


class Project(NamedTuple):
    files: Files
    left_out: tuple[str, ...] = ()  # selected ops that the target cannot hold, by exported name


def exported_project(target: str, selection: Selection, note: Note) -> Project:
    """Nothing is written: `destination.write` does that."""
    module = importlib.import_module(f".{target}.project", __package__)
    files, left_out = module.export(selection, note)
    return Project(dict(sorted(files.items())), left_out)
