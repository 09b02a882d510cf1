"""`opforge lower`: a program, or one call, as MLIR."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opforge.core.errors import BadInput

from .options import (
    Explain,
    Json,
    NoFold,
    Registry,
    Seed,
    Subject,
    complete_words,
    open_ops,
)
from .output import Terminal, print_json, say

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
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the module here. A .tosa file gets TOSA's binary form, by tosa-tools.",
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Save a model's weights in this .safetensors or .npz file, as parameters. "
            "By default they are in the module.",
        ),
    ] = None,
    integer_io: Annotated[
        bool,
        typer.Option(
            "--integer-io",
            help="Have a statically quantized model take and give int8 levels in TOSA, as an NPU "
            "needs, and print their scales and zero points.",
        ),
    ] = False,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range",
            metavar="INPUT=LOW:HIGH",
            help="The least and the most that an integer input holds, so that TOSA can compute "
            "with it in int32. Repeat it for each input.",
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
      opforge lower int8.pt2 --to tosa --integer-io -o model.tosa
    """
    module = open_ops(registry).lower(
        name,
        shlex.join(words) if words else None,
        to=to,
        output=output,
        weights=weights,
        integer_io=integer_io,
        ranges=dict(map(_read_range, ranges or [])),
        fold=not no_fold,
        seed=seed,
        observer=_Explaining() if explain and not as_json else Terminal(),
    )
    text = module.text
    if not output and len(text) > _MOST_FOR_A_TERMINAL and sys.stdout.isatty():
        raise BadInput(f"the module has {len(text) >> 20} MB of text; give -o FILE, or redirect it")
    if as_json:
        fields = {"dialect": to, "steps": module.steps, "folds": module.folds}
        fields |= {"levels": list(map(asdict, module.levels)), "ranges": module.ranges}
        print_json({**fields, "weights": list(module.weights), "module": text.rstrip("\n")})
    elif not output:
        print(text, end="", flush=True)


def _read_range(text: str) -> tuple[str, tuple[int, int]]:
    if not (found := re.fullmatch(r"(\w+)=(-?[0-9]{1,20}):(-?[0-9]{1,20})", text)):
        raise BadInput(f"--range takes INPUT=LOW:HIGH, such as ids=0:1000, but got {text!r}")
    return found[1], (int(found[2]), int(found[3]))


class _Explaining(Terminal):
    def starting(self, command: str, is_call: bool, explanation: Sequence[str]) -> None:
        for line in explanation:
            say(line, stream=sys.stderr)
