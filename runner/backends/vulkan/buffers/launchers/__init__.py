"""A module for each family or `own` routine, named after it, with a `launch(call)`."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..call import Call


@cache
def has_launcher(name: str) -> bool:
    return find_spec(f"{__name__}.{name}") is not None


def reads_levels(name: str) -> bool:
    """Whether it takes tensors that are stored quantized, which it says by READS_LEVELS."""
    return has_launcher(name) and getattr(_module(name), "READS_LEVELS", False)


def launch(call: Call) -> None:
    _module(call.interface.launcher).launch(call)


@cache
def _module(name: str) -> ModuleType:
    return import_module(f".{name}", __name__)
