"""`lower`: a program, or one call, as MLIR."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from opforge.checker.arguments.calls import Args, call_of
from opforge.checker.arguments.programs import (
    Prepared,
    PreparedFlow,
    open_model,
    open_with_inputs,
    prepare,
)
from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.errors import BadInput, did_you_mean
from opforge.core.flow import Flow
from opforge.core.graph import Graph, program_of_call
from opforge.core.spelling import option
from opforge.core.system.atomic import replacing
from opforge.core.tensor import Tensor
from opforge.core.tensor_files import check_target, save_tensors
from opforge.runner.backends import mlir
from opforge.runner.backends.mlir.tools import flatbuffer
from opforge.runner.catalog import Catalog
from opforge.runner.frontends.pt2 import is_model

from . import parameters
from .observer import SILENT, Observer
from .parameters import PathLike

_FLATBUFFER = ".tosa"


@dataclass(frozen=True)
class Levels:
    """An int8 parameter or result that stands for the floats `(level - zero_point) * scale`."""

    role: str  # "input" or "result"
    position: int  # among the module's parameters, or its results
    name: str
    scale: float
    zero_point: int

    def __str__(self) -> str:
        grid = f"scale {np.float32(self.scale)!s} and zero point {self.zero_point}"
        return f"{self.role} {self.position} ({self.name}) is int8, with {grid}"


@dataclass(frozen=True)
class Module:
    """`str` of it is its text."""

    dialect: str
    steps: int  # that remain after folding
    folds: list[str]
    weights: dict[str, Array] = field(repr=False)  # those kept out of the text, by name
    text: str = field(repr=False)
    levels: list[Levels] = field(default_factory=list)  # what `integer_io` changed
    # The least and the most that each of these inputs may hold, for its arithmetic to fit int32.
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)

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
    integer_io: bool = False,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    fold: bool = True,
    seed: int = 0,
    observer: Observer = SILENT,
) -> Module:
    """Lowers a program, a model or one call to "tosa" or "stablehlo". It needs no MLIR tool.

    `subject` and `args` are as for `run`. The text is written to `output`, if given. With
    `weights`, a model's weights become parameters, and are saved in that .safetensors or .npz file.

    With `integer_io`, a statically quantized model takes and gives int8 levels in TOSA, as an NPU
    needs. An `output` that ends in .tosa gets TOSA's binary form, which does need tosa-tools.

    TOSA has no int64. `ranges` gives the least and the most that integer inputs hold, by name, so
    that their arithmetic can be proved to fit int32.
    """
    parameters.require_among("to", to, mlir.DIALECTS)
    parameters.require_integer("seed", seed, 0)
    file = parameters.path_or_none("output", output)
    if apart := parameters.path_or_none("weights", weights):
        check_target(apart)
    if apart and file and apart.resolve() == file.resolve():
        raise BadInput(f"{option('weights')} and {option('output')} are both {file}")
    is_binary = file is not None and file.suffix == _FLATBUFFER
    if to != "tosa" and (integer_io or is_binary):
        raise BadInput(f"{_integer_io() if integer_io else file} is for TOSA, not for {to}")
    if to != "tosa" and ranges:
        raise BadInput(f"{_ranges()} is for TOSA, not for {to}, which has int64")
    prepared: Prepared | PreparedFlow
    if not (path := parameters.program_path(subject)):
        op, arguments = call_of(catalog, parameters.text_of("subject", subject), args, seed)
        op.plan(arguments)
        prepared = prepare(program_of_call(op, arguments)[0], catalog, not fold)
    elif args is None and is_model(path):
        prepared = open_model(path, catalog, not fold, seed, observer.note)
    elif args is None:
        prepared = prepare(path, catalog, not fold, seed)
    elif is_model(path):
        prepared, _ = open_with_inputs(path, catalog, args, not fold, seed, observer.note)
    else:
        raise BadInput(f"{subject} states its own shapes, so it takes no arguments here")
    observer.starting("", path is None, prepared.explanation())
    program = prepared.folded if isinstance(prepared, Prepared) else prepared.flow
    lowered = mlir.lower(
        program,
        to,
        weights_apart=apart is not None,
        integer_io=integer_io,
        ranges=_by_input(program, ranges or {}),
        is_model=path is not None and is_model(path),
        folds=fold and isinstance(program, Flow),
    )
    levels = _levels_of(lowered)
    if integer_io and not levels:
        raise BadInput(
            f"{_integer_io()} needs a statically quantized model, but {program.name} "
            "neither quantizes an input nor dequantizes a result with one fixed scale"
        )
    asked = {port.tensor.name: port.bounds for port in lowered.parameters if port.bounds}
    bounds = (f"input {name} must be from {low} to {high}" for name, (low, high) in asked.items())
    for note in (*map(str, levels), *bounds, *_float_notes(lowered, integer_io)):
        observer.note(note)
    # The module takes its place only if the weights could be saved too.
    with replacing(file) if file else contextlib.nullcontext() as stream:
        if stream:
            stream.write(flatbuffer(lowered.text) if is_binary else lowered.text.encode())
        if apart:
            save_tensors(apart, lowered.weights)
    if isinstance(prepared, Prepared):
        steps, folds = len(prepared.folded.steps), [str(change) for change in prepared.changes]
    else:
        steps, folds = len(prepared.listed.steps), []
    return Module(to, steps, folds, lowered.weights, lowered.text, levels, asked)


def _ranges() -> str:
    return option("ranges", "--range")


def _by_input(
    program: Graph | Flow, ranges: Mapping[str, tuple[int, int]]
) -> dict[Tensor, tuple[int, int]]:
    if not isinstance(ranges, Mapping):
        raise BadInput(f"{_ranges()} must be a dict, such as {{'ids': (0, 1000)}}")
    inputs, found = {tensor.name: tensor for tensor in program.inputs}, {}
    for name, pair in ranges.items():
        if name not in inputs:
            hint = did_you_mean(str(name), inputs) or f"; it has {', '.join(inputs) or 'none'}"
            raise BadInput(f"{_ranges()}: {program.name} has no input '{name}'{hint}")
        if (dtype := inputs[name].dtype) not in dtypes.INTEGERS:
            raise BadInput(f"{_ranges()}: {name} is {dtype}, but must hold integers")
        least, most = dtypes.integer_range("int32" if dtype == "int64" else dtype)
        match pair:
            case (int() | np.integer() as low, int() | np.integer() as high) if (
                least <= low <= high <= most
            ):
                found[inputs[name]] = int(low), int(high)
            case _:
                wanted = f"two integers in order, from {least} to {most}"
                raise BadInput(f"{_ranges()}: that of {name} is {pair!r}, but must be {wanted}")
    return found


def _integer_io() -> str:
    return option("integer_io", "--integer-io")


def _levels_of(lowered: mlir.Lowered) -> list[Levels]:
    return [
        Levels(role, position, port.tensor.name or "out", *port.grid)
        for role, ports in (("input", lowered.parameters), ("result", lowered.results))
        for position, port in enumerate(ports)
        if port.grid
    ]


def _float_notes(lowered: mlir.Lowered, integer_io: bool) -> list[str]:
    """What would stop a compiler for an NPU that has no floats."""
    if not integer_io:
        ports = (*lowered.parameters, *lowered.results)
        has_floats = lowered.has_levels and any(dtypes.is_float(port.dtype) for port in ports)
        advice = f"for an NPU without floats, give {_integer_io()}"
        return [
            f"the quantized steps are integer ops, but the signature has floats; {advice}"
        ] * has_floats
    if not (steps := lowered.in_float):
        return []
    counts = Counter(step.op.schema.short_name for step in steps)
    listed = ", ".join(f"{count} {name}" for name, count in counts.items())
    return [f"some steps stay in float, which an NPU such as the Ethos-U cannot run: {listed}"]
