"""The backends, by name. Each is imported when it is first asked for."""

from __future__ import annotations

from ...generator.errors import BadInput, did_you_mean
from .base import Backend as Backend
from .base import Shortcut as Shortcut

BACKENDS = ("cpu", "portable", "reference")
_started: dict[str, Backend] = {}


def get_backend(name: str) -> Backend:
    if name not in BACKENDS:
        hint = did_you_mean(str(name), BACKENDS) or f"; the backends are {', '.join(BACKENDS)}"
        raise BadInput(f"there is no backend '{name}'{hint}")
    if name not in _started:
        _started.setdefault(name, _start(name))
    return _started[name]


def _start(name: str) -> Backend:
    if name == "reference":
        from .reference import ReferenceBackend

        return ReferenceBackend()
    from .native import NativeBackend

    return NativeBackend(name)
