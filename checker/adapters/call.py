"""A call in the form that other libraries take, and that can be sent to their processes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef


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


def as_written(op: OpDef, arguments: Arguments, channels_last: bool = False) -> Call:
    """As a person would write it: by position where possible, and without defaults."""
    params = op.schema.params
    positional = [param for param in params if not param.keyword_only]
    named = [param for param in params if param.keyword_only]
    defaults = {p.name for p in params if _is_same(arguments[p.name], p.default)}
    while positional and positional[-1].name in defaults:
        positional.pop()
    return Call(
        op.schema.name,
        tuple(arguments[param.name] for param in positional),
        {p.name: arguments[p.name] for p in named if p.name not in defaults},
        (
            *(position for position, param in enumerate(positional) if param.mutable),
            *(p.name for p in named if p.mutable and p.name not in defaults),
        ),
        channels_last,
    )


def _is_same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default
