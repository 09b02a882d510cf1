"""Printing. Text is never read as markup, and its control characters never reach the terminal."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Literal, TextIO, TypeVar

from opforge.api.observer import Observer
from opforge.core.quoting import printable

Item = TypeVar("Item")
Style = Literal["good", "bad", "note", "bold", "faint"]

_ESCAPES: dict[Style, str] = {
    "good": "1;32",
    "bad": "1;31",
    "note": "1;33",
    "bold": "1",
    "faint": "2",
}


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(*parts: str | tuple[str, Style], stream: TextIO | None = None) -> None:
    """Prints one line, such as `say(("FAIL", "bad"), " gelu")`."""
    stream = stream or sys.stdout
    coloured = has_colour(stream)
    line = ""
    for part in parts:
        text, style = (part, None) if isinstance(part, str) else part
        text = printable(text)
        line += f"\x1b[{_ESCAPES[style]}m{text}\x1b[0m" if style and coloured else text
    print(line, file=stream, flush=True)


def complain(message: str) -> None:
    say(("error: ", "bad"), message, stream=sys.stderr)


def note(text: str) -> None:
    say(("note: ", "note"), text, stream=sys.stderr)


def print_table(rows: Sequence[Sequence[str]], *, header: bool = True, indent: int = 0) -> None:
    """Aligns columns and never wraps, so that each row stays one line for grep."""
    rows = [[re.sub(r"[\t\n]", " ", printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        line = " " * indent + "  ".join(map(str.ljust, row, widths)).rstrip()
        say((line, "bold") if header and number == 0 else line)


def print_json(report: object) -> None:
    """Strict JSON: NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    print(json.dumps(_jsonable(report), indent=2, allow_nan=False), flush=True)


def _jsonable(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return _jsonable(value.tolist())
    return value


def progress(
    items: Sequence[Item], label: str, describe: Callable[[Item], str] | None = None
) -> Iterator[Item]:
    """Yields `items` under a bar on stderr, if that is a terminal. `describe` names the item."""
    if not sys.stderr.isatty():
        yield from items
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[item]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        auto_refresh=False,  # a drawing thread would disturb timings
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(label, total=len(items), item="")
        for done, item in enumerate(items):
            name = printable(describe(item)) if describe else ""
            bar.update(task, completed=done, item=name, refresh=True)
            yield item


class Terminal(Observer):
    """Shows the API's notes and progress."""

    note = staticmethod(note)
    track = staticmethod(progress)


def format_seconds(seconds: float) -> str:
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.2f} s"
