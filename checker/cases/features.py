"""A call's options, and how its ranks relate. A fault may need one of each to show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.schema import Kind, Param

from ..tensors import tensors_in

Pair = tuple[str, str]


def option_pairs(op: OpDef, arguments: Arguments) -> set[Pair]:
    """Each option with each rank relation."""
    options = [
        f"{param.name} {word}"
        for param in op.schema.params
        for word in _options(param, arguments[param.name])
    ]
    return set(itertools.product(options, _relations(op, arguments)))


def has_options(op: OpDef) -> bool:
    return any(param.optional or not param.dtypes for param in op.schema.params)


def _options(param: Param, value: Any) -> set[str]:
    if value is None:
        return {"is None"}
    if param.is_seed:
        return set()
    if param.kind is Kind.BOOL or param.choices:
        return {f"is {value}"}
    if param.kind is Kind.INTS:
        return {f"has {_sign(n)}" for n in value} or {"is empty"}
    if param.kind is Kind.INT:
        return {f"is {_sign(value)}"}
    return {"is given"} if param.optional else set()


def _sign(number: int) -> str:
    return str(int(number)) if abs(number) <= 1 else "below -1" if number < 0 else "above 1"


def _relations(op: OpDef, arguments: Arguments) -> Iterator[str]:
    """The rank of the first tensor, and each other rank or length beside it."""
    params = [p for p in op.schema.params if p.dtypes and arguments[p.name] is not None]
    if not params:
        return
    first = params[0].name
    rank = next((t.ndim for t in tensors_in(arguments[first])), 0)
    yield f"{first} has rank {rank if rank < 3 else '3 or more'}"
    for param in op.schema.params:
        value = arguments[param.name]
        if param.name == first or value is None or param.truths:
            continue
        if param.kind is Kind.TENSOR:
            other = np.ndim(value)
            yield f"{param.name} has {_beside(other, rank) if other else 'no'} dims"
        elif isinstance(value, list):
            yield f"{param.name} has {_beside(len(value), rank)} entries"


def _beside(count: int, rank: int) -> str:
    return "fewer" if count < rank else "more" if count > rank else "as many"
