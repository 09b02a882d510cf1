"""Reads and folds a program, and reads its inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import NUMPY_DTYPES, Array, describe
from opforge.core.binding import as_array
from opforge.core.errors import OpError, did_you_mean
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.core.schema import Kind, Param
from opforge.core.spelling import counted
from opforge.core.system.memory import check_fits
from opforge.core.tensor_files import TensorFile, load_tensor, tensor_names
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.passes.fold import Change, fold
from opforge.runner.runnable import must_be_named

from ..verdict.model.results import random_input
from .calls import Args, words_of
from .tensors import RandomTensor, read_tensor
from .values import Misread, quoted

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog
    from opforge.runner.frontends.pt2.model import Specialised

Note = Callable[[str], None]


@dataclass(frozen=True)
class Prepared:
    written: Graph  # as it stands in the file
    folded: Graph
    changes: list[Change]
    is_plain: bool = False  # each step is to run as it stands
    result_names: Sequence[str] = ()  # of a model
    state_names: Sequence[str] = ()

    def explanation(self) -> list[str]:
        before, after = len(self.written.steps), len(self.folded.steps)
        summary = f"{after} of {before} steps remain" if self.changes else "nothing was folded"
        return [*map(str, self.changes), summary]


@dataclass(frozen=True)
class PreparedFlow:
    """A model with control flow, or with sizes from data. Its runner folds each part."""

    flow: Flow
    listed: Graph  # all of its steps, which cannot be run like this
    is_plain: bool
    result_names: Sequence[str]
    state_names: Sequence[str]

    def explanation(self) -> list[str]:
        rest = self.flow.first_rest()
        lines = [f"it has {counted(len(self.flow.body.graphs()), 'straight-line part')}"]
        return [*lines, f"{rest.cause}, so the rest is prepared during the run"] if rest else lines


def _unsaid(note: str) -> None:
    pass


def open_model(
    path: Path, catalog: Catalog, no_fold: bool, seed: int, note: Note
) -> Prepared | PreparedFlow:
    """With the shapes of its example inputs."""
    from opforge.runner.frontends.pt2.model import Model

    model = Model(path, catalog, seed)
    for merged in model.merged:  # there are no inputs to compare
        note(str(merged))
    return _prepared(model.program(), catalog, no_fold)


def _prepared(found: Specialised, catalog: Catalog, no_fold: bool) -> Prepared | PreparedFlow:
    results, state = found.result_names, [*found.state]
    if isinstance(found.body, Flow):
        return PreparedFlow(found.body, found.listed, no_fold, results, state)
    return replace(prepare(found.body, catalog, no_fold), result_names=results, state_names=state)


def prepare(program: Graph | Path, catalog: Catalog, no_fold: bool, seed: int = 0) -> Prepared:
    """A path is that of a `.ops` file."""
    if isinstance(program, Path):
        program = read_program(program, catalog, seed)
    return Prepared(program, *((program, []) if no_fold else fold(program, catalog)), no_fold)


def prepare_with_inputs(
    path: Path, catalog: Catalog, args: Args | None, no_fold: bool, seed: int, note: Note = _unsaid
) -> tuple[Prepared, list[Array]]:
    """`open_with_inputs`, which raises Unsupported unless it is straight-line."""
    prepared, inputs = open_with_inputs(path, catalog, args, no_fold, seed, note)
    if isinstance(prepared, PreparedFlow):
        raise prepared.flow.refusal()
    return prepared, inputs


def open_with_inputs(
    path: Path, catalog: Catalog, args: Args | None, no_fold: bool, seed: int, note: Note = _unsaid
) -> tuple[Prepared | PreparedFlow, list[Array]]:
    """A model gets the shapes that `args` give."""
    if not is_model(path):
        prepared = prepare(path, catalog, no_fold, seed)
        return prepared, read_inputs(prepared.written, args, seed)
    from opforge.runner.frontends.pt2.model import Model

    from .models import specialise

    specialised, inputs = specialise(Model(path, catalog, seed), args, seed, note)
    return _prepared(specialised, catalog, no_fold), inputs


def read_inputs(program: Graph, args: Args | None, seed: int) -> list[Array]:
    """An input with no word gets seeded random data. One archive may hold them all, by name."""
    arrays = drawn_inputs(program, seed)
    given = assign(program.name, [tensor.name for tensor in program.inputs], args)
    for number, tensor in enumerate(program.inputs):
        if tensor.name in given:
            array, is_random = read_input(
                program.name, tensor.name, tensor.dtype, given[tensor.name]
            )
            if describe(array) != str(tensor):
                cause = f"{tensor.name} is {describe(array)}, but must be {tensor}"
                raise OpError(f"{program.name}: {cause}")
            arrays[number] = arrays[number] if is_random else array
    return arrays


def drawn_inputs(program: Graph, seed: int) -> list[Array]:
    size = sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in program.inputs)
    check_fits(size, f"{program.name}: its input")
    arrays = random_input(program, np.random.default_rng(seed))
    # What an assertion wants of integers is not known; zeros and ones have the best chance.
    for tensor in program.asserted_inputs():
        if tensor.dtype in dtypes.INTEGERS:
            arrays[program.inputs.index(tensor)] &= 1
    return arrays


def assign(
    title: str, names: Sequence[str], args: Args | None, named_only: Sequence[str] = ()
) -> dict[str, Any]:
    """Each input's word or value."""
    given: dict[str, Any] = {}
    positions = iter(names)
    for named, value in _named(args, names):
        name = named or next(positions, None)
        if name is None:
            extra = quoted(value) if isinstance(value, str) else "the last"
            raise OpError(
                f"{title}: {extra} is one input too many; it has {', '.join(names) or 'none'}"
            )
        if name not in names:
            raise OpError(f"{title}: there is no input '{name}'{did_you_mean(name, names)}")
        if not named and name in named_only:
            raise must_be_named(title, named_only)
        if name in given:
            raise OpError(f"{title}: {name} is given twice")
        given[name] = value
    return given


def _named(args: Args | None, names: Sequence[str]) -> list[tuple[str | None, Any]]:
    """Each word or value, after its name if it was given one."""
    if isinstance(args, Mapping):
        return [(str(name), value) for name, value in args.items()]
    if (words := words_of(args)) is None:
        return [(None, value) for value in args or ()]
    words = [word.strip() for word in words]
    if len(words) == 1 and "=" not in words[0] and (file := TensorFile.named(words[0])):
        stored = tensor_names(file.path) if file.is_archive and file.name is None else []
        if names and set(names) <= set(stored):
            return [(name, f"{words[0]}:{name}") for name in names]
    matches = [(re.fullmatch(r"([^\W\d]\w*)=(.*)", word, re.DOTALL), word) for word in words]
    return [(named[1], named[2]) if named else (None, word) for named, word in matches]


def read_input(title: str, name: str, dtype: str, word: object) -> tuple[Array, bool]:
    """And whether the word asks for random data, in which case the array has only a shape."""
    if not isinstance(word, str):
        return np.array(as_array(title, name, word, mutable=False), order="C"), False
    try:
        read = read_tensor(word, Param(name, Kind.TENSOR, "", dtypes=(dtype,)))
    except Misread as cause:
        raise OpError(f"{title}: cannot read {name} from {quoted(word)}: {cause}") from None
    if isinstance(read, RandomTensor):
        return read.hollow(), True
    if isinstance(read, TensorFile):
        return load_tensor(read), False
    if isinstance(read, np.ndarray):
        return read, False
    return np.array(read).astype(NUMPY_DTYPES[dtype]), False
