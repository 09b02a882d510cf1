"""The bar that `opforge check` shows on a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from opforge.api.check_report import Check
from opforge.core.quoting import printable


@contextlib.contextmanager
def progress_bar(total: float, budget: float | None) -> Iterator[Callable[[Check], None]]:
    """Gives the function to call after each case."""
    if not sys.stderr.isatty():
        yield lambda check: None
        return

    from rich import progress as bars
    from rich.console import Console

    start, calls = time.monotonic(), 0
    failing: set[Check] = set()
    with bars.Progress(
        bars.TextColumn("checking"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=budget or total)

        def advance(check: Check) -> None:
            nonlocal calls
            calls += 1
            if check.tally.failures:
                failing.add(check)
            words = (
                f"{calls:,} calls, {len(failing)} failing  " if failing else f"{calls:,} calls  "
            )
            words += f"{check.op.schema.short_name} on {check.target.name}"
            done = time.monotonic() - start if budget else calls
            bar.update(task, completed=done, description=printable(words))

        yield advance
