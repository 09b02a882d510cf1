"""Functions that are named as FILE.py:FUNCTION, and examples that are written as words."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opforge.core.errors import BadInput, did_you_mean
from opforge.core.schema import Kind, Param
from opforge.core.spelling import option
from opforge.core.system.memory import check_fits
from opforge.core.system.user_code import describe_error, run_file
from opforge.core.tensor_files import TensorFile, load_tensor

from ..adapters.function import locate
from ..adapters.numpy_tensors import NumpyTensors
from ..adapters.torch_calls import as_torch
from ..arguments import values
from ..arguments.calls import words_of
from ..arguments.tensors import RandomTensor, read_tensor
from ..cases.contents import random_array
from .examples import Example
from .sides import Side

_ANY_TENSOR = Param("", Kind.TENSOR, "Any")
_NUMBER_NAMES = (
    r"[dkmnp]|(n|num)_?(el|of|rows|cols|_).*|.*(axis|dim|size|len|length|count|cols|rows|eps)"
)
Loader = Callable[[Path], ModuleType]


def load_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for what it imports once it is called
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return run_file(path)
    except (Exception, SystemExit) as error:
        words = describe_error(error, path, in_one_line=True)
        raise BadInput(f"cannot load {path.name}: {words}") from error


def attribute(module: ModuleType, name: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        file = Path(str(module.__file__)).name
        raise BadInput(f"{file} has no function '{name}'{did_you_mean(name, known)}")
    return found


def _function_in(path: Path, name: str, load: Loader = load_file) -> Any:
    return attribute(load(path), name)


def side_named(word: str, role: str, load: Loader) -> Side:
    path, name = locate(word, "impl" if role == "kernel" else "against")
    source = f"{role} = runpy.run_path({str(path)!r})[{name!r}]"
    return Side(
        _function_in(path, name, load), role, source, functools.partial(_function_in, path, name)
    )


def example_of(
    text: str, kind: NumpyTensors, rng: np.random.Generator, parameters: Sequence[inspect.Parameter]
) -> Example:
    example, words = Example(), words_of(text) or []
    for position, word in enumerate(words):
        keyword = re.fullmatch(r"([A-Za-z_]\w*)=(.+)", word)
        parameter = parameters[position] if position < len(parameters) else None
        if word.isdecimal() and _is_vector(word, words, parameter):
            word = f"f32:{word}"
        try:
            value = _value(keyword[2] if keyword else word, kind, rng)
        except values.Misread as cause:
            raise BadInput(
                f"{option('examples', '--example')} has {values.quoted(word)}: {cause}"
            ) from None
        if keyword:
            example.kwargs[keyword[1]] = value
        else:
            example.args += (value,)
    return example


def _is_vector(word: str, words: Sequence[str], parameter: inspect.Parameter | None) -> bool:
    """There are no types to say what a bare `512` is. It is a vector if the call would otherwise
    have no tensor, or if it is another tensor's size and its parameter does not look like one."""
    if parameter:
        has_number = parameter.annotation in (int, float, "int", "float")
        has_number |= isinstance(parameter.default, int | float)
        if has_number or re.fullmatch(_NUMBER_NAMES, parameter.name.lower()):
            return False
    shapes = [each for each in words if re.search(r"\d[xX]\d|[:@]", each)]
    return not shapes or any(word in re.split(r"[:xX<=]", each) for each in shapes if int(word) > 4)


def _value(word: str, kind: NumpyTensors, rng: np.random.Generator) -> Any:
    if values.is_none(word):
        return None
    if values.is_number(word) or word.lower() in ("true", "false"):
        return values.read_scalar(word)
    if values.is_bracketed(word) or ("," in word and not re.search(r"[@[]", word)):
        return [_value(item, kind, rng) for item in values.list_items(word)]
    if re.fullmatch(r"[A-Za-z_][\w-]*", word):
        try:
            dtype = values.read_dtype(word)
        except values.Misread:
            return word
        return as_torch(sys.modules["torch"], dtype) if kind.name == "torch" else dtype
    word, _, high = word.partition("<")
    tensor = read_tensor(word, _ANY_TENSOR)
    if isinstance(tensor, RandomTensor):
        check_fits(tensor.nbytes, word)
        if not high:
            return kind.tensor(random_array(rng, tensor.shape, tensor.dtype))
        if (
            tensor.dtype.kind not in "iu"
            or not 0 < values.read_int(high) <= np.iinfo(tensor.dtype).max + 1
        ):
            raise values.Misread("< gives the end of an integer tensor's range, as in 'i64:8<100'")
        return kind.tensor(np.asarray(rng.integers(0, int(high), tensor.shape, tensor.dtype)))
    if isinstance(tensor, TensorFile):
        return kind.tensor(np.asarray(load_tensor(tensor)))
    return kind.tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
