"""A module for each family or `own` routine, named after it, with a `launch(call)`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..call import Call


@cache
def has_launcher(name: str) -> bool:
    return find_spec(f"{__name__}.{name}") is not None


@cache
def launcher(name: str) -> Callable[[Call], None]:
    launch: Callable[[Call], None] = import_module(f".{name}", __name__).launch
    return launch
