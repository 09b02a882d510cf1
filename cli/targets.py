"""The options by which `run` and `check` choose the code under test and its judge."""

from __future__ import annotations

from typing import Annotated

import typer

from opforge.core.errors import BadInput

Impl = Annotated[
    str | None,
    typer.Option(
        "--impl",
        metavar="torch|FILE.py:FUNCTION|FILE.c|LIB.so",
        help="Somebody else's kernel, in place of a backend.",
    ),
]
Against = Annotated[
    str | None,
    typer.Option("--against", metavar="reference|torch", help="Who judges the results."),
]


def require_one_target(backend: str | None, impl: str | None, against: str | None) -> None:
    if impl is None and against is None:
        return
    from opforge.checker.adapters import require_judge, require_peer

    if impl is not None and backend is not None:
        raise BadInput("--impl takes the place of a backend; give --impl or --backend, not both")
    if impl is not None and impl == against:
        raise BadInput(f"{impl} cannot judge itself; leave out --against")
    if impl is not None:
        require_peer(impl)
    if against is not None:
        require_judge(against)


def require_seconds(option: str, seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds <= 1e6:
        raise BadInput(
            f"{option} is {seconds:g}, but must be above 0 and at most 1,000,000 seconds"
        )
