"""A call to be timed, in the form that is sent to each library's process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str  # with its namespace
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    written: tuple[int | str, ...] = ()  # positions and keywords of arguments changed in place
    channels_last: bool = False  # a peer may hold its images that way, if that is faster

    def argument(self, place: int | str) -> Any:
        return self.args[place] if isinstance(place, int) else self.kwargs[place]

    def converted(self, convert: Callable[[Any], Any]) -> Call:
        """With `convert` applied to each argument, or to each item of one that is a list."""

        def each(value: Any) -> Any:
            return [convert(item) for item in value] if isinstance(value, list) else convert(value)

        kwargs = {name: each(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(each, self.args)), kwargs=kwargs)
