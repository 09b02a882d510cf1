"""The user's own C kernel. Only its `run` is timed: planning and allocating come before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..catalog import load_catalog
from ..peers.base import without_shorthand
from ..peers.call import Call
from ..peers.compiled import Compiled
from .library import Library, Setup


class UserKernel(Library):
    version = ""

    def __init__(self, word: str, setup: Setup) -> None:
        self._peer = Compiled(word)
        self._catalog = load_catalog(setup.registry_path)

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        op, arguments = self._catalog.resolve(call.name, call.args, call.kwargs)
        return [self._peer.ready_call(op, without_shorthand(op, arguments))]
