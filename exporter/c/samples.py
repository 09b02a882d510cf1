"""Small calls of an op in its exported dtypes. They show which builds of its kernel are needed,
and become its self-test."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.checker.cases.recipe import Focus, Place, Recipe, Scale
from opforge.checker.cases.valid import generate_by
from opforge.checker.tensors import map_tensors, tensors_in
from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.binding import Arguments
from opforge.core.checks import Plan
from opforge.core.errors import BadInput, OpError, Unsupported
from opforge.core.op import OpDef
from opforge.core.schema import Kind, Param

from ..selection import Selection

MOST_ELEMENTS = 1200  # in all of a call's arguments and results
_TRIES = 6
_LONG_ROW = Focus(37, Place.INNER)  # more than two of the widest vectors, with a tail
_NUMBERS = (True, 2, 2.5)


def generator_for(op: OpDef, purpose: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(f"{op.schema.name} {purpose}".encode()))


def valid_calls(selection: Selection, op: OpDef) -> list[Arguments]:
    """One for each dtype, and two more for float32 or the last. Empty if none can be drawn."""
    names = selection.main_dtypes(op)
    if not names:
        return []
    usual = "float32" if "float32" in names else names[-1]
    long = Recipe(Scale.SMALL, usual, (usual,), focus=_LONG_ROW, rank=2, values="everyday")
    recipes = [
        replace(long, dtype=name, dtypes=(name,), layout="contiguous")
        for name in sorted(names, key=lambda name: name != usual)
    ]
    recipes.append(replace(long, layout="transposed", turn=1, focus=Focus(19, Place.OUTER)))
    recipes.append(replace(long, layout="reversed", turn=2, focus=None, rank=3))
    try:
        calls = [_drawn(selection, op, recipe) for recipe in recipes]
    except BadInput:
        return []
    return [call for call in calls if call is not None]


def _drawn(selection: Selection, op: OpDef, recipe: Recipe) -> Arguments | None:
    """The first call that is small and has something to compute, or else the nearest to that."""
    rng = generator_for(op, f"{recipe.dtype} {recipe.layout}")
    spares: list[tuple[bool, int, Arguments]] = []
    for attempt in range(2 * _TRIES):
        asked = recipe if attempt < _TRIES else replace(recipe, focus=None, rank=None)
        arguments = generate_by(op, asked, rng)
        if not is_exported(selection, op, arguments):
            continue
        sizes = [tensor.size for tensor in tensors_in(list(arguments.values()))]
        sizes += [result.numel for result in op.plan(arguments).outputs]
        is_trivial = min(sizes, default=0) == 0 or max(sizes) == 1
        if sum(sizes) <= MOST_ELEMENTS and not is_trivial:
            return arguments
        spares.append((sum(sizes) > MOST_ELEMENTS, sum(sizes), arguments))
    return (
        min(spares, key=lambda spare: (spare[0], abs(spare[1] - MOST_ELEMENTS)))[2]
        if spares
        else None
    )


def is_exported(selection: Selection, op: OpDef, arguments: Arguments) -> bool:
    for param in op.schema.params:
        value = arguments[param.name]
        used = [value] if isinstance(value, np.dtype) else [t.dtype for t in tensors_in(value)]
        if any(dtype.name not in selection.dtypes_for(op, param) for dtype in used):
            return False
    return True


def plans_near(selection: Selection, op: OpDef, calls: list[Arguments]) -> list[Plan]:
    """Of the calls, and of each with one argument changed in a way that may bear on its dtypes."""
    plans = []
    for call in (*calls, *map(_emptied, calls[:1])):
        for arguments in (call, *_neighbours(selection, op, call)):
            with contextlib.suppress(OpError, Unsupported):
                plans.append(op.plan(arguments, has_data=op.schema.shapes_read_data))
    return plans


def _emptied(call: Arguments) -> Arguments:
    """Rules may allow an empty tensor what they refuse others."""
    return {
        name: map_tensors(lambda t: t[:0] if t.ndim else t, value) for name, value in call.items()
    }


def _neighbours(selection: Selection, op: OpDef, call: Arguments) -> Iterator[Arguments]:
    leading = next((p for p in op.schema.params if len(p.dtypes) > 2), None)
    for param in op.schema.params:
        values = [*_other_values(selection, op, param, call[param.name]), *[None] * param.optional]
        if param.kind is Kind.TENSOR and len(param.dtypes) > 2 and not param.mutable:
            values += _NUMBERS if param is not leading else ()
        for value in values:
            yield {**call, param.name: value}


def _other_values(selection: Selection, op: OpDef, param: Param, value: Any) -> Iterator[Any]:
    if param.kind is Kind.SCALAR:
        yield from _NUMBERS
    elif param.kind is Kind.BOOL:
        yield not value
    elif param.kind is Kind.STR:
        yield from param.choices
    elif param.kind is Kind.DTYPE:
        yield from (NUMPY_DTYPES[name] for name in selection.dtypes_for(op, param))
    elif param.dtypes and value is not None:
        yield from (retyped(value, name) for name in selection.dtypes_for(op, param))


def retyped(value: Any, dtype: str) -> Any:
    """A tensor, or a list of them, as ones of another dtype."""
    return map_tensors(lambda tensor: np.ones(tensor.shape, NUMPY_DTYPES[dtype]), value)
