"""The errors that users see. Each stands for one exit status of the command line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


class BadInput(ValueError):
    """A file, word or setting that the user gave is wrong (exit 2)."""


class OpError(BadInput):
    """The call is invalid. Nothing has been written."""


class Unsupported(Exception):
    """The call is valid, but this backend cannot run it or a tool is missing (exit 3)."""


class ToolCrash(RuntimeError):
    """An outside tool died, or rejected what opforge made for it (exit 1)."""


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int

    @classmethod
    def within(cls, file: str, text: str, offset: int) -> Location:
        return cls(file, text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))

    def shifted(self, columns: int) -> Location:
        return Location(self.file, self.line, self.column + columns)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class SourceError(BadInput):
    """A mistake at a known place in a registry, a template or a program."""

    def __init__(self, location: Location, cause: str) -> None:
        super().__init__(location, cause)
        self.location = location
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


class Mistake(Exception):
    """A wrong rule or formula. The nearest expression being read adds the place."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message; empty when nothing in `known` is close."""
    import difflib

    choices = sorted(set(known) - {word})
    close = [each for each in choices if each.lower() == word.lower()]
    close = close or difflib.get_close_matches(word[:200], choices, n=1)
    return f"; did you mean '{close[0]}'?" if close else ""
