"""The user's own C kernel. Only its `run` is timed: planning and allocating come before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opforge.runner.catalog import load_catalog

from ..adapters.call import Call
from ..adapters.compiled import Compiled
from ..implementation import without_shorthand
from .library import Library, Setup


class UserKernel(Library):
    version = ""

    def __init__(self, word: str, setup: Setup) -> None:
        self._impl = Compiled(word)
        self._catalog = load_catalog(setup.registry_path)

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        op, arguments = self._catalog.resolve(call.name, call.args, call.kwargs)
        return [self._impl.ready_call(op, without_shorthand(op, arguments))]
