"""The keys of JSON objects in users' files. One that is ignored would change a result unseen."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from .errors import BadInput, did_you_mean

_LONGEST_SHOWN = 60


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Left alone, `json` keeps the last value of a key."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise repeated_key(key)
        fields[key] = value
    return fields


def repeated_key(key: str) -> BadInput:
    return BadInput(f"the key {key[:_LONGEST_SHOWN]!r} is given twice")


def require_known(keys: Iterable[str], known: Collection[str], holder: str) -> None:
    """`holder` is such as "a tensor"."""
    for key in keys:
        if key not in known:
            hint = did_you_mean(key, known) or f"; it takes {', '.join(known)}"
            raise BadInput(f"unknown key {key[:_LONGEST_SHOWN]!r} in {holder}{hint}")
