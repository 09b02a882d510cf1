"""`opforge lower`: a program, or one call, as MLIR."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from opforge.core.errors import BadInput, did_you_mean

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

_MOST_FOR_A_TERMINAL = 1 << 24


def _complete_dialect(incomplete: str) -> list[str]:
    from opforge.runner.backends.mlir import DIALECTS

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
            metavar="ARGS",
            help="An op's arguments, or a model's inputs, as for `run`.",
            autocompletion=complete_words,
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the module here.")
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Save a model's weights in this .safetensors or .npz file, as parameters. "
            "By default they are in the module.",
        ),
    ] = None,
    explain: Explain = False,
    no_fold: NoFold = False,
    seed: Seed = 0,
    registry: Registry = None,
    as_json: Json = False,
) -> None:
    """Fold a program, a model or one call, and print it as MLIR. It needs no MLIR tool.

    \b
      opforge lower block.ops --to tosa --explain
      opforge lower _softmax 4x10 -1 false --to stablehlo
      opforge lower model.pt2 --to tosa -o model.mlir
    """
    from opforge.checker.arguments.calls import read_call
    from opforge.core.graph import program_of_call
    from opforge.core.system.atomic import replacing
    from opforge.core.tensor_files import check_target, save_tensors
    from opforge.runner.backends import mlir as lowering
    from opforge.runner.frontends.pt2 import is_model

    from .programs import prepare, prepare_with_inputs

    if to not in lowering.DIALECTS:
        hint = did_you_mean(to.lower(), lowering.DIALECTS)
        raise BadInput(f"--to is '{to}', but must be {' or '.join(lowering.DIALECTS)}{hint}")
    if weights:
        check_target(weights)
    if weights and output and weights.resolve() == output.resolve():
        raise BadInput(f"--weights and --output are both {output}")
    catalog = open_catalog(registry)
    if not is_program(name):
        op, arguments = read_call(catalog, name, words or [], seed)
        op.plan(arguments)
        prepared = prepare(program_of_call(op, arguments)[0], catalog, no_fold)
    elif words and is_model(Path(name)):
        prepared, _ = prepare_with_inputs(Path(name), catalog, words, no_fold, seed)
    elif words:
        raise BadInput(f"{name} states its own shapes, so it takes no arguments here")
    else:
        prepared = prepare(Path(name), catalog, no_fold, seed)
    if explain and not as_json:
        for line in prepared.explanation():
            say(line, stream=sys.stderr)
    lowered = lowering.lower(prepared.folded, to, weights_apart=weights is not None)
    text = lowered.text
    if not output and len(text) > _MOST_FOR_A_TERMINAL and sys.stdout.isatty():
        raise BadInput(f"the module has {len(text) >> 20} MB of text; give -o FILE, or redirect it")
    # The module takes its place only if the weights could be saved too.
    with replacing(output) if output else contextlib.nullcontext() as stream:
        if stream:
            stream.write(text.encode())
        if weights:
            save_tensors(weights, lowered.weights)
    if as_json:
        folds = [str(change) for change in prepared.changes]
        fields = {"dialect": to, "steps": len(prepared.folded.steps), "folds": folds}
        print_json({**fields, "weights": list(lowered.weights), "module": text.rstrip("\n")})
    elif not output:
        print(text, end="", flush=True)
