"""Lets a catalog's `call` go straight to C, for each op that has once run there."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opforge.core.schema import Schema
from opforge.runner.backends import Shortcut

Form = tuple[object, ...]


def form_of(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Form:
    """What `has_form` in templates/c/host/dispatch.c compares."""
    given = {param.name: value for param, value in zip(schema.params, args, strict=False)}
    given.update(kwargs)
    types = (type(given[p.name]) if p.name in given else None for p in schema.params)
    return len(args), None if out is None else type(out), *types


class Routes:
    def __init__(self, in_full: Callable[..., Any], gives_torch: bool = False) -> None:
        # Users may hold `call` before there is any C, or with no compiler at all. A partial adds
        # no Python frame, and can be pointed at the C function later.
        self.entry: Any = functools.update_wrapper(functools.partial(in_full), in_full)
        self._in_full, self.gives_torch = in_full, gives_torch
        self._known: dict[str, dict[str, tuple[tuple[Shortcut, Form | None], ...]]] = {}
        self._first = threading.Lock()  # taken by whoever makes the C function

    def add(self, backend: str, name: str, shortcut: Shortcut, form: Form | None) -> None:
        """With no form, the shortcut is offered every call by that name, before any other."""
        by_name = self._known.setdefault(backend, {})
        known, route = by_name.get(name, ()), (shortcut, form)
        if route not in known:
            by_name[name] = (route, *known) if form is None else (*known, route)
        if self._first.acquire(blocking=False):
            from opforge.runner.backends.cpu.backend import router

            routed = router(self._known, self._in_full, self.gives_torch)
            self.entry.__setstate__((routed, (), {}, vars(self.entry)))

    def expect_torch(self) -> None:
        """Call it after `add`, when a call has had a torch tensor or asked for one."""
        from opforge.runner.backends.cpu.backend import meet_torch

        meet_torch(sys.modules["torch"])
