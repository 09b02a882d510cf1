"""`opforge lower`: a program, or one call, as MLIR."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..generator.errors import BadInput, did_you_mean
from .options import (
    Explain,
    Json,
    NoFold,
    Registry,
    Seed,
    Subject,
    complete_words,
    is_program,
    open_catalog,
)
from .output import print_json, say


def _complete_dialect(incomplete: str) -> list[str]:
    from ..runner.lowering import DIALECTS

    return [name for name in DIALECTS if name.startswith(incomplete)]


def lower(
    name: Subject,
    to: Annotated[
        str,
        typer.Option(
            metavar="DIALECT", help="tosa or stablehlo.", autocompletion=_complete_dialect
        ),
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ARGS", help="An op's arguments, as for `run`.", autocompletion=complete_words
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the module here.")
    ] = None,
    explain: Explain = False,
    no_fold: NoFold = False,
    seed: Seed = 0,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Fold a program, or one call, and print it as MLIR. It needs no MLIR tool.

    \b
      opforge lower block.ops --to tosa --explain
      opforge lower _softmax 4x10 -1 false --to stablehlo
    """
    from ..runner import lowering
    from ..runner.programs.model import program_of_call
    from ..runner.replacing import replacing
    from .programs import prepare
    from .words import read_call

    if to not in lowering.DIALECTS:
        hint = did_you_mean(to.lower(), lowering.DIALECTS)
        raise BadInput(f"--to is '{to}', but must be {' or '.join(lowering.DIALECTS)}{hint}")
    catalog = open_catalog(registry)
    if not is_program(name):
        op, arguments = read_call(catalog, name, words or [], seed)
        op.plan(arguments)
        prepared = prepare(program_of_call(op, arguments)[0], catalog, no_fold)
    elif words:
        raise BadInput(f"{name} states its own shapes, so it takes no arguments here")
    else:
        prepared = prepare(Path(name), catalog, no_fold)
    if explain and not as_json:
        for line in prepared.explanation():
            say(line, stream=sys.stderr)
    text = lowering.lower(prepared.folded, to).text.rstrip("\n")
    if output:
        with replacing(output) as stream:
            stream.write(f"{text}\n".encode())
    if as_json:
        folds = [str(change) for change in prepared.changes]
        print_json(
            {"dialect": to, "steps": len(prepared.folded.steps), "folds": folds, "module": text}
        )
    elif not output:
        say(text)
