"""`lower`: a program, or one call, as MLIR."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from opforge.checker.arguments.calls import Args, call_of
from opforge.checker.arguments.programs import prepare, prepare_with_inputs
from opforge.core.arrays import Array
from opforge.core.errors import BadInput
from opforge.core.graph import program_of_call
from opforge.core.spelling import option
from opforge.core.system.atomic import replacing
from opforge.core.tensor_files import check_target, save_tensors
from opforge.runner.backends import mlir
from opforge.runner.catalog import Catalog
from opforge.runner.frontends.pt2 import is_model

from . import parameters
from .observer import SILENT, Observer
from .parameters import PathLike


@dataclass(frozen=True)
class Module:
    """`str` of it is its text."""

    dialect: str
    steps: int  # that remain after folding
    folds: list[str]
    weights: dict[str, Array] = field(repr=False)  # those kept out of the text, by name
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def lower(
    catalog: Catalog,
    /,
    subject: PathLike,
    args: Args | None = None,
    *,
    to: str,
    output: PathLike | None = None,
    weights: PathLike | None = None,
    fold: bool = True,
    seed: int = 0,
    observer: Observer = SILENT,
) -> Module:
    """Lowers a program, a model or one call to "tosa" or "stablehlo". It needs no MLIR tool.

    `subject` and `args` are as for `run`. The text is written to `output`, if given. With
    `weights`, a model's weights become parameters, and are saved in that .safetensors or .npz file.
    """
    parameters.require_among("to", to, mlir.DIALECTS)
    parameters.require_integer("seed", seed, 0)
    file = parameters.path_or_none("output", output)
    if apart := parameters.path_or_none("weights", weights):
        check_target(apart)
    if apart and file and apart.resolve() == file.resolve():
        raise BadInput(f"{option('weights')} and {option('output')} are both {file}")
    if not (path := parameters.program_path(subject)):
        op, arguments = call_of(catalog, parameters.text_of("subject", subject), args, seed)
        op.plan(arguments)
        prepared = prepare(program_of_call(op, arguments)[0], catalog, not fold)
    elif args is None:
        prepared = prepare(path, catalog, not fold, seed, observer.note)
    elif is_model(path):
        prepared, _ = prepare_with_inputs(path, catalog, args, not fold, seed, observer.note)
    else:
        raise BadInput(f"{subject} states its own shapes, so it takes no arguments here")
    observer.starting("", path is None, prepared.explanation())
    lowered = mlir.lower(prepared.folded, to, weights_apart=apart is not None)
    # The module takes its place only if the weights could be saved too.
    with replacing(file) if file else contextlib.nullcontext() as stream:
        if stream:
            stream.write(lowered.text.encode())
        if apart:
            save_tensors(apart, lowered.weights)
    folds = [str(change) for change in prepared.changes]
    return Module(to, len(prepared.folded.steps), folds, lowered.weights, lowered.text)
