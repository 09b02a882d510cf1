"""From a call to the words of a command line, which calls.py reads back."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.binding import Arguments, with_tensors
from opforge.core.errors import OpError
from opforge.core.schema import REQUIRED, Kind, Param

from ..tensors import tensors_in

if TYPE_CHECKING:
    from opforge.core.op import OpDef
    from opforge.runner.catalog import Catalog

MOST_TYPED_IN = 256  # a larger integer tensor is spelled as random data
EXAMPLE_DRAWS, EXAMPLE_CHARACTERS = 40, 80
MOST_UNNAMED = 3  # a call with more required arguments is spelled with their names


def shortest_name(catalog: Catalog, op: OpDef) -> str:
    short = op.schema.short_name
    is_unique = sum(name.partition("::")[2] == short for name in catalog.names) == 1
    return short if is_unique else op.schema.name


def example_words(op: OpDef, seed: int) -> list[str]:
    """The words of a valid call that is short enough to edit."""
    from ..cases.valid import generate_valid

    rng = np.random.default_rng(seed)
    drawn = []
    for _ in range(EXAMPLE_DRAWS):
        drawn.append(generate_valid(op, rng, plain=True))
        if _typing_effort(drawn[-1]) <= EXAMPLE_CHARACTERS:
            break
    seeds = tuple(f"{param.name}=" for param in op.schema.params if param.is_seed)
    shortest = min(drawn, key=_typing_effort)
    words = spell_call(op, shortest, all_values=_minds_signs(op, shortest))
    return [word for word in words if not word.startswith(seeds)]  # --seed stands for them


def _minds_signs(op: OpDef, arguments: Arguments) -> bool:
    """Whether the rules would refuse random floats in place of its only tensor."""

    def negative(param: Param, place: object, value: Any) -> Any:
        is_float = isinstance(value, np.ndarray) and dtypes.is_float(value.dtype.name)
        return np.full_like(value, -1) if is_float else value

    try:
        if len([*tensors_in(list(arguments.values()))]) == 1:
            op.plan(with_tensors(op.schema, arguments, negative))
    except OpError:
        return True
    return False


def _typing_effort(arguments: Arguments) -> int:
    """The characters that it takes to type in every integer tensor."""
    integers = [t for t in tensors_in(list(arguments.values())) if t.dtype.kind in "iu"]
    return sum(len(str(value)) + 1 for t in integers for value in t.ravel().tolist())


def spell_call(op: OpDef, arguments: Arguments, *, all_values: bool = False) -> list[str]:
    """The words after the op's name, each quoted for a shell.

    They read back to the same shapes, dtypes and other values, and to the same contents for small
    tensors of integers or, with `all_values`, of anything. Strides are not kept.
    """
    params = op.schema.params
    with_names = sum(p.default is REQUIRED and not p.is_seed for p in params) > MOST_UNNAMED
    # A mask decides the shape of some results, and whether a source is long enough.
    kinds = "iubfVc" if all_values else "iub" if op.schema.family == "own" else "iu"
    words = []
    for param in params:
        word = _spell(arguments[param.name], param, kinds)
        if param.default is REQUIRED:
            named = with_names or param.keyword_only or "=" in word
            words.append(f"{param.name}={word}" if named else word)
        elif word != _spell(param.default, param, kinds):
            words.append(f"{param.name}={word}")
    return [shlex.quote(word) for word in words]


def _spell(value: Any, param: Param, typed_kinds: str, in_list: bool = False) -> str:
    if value is None:
        return "none"
    if isinstance(value, np.ndarray):
        return _spell_tensor(value, typed_kinds, in_list)
    if isinstance(value, list | tuple):
        items = ",".join(_spell(item, param, typed_kinds, True) for item in value)
        return f"[{items}]" if items in ("", "none") else items
    if param.kind is Kind.DTYPE:
        return dtypes.SHORT_NAME_OF[str(value)]
    word = str(value).lower() if isinstance(value, bool) else str(value)
    if param.kind is Kind.TENSORS or param.kind is Kind.TENSOR:
        return f"@{word}"
    return word


def _spell_tensor(array: Array, typed_kinds: str, in_list: bool) -> str:
    dtype = dtypes.SHORT_NAME_OF[array.dtype.name]
    sizes = "x".join(map(str, array.shape))
    head = f"{dtype}:{sizes}" if array.ndim else f"{dtype}[]"
    if array.dtype.kind in typed_kinds and 0 < array.size <= MOST_TYPED_IN:
        numbers = ",".join(map(_spell_element, array.flat))
        return f"{dtype if array.ndim == 1 else head}@{f'[{numbers}]' if in_list else numbers}"
    return sizes if dtype == "f32" and array.ndim > 1 else head


def _spell_element(element: np.generic) -> str:
    word = str(element).lower().strip("()").removesuffix(".0")
    return "-0.0" if word == "-0" else word
