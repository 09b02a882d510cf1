"""The options and arguments that several commands share, and their shell completion."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opforge.core.errors import BadInput
from opforge.runner.frontends.pt2 import is_model

from .output import note

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog


def open_catalog(registry: Path | None) -> Catalog:
    """The built-in ops and those of `registry`, with a note if generated/ has fallen behind."""
    from opforge.runner.catalog import load_catalog

    catalog = load_catalog(registry)
    if catalog.stale:
        note("generated/ is out of date, so the current registry is used; `opforge gen` updates it")
    return catalog


def is_program(word: str) -> bool:
    """An op's name has no slash, and no overload is called `ops`."""
    is_text = Path(word).suffix.lower() in (".ops", ".py", ".txt", ".mlir")
    return "/" in word or is_text or is_model(word)


def dtype_names(option: str, words: list[str]) -> tuple[str, ...]:
    from opforge.checker.arguments.values import Misread, read_dtype

    try:
        return tuple(dict.fromkeys(read_dtype(word.strip()).name for word in words))
    except Misread as cause:
        raise BadInput(f"{option}: {cause}") from None


def _catalog_for_completion(context: typer.Context) -> Catalog:
    from opforge.runner.catalog import load_catalog

    registry = context.params.get("registry")
    return load_catalog(Path(registry) if registry else None)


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
