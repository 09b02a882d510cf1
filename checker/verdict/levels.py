"""Which levels a quantizing op may give besides the oracle's."""

from __future__ import annotations

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.runner.backends import get_backend
from opforge.runner.references.ties import nudged

from ..tensors import is_float
from .choices import Masks
from .oracle import Oracle


def beside_a_tie(op: OpDef, arguments: Arguments, results: list[Array]) -> Masks:
    """Those that a quotient gives if it is a few ulp off. Only a tie lies within its reach."""
    oracle, sides = Oracle(op, get_backend("reference"), False), []
    for direction in (-1, 1):
        with nudged(direction):
            sides.append(oracle.answer(arguments))
    return [
        (a != b) & (np.minimum(a, b) <= got) & (got <= np.maximum(a, b))
        if not is_float(got)
        else (a != b) & ((got == a) | (got == b))
        for got, a, b in zip(results, *sides, strict=True)
    ]


def of_no_number(arguments: Arguments, expected: list[Array]) -> Masks:
    """C leaves open the level of NaN, and so the zero point of a scale that is not finite."""
    if len(expected) == 2:
        return [False, ~np.isfinite(expected[0])]
    return [not is_float(expected[0]) and np.isnan(next(iter(arguments.values())))]
