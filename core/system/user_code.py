"""Runs a user's Python file, and describes what their code raised."""

from __future__ import annotations

import itertools
import sys
import types
from pathlib import Path

_numbers = itertools.count()


def run_file(path: Path) -> types.ModuleType:
    """Not imported: a .pyc is judged by a timestamp, which a quick edit can fool."""
    module = types.ModuleType(f"opforge_user_{next(_numbers)}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    finally:
        sys.path.remove(str(path.parent))
    return module


def describe_error(error: BaseException, path: Path, *, in_one_line: bool = False) -> str:
    """With the last line of that file that it passed through."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    places = [f" ({path.name}:{frame.lineno})" for frame in frames if frame.filename == str(path)]
    words = str(error).strip()
    words = words.partition("\n")[0] if in_one_line else words
    return f"{type(error).__name__}{': ' if words else ''}{words}{''.join(places[-1:])}"
