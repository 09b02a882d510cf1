"""How long preparation, such as compiling, is shown to whoever asked for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")

# Takes what `tracked` does. The command line sets one that draws a bar.
TRACKER: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("tracker", default=None)


def tracked(
    items: Sequence[Item], label: str, describe: Callable[[Item], str] | None = None
) -> Iterable[Item]:
    """Gives back the steps of a job, as each is about to be taken."""
    tracker = TRACKER.get()
    return tracker(items, label, describe) if tracker and items else items
