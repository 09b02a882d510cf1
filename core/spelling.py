"""Words that messages share, in the API and on the command line."""

from __future__ import annotations

from contextvars import ContextVar

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


def option(parameter: str, flag: str | None = None) -> str:
    """What the user calls an option: the Python parameter, or else its flag."""
    return (flag or f"--{parameter}") if ON_COMMAND_LINE.get() else parameter


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
