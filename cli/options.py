"""The options and arguments that several commands share, and their shell completion."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import opforge
from opforge.core.errors import BadInput

from .output import note

if TYPE_CHECKING:
    from opforge.api.ops import Ops


def open_ops(registry: Path | None) -> Ops:
    """The built-in ops and those of `registry`, with a note if generated/ has fallen behind."""
    ops = opforge.load(registry)
    if ops.stale:
        note("generated/ is out of date, so the current registry is used; `opforge gen` updates it")
    return ops


def with_pair_named(
    words: list[str] | None, impl: str | None, against: str | None
) -> tuple[list[str] | None, str | None, str | None]:
    """A kernel and its reference may also be given by position."""
    given = [*(words or []), *filter(None, [against])]
    are_files = all(re.search(r"\.py(:\w+)?$", word) for word in given)
    if impl is None and len(given) == 2 and are_files:
        return None, given[0], given[1]
    return words, impl, against


def _catalog_for_completion(context: typer.Context) -> Ops:
    return opforge.load(context.params.get("registry") or None)


def complete_op(context: typer.Context, incomplete: str) -> list[str]:
    try:
        names = _catalog_for_completion(context).names
    except (BadInput, OSError):
        return []  # the command itself will say what is wrong
    if ":" not in incomplete:
        names = tuple(name.partition("::")[2] for name in names)
    return sorted(name for name in names if name.startswith(incomplete))


def complete_words(context: typer.Context, incomplete: str) -> list[str]:
    """Offers `name=` for each of the op's parameters."""
    try:
        ops = _catalog_for_completion(context).overloads(context.params.get("name") or "")
    except (BadInput, OSError):
        return []
    words = {f"{param.name}=" for op in ops for param in op.schema.params}
    return sorted(word for word in words if word.startswith(incomplete))


def complete_among(names: Collection[str]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        return [name for name in names if name.startswith(incomplete)]

    return complete


def complete_backend(incomplete: str) -> list[str]:
    from opforge.runner.backends import BACKENDS

    return [name for name in BACKENDS if name.startswith(incomplete)]


OpName = Annotated[
    str,
    typer.Argument(
        metavar="OP", help="An op, such as gelu or aten::add.Tensor.", autocompletion=complete_op
    ),
]
Subject = Annotated[
    str,
    typer.Argument(
        metavar="OP|PROGRAM",
        help="An op, such as gelu, a .ops file or a .pt2 model.",
        autocompletion=complete_op,
    ),
]
Explain = Annotated[
    bool, typer.Option("--explain", help="List each fold, with its line in the registry.")
]
NoFold = Annotated[bool, typer.Option("--no-fold", help="Keep every step of a program.")]
Patterns = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="OP|GLOB",
        help="Ops to include; all of them by default.",
        autocompletion=complete_op,
    ),
]
Registry = Annotated[
    Path | None,
    typer.Option("--registry", metavar="FILE", help="A registry of your own ops."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", min=0, help="Seeds the random data.")]
BackendName = Annotated[
    str,
    typer.Option(
        "--backend", "-b", metavar="NAME", help="Where to run.", autocompletion=complete_backend
    ),
]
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
    typer.Option(
        "--against", metavar="reference|torch|FILE.py:FUNCTION", help="Who judges the results."
    ),
]
Tensors = Annotated[
    str | None,
    typer.Option("--tensors", metavar="numpy|torch", help="What Python functions get (numpy)."),
]
Examples = Annotated[
    list[str] | None,
    typer.Option(
        "--example",
        metavar="'ARGS...'",
        help="A call of --impl and --against, such as 'bf16:8x512 bf16:512 1e-6', with no op.",
    ),
]
Types = Annotated[
    str | None,
    typer.Option("--args", metavar="TYPES", help="Of the example: 'x: Float[*_, D], w: Float[D]'."),
]
Fixed = Annotated[
    list[str] | None,
    typer.Option("--fixed", metavar="NAME,...", help="What of the example must not vary."),
]
Contiguous = Annotated[bool, typer.Option("--contiguous", help="Keep the example's layouts.")]
Finite = Annotated[bool, typer.Option("--finite", help="Add no NaN or infinity to the example.")]
DeviceName = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="Of the example's torch tensors.")
]
