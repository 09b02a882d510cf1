"""From the words of a command line to a call. docs/commands.md lists the forms."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import dtypes
from opforge.core.binding import Arguments, bind
from opforge.core.errors import BadInput, OpError, Unsupported, did_you_mean
from opforge.core.schema import REQUIRED, Kind, Param, Schema
from opforge.core.system.memory import check_fits
from opforge.core.tensor_files import TensorFile, load_tensor
from opforge.runner.catalog import is_exact

from ..cases.contents import random_array
from . import values
from .spelling import example_words
from .tensors import RandomTensor, read_tensor, read_tensors
from .values import Misread, quoted

if TYPE_CHECKING:
    from opforge.core.op import OpDef
    from opforge.core.tensor import Tensor
    from opforge.runner.catalog import Catalog

Args = str | Sequence[Any] | Mapping[str, Any]  # words as a shell takes them, or the values

QUICK_TO_DRAW = 1 << 24  # bytes
COPIES_TO_CHECK = 3  # of the arguments and results, at least: ours, guarded, and the reference's

_READERS: dict[Kind, Callable[[str, Param], object]] = {
    Kind.BOOL: lambda word, _: values.read_bool(word),
    Kind.INT: lambda word, _: values.read_int(word),
    Kind.FLOAT: lambda word, _: values.read_float(word),
    Kind.SCALAR: lambda word, _: values.read_scalar(word),
    Kind.DTYPE: lambda word, _: values.read_dtype(word),
    Kind.INTS: lambda word, param: (values.read_bools if param.truths else values.read_ints)(word),
    Kind.FLOATS: lambda word, _: values.read_floats(word),
    Kind.STR: values.read_choice,
    Kind.TENSOR: read_tensor,
    Kind.TENSORS: read_tensors,
}


@dataclass(frozen=True)
class _Reading:
    """What the words mean to one overload."""

    op: OpDef
    values: dict[str, Any]
    numbers_as_tensors: int


def words_of(args: Args | None) -> list[str] | None:
    """None if they are values."""
    if isinstance(args, list | tuple | Mapping):
        return None
    if not isinstance(args, str | None):
        wanted = "a list or a dict of values, or text such as '2x3 dim=1'"
        raise BadInput(f"args must be {wanted}, not {type(args).__name__}")
    try:
        return shlex.split(args or "")
    except ValueError as error:
        raise BadInput(f"cannot read args {quoted(args or '')}: {str(error).lower()}") from None


def call_of(
    catalog: Catalog, name: str, args: Args | None, seed: int, copies: int = 0
) -> tuple[OpDef, Arguments]:
    if (words := words_of(args)) is not None:
        return read_call(catalog, name, words, seed, copies)
    positional, named = ((), args) if isinstance(args, Mapping) else (args or (), {})
    op, arguments = catalog.resolve(name, positional, named)
    left_out = [p for p in op.schema.params[len(positional) :] if p.name not in named]
    return op, arguments | {param.name: seed % 2**63 for param in left_out if param.is_seed}


def read_call(
    catalog: Catalog, name: str, words: Sequence[str], seed: int, copies: int = 0
) -> tuple[OpDef, Arguments]:
    """The overload that the words fit, and its arguments. No words means a generated call.

    If the call will be run, memory must hold `copies` of its arguments and results.
    """
    overloads = catalog.overloads(name)
    if not words:
        words = example_words(overloads[0], seed)
        overloads = overloads[:1]
    reading = _choose(name, overloads, [_unquoted(word) for word in words])
    for param in reading.op.schema.params:
        if param.is_seed and reading.values.get(param.name) is None:
            reading.values[param.name] = seed % 2**63
    return reading.op, _make_arguments(reading, np.random.default_rng(seed), copies)


def _unquoted(word: str) -> str:
    """Takes off the quotes of `spell_call`, where no shell has done so."""
    word = word.strip()
    if len(word) > 1 and word[0] == word[-1] == "'":
        return word[1:-1].replace("'\"'\"'", "'")
    return word


def _choose(name: str, overloads: list[OpDef], words: list[str]) -> _Reading:
    readings, causes = [], {}
    for op in overloads:
        try:
            readings.append(_read(op, words))
        except Misread as cause:
            causes[op.schema] = str(cause)
    if not readings:
        if len(set(causes.values())) == 1:
            shown = overloads[0].schema.short_name if len(overloads) == 1 else name
            usage = "".join(f"\n  {schema}" for schema in causes)
            raise OpError(f"{shown}: {next(iter(causes.values()))}{usage}")
        reasons = "".join(f"\n  {schema}\n    {cause}" for schema, cause in causes.items())
        raise OpError(f"{name}: the arguments fit none of its overloads{reasons}")

    # A plain number prefers a Scalar parameter to the size of a 1-D tensor.
    fewest = min(reading.numbers_as_tensors for reading in readings)
    best = [reading for reading in readings if reading.numbers_as_tensors == fewest]
    exact = [each for each in best if is_exact(each.op, name)]
    if len(exact or best) > 1:
        candidates = "".join(f"\n  {reading.op.schema}" for reading in best)
        raise OpError(f"{name}: the arguments fit several ops; name one of them{candidates}")
    return (exact or best)[0]


def _read(op: OpDef, words: list[str]) -> _Reading:
    params = op.schema.params
    read, numbers = {}, 0
    for param, word in _assign(op.schema, words):
        read[param.name] = _read_word(word, param)
        numbers += param.kind in (Kind.TENSOR, Kind.TENSORS) and word.isdigit()
    required = [p.name for p in params if p.default is REQUIRED and not p.is_seed]
    if missing := [name for name in required if name not in read]:
        raise Misread(f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} missing")
    # In the schema's order, so that a seed gives the same data however the words are ordered.
    return _Reading(op, {p.name: read[p.name] for p in params if p.name in read}, numbers)


def _assign(schema: Schema, words: list[str]) -> Iterator[tuple[Param, str]]:
    """Pairs words with parameters as Python would, but named words may come anywhere."""
    positional = [param for param in schema.params if not param.keyword_only]
    remaining = iter(positional)
    given: dict[Param, str] = {}
    for word in words:
        if named := re.fullmatch(r"([^\W\d]\w*)=(.*)", word, re.DOTALL):
            param, word = schema.param(named[1]), named[2].strip()
            if param is None:
                advice = did_you_mean(named[1], [param.name for param in schema.params])
                raise Misread(f"there is no argument named {quoted(named[1])}{advice}")
        elif (param := next(remaining, None)) is None:
            keywords = [param.name for param in schema.params if param.keyword_only]
            advice = f"; give {', '.join(keywords)} as name=value" if keywords else ""
            raise Misread(f"{quoted(word)} is one argument too many{advice}")
        if param in given:
            raise Misread(f"{param.name} is given twice: {quoted(given[param])} and {quoted(word)}")
        given[param] = word
        yield param, word


def _read_word(word: str, param: Param) -> object:
    try:
        if values.is_none(word) and param.optional and word not in param.choices:
            return None
        if values.is_none(word) and param.kind is not Kind.STR:
            raise Misread("it is not optional")
        if not word and param.kind is not Kind.STR:
            raise Misread("the word is empty; an empty list is '[]'")
        return _READERS[param.kind](word, param)
    except Misread as cause:
        raise Misread(f"cannot read {param.name} from {quoted(word)}: {cause}") from None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _replaced(given: dict[str, Any], kind: type, make: Callable[[Any], object]) -> dict[str, Any]:
    def replace(value: Any) -> object:
        if isinstance(value, list):
            return [replace(item) for item in value]
        return make(value) if isinstance(value, kind) else value

    return {name: replace(value) for name, value in given.items()}


def _refuse_before_drawing(op: OpDef, given: dict[str, Any], copies: int) -> None:
    """Drawing a large tensor or compiling takes seconds, so first see that the call will fit."""
    everything = [item for value in given.values() for item in _items(value)]
    to_draw = sum(item.nbytes for item in everything if isinstance(item, RandomTensor))
    what = f"{op.schema.short_name}: the call"
    check_fits(to_draw, what)
    results: Sequence[Tensor] = []
    # The backend can refuse a small call itself, and with the data in hand.
    with contextlib.suppress(*(OpError, Unsupported) if to_draw < QUICK_TO_DRAW else ()):
        hollow = bind(op.schema, (), _replaced(given, RandomTensor, RandomTensor.hollow))
        if not op.schema.shapes_read_data:
            results = op.plan(hollow, has_data=False).outputs
    size = to_draw + sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in results)
    check_fits(size * min(copies, 1), what)
    check_fits(size * copies, f"{op.schema.short_name}: checking the call")


def _make_arguments(reading: _Reading, rng: np.random.Generator, copies: int) -> Arguments:
    given = _replaced(reading.values, TensorFile, load_tensor)
    _refuse_before_drawing(reading.op, given, copies)
    given = _replaced(given, RandomTensor, lambda word: random_array(rng, word.shape, word.dtype))
    arguments = bind(reading.op.schema, (), given)
    # Only random integers may be redrawn: what the user typed or stored stays as it is.
    drawn = [
        name
        for name, value in reading.values.items()
        if (tensors := [item for item in _items(value) if item is not None])
        and all(isinstance(item, RandomTensor) and item.dtype.kind in "iu" for item in tensors)
    ]
    if drawn:
        _fit(reading.op, arguments, drawn, rng)
    return arguments


def _fit(op: OpDef, arguments: Arguments, drawn: list[str], rng: np.random.Generator) -> None:
    """Bounds are enough for indices. Offsets and the like must be searched for."""
    from ..cases.indices import solve_indices
    from ..cases.rng import Rng
    from ..cases.valid import fit_indices

    fit_indices(op, arguments, drawn, rng)
    if op.body.rules_read_data:
        try:
            op.plan(arguments)
        except OpError:
            solve_indices(op, arguments, drawn, Rng(rng))
