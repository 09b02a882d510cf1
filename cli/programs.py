"""Programs on the command line: reading and folding one, and its inputs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..generator import dtypes
from ..generator.errors import OpError, did_you_mean
from ..generator.schema import Kind, Param
from ..generator.tensor import Tensor
from ..runner.arrays import Array, describe
from ..runner.checking.programs import random_input
from ..runner.memory import check_fits
from ..runner.programs.fold import Change, fold
from ..runner.programs.model import Program
from ..runner.programs.parse import read_program
from ..runner.tensor_files import TensorFile, load_tensor, tensor_names
from .word_tensors import RandomTensor, read_tensor
from .word_values import Misread, quoted

if TYPE_CHECKING:
    from ..runner.catalog import Catalog


@dataclass(frozen=True)
class Prepared:
    written: Program  # as it stands in the file
    folded: Program
    changes: list[Change]

    def explanation(self) -> list[str]:
        before, after = len(self.written.steps), len(self.folded.steps)
        summary = f"{after} of {before} steps remain" if self.changes else "nothing was folded"
        return [*map(str, self.changes), summary]


def prepare(program: Program | Path, catalog: Catalog, no_fold: bool, seed: int = 0) -> Prepared:
    if isinstance(program, Path):
        program = read_program(program, catalog, seed)
    return Prepared(program, *((program, []) if no_fold else fold(program, catalog)))


def read_inputs(program: Program, words: Sequence[str], seed: int) -> list[Array]:
    """An input with no word gets seeded random data. One archive may hold them all, by name."""
    size = sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in program.inputs)
    check_fits(size, f"{program.name}: its input")
    drawn = random_input(program, np.random.default_rng(seed))
    given = _assign(program, [word.strip() for word in words])
    return [
        _read_input(program, tensor, given[tensor.name], array) if tensor.name in given else array
        for tensor, array in zip(program.inputs, drawn, strict=True)
    ]


def _assign(program: Program, words: list[str]) -> dict[str, str]:
    names = [tensor.name for tensor in program.inputs]
    if len(words) == 1 and "=" not in words[0] and (file := TensorFile.named(words[0])):
        stored = tensor_names(file.path) if file.is_archive and file.name is None else []
        if names and set(names) <= set(stored):
            return {name: f"{words[0]}:{name}" for name in names}
    given: dict[str, str] = {}
    positions = iter(names)
    for word in words:
        named = re.fullmatch(r"([^\W\d]\w*)=(.*)", word, re.DOTALL)
        name = named[1] if named else next(positions, None)
        if name is None:
            listed = ", ".join(names) or "none"
            raise OpError(f"{program.name}: {quoted(word)} is one input too many; it has {listed}")
        if name not in names:
            raise OpError(f"{program.name}: there is no input '{name}'{did_you_mean(name, names)}")
        if name in given:
            raise OpError(f"{program.name}: {name} is given twice")
        given[name] = named[2] if named else word
    return given


def _read_input(program: Program, tensor: Tensor, word: str, drawn: Array) -> Array:
    try:
        read = read_tensor(word, Param(tensor.name, Kind.TENSOR, "", dtypes=(tensor.dtype,)))
    except Misread as cause:
        problem = f"cannot read {tensor.name} from {quoted(word)}: {cause}"
        raise OpError(f"{program.name}: {problem}") from None
    if isinstance(read, TensorFile):
        array = load_tensor(read)
    elif isinstance(read, RandomTensor):
        array = read.hollow()
    else:
        array = read if isinstance(read, np.ndarray) else np.array(read).astype(drawn.dtype)
    if describe(array) != str(tensor):
        raise OpError(f"{program.name}: {tensor.name} is {describe(array)}, but must be {tensor}")
    return drawn if isinstance(read, RandomTensor) else array
