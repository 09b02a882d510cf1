"""Turns a form into int8 levels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import Array

from ...ir.value import Value
from ..builder import Tosa
from .fixed_point import quantized_sum
from .forms import (
    Arranged,
    Form,
    Grid,
    Limited,
    Mapped,
    Sum,
    Term,
    Weights,
    constant_of,
    grid_in,
    may_hold_nan,
)
from .ops import LEVELS, looked_up


@dataclass(frozen=True)
class Target:
    tosa: Tosa
    grid: Grid
    levels_of: Callable[[Array], Array | None]  # of float32 values
    # The lowest and highest level. None asks for the levels that the form has already.
    limits: tuple[int, int] | None


def quantized(form: Form, target: Target) -> tuple[Value, Array] | None:
    """The levels, and their slack as `fixed_point` defines it."""
    exact = np.zeros(())
    match form:
        case Mapped():
            entries = target.levels_of(form.values)
            return None if entries is None else (looked_up(form.levels, entries), exact)
        case Weights():
            return quantized(constant_of(form), target)
        case Sum(terms=()):
            if (levels := target.levels_of(form.constant.astype(np.float32))) is None:
                return None
            return target.tosa.broadcast(target.tosa.known(levels, levels.shape), form.shape), exact
        case Sum():
            found = target.limits and quantized_sum(form, target.grid)
            if not (target.limits and found):
                return None
            return looked_up(found[0], LEVELS.clip(*target.limits)), found[1]
        case Limited():
            limit = target.levels_of(np.array(form.limit, np.float32))
            if limit is None or may_hold_nan(form) or not (found := quantized(form.form, target)):
                return None
            entries = (np.minimum if form.name == "min" else np.maximum)(LEVELS, limit)
            return looked_up(found[0], entries), found[1]
        case Arranged():
            parts = list(filter(None, (quantized(part, target) for part in form.parts)))
            if len(parts) < len(form.parts):
                return None
            slack = max(slack.max() for _, slack in parts)
            return form.arrange([levels for levels, _ in parts]), np.asarray(slack)


def as_levels(tosa: Tosa, form: Form | None) -> tuple[Value, Grid] | None:
    """If each of its elements is exactly a level of one grid."""
    if form is None or not (grid := grid_in(form)):
        return None

    def levels_of(values: Array) -> Array | None:
        levels = np.nan_to_num(np.rint(values / grid.scale) + grid.zero).clip(-128, 127)
        is_exact = values.dtype == np.float32 and np.array_equal(grid.values(levels), values)
        return np.asarray(levels, np.int8) if is_exact else None

    found = quantized(form, Target(tosa, grid, levels_of, None))
    return found and (found[0], grid)


def as_mapped(tosa: Tosa, form: Form) -> Mapped | None:
    if isinstance(form, Mapped):
        return form
    found = None if isinstance(form, Weights) else as_levels(tosa, form)
    return found and Mapped(found[0], found[1].values(LEVELS), found[1])


def as_sum(tosa: Tosa, form: Form) -> Sum | None:
    if isinstance(form, Sum | Weights):
        return form if isinstance(form, Sum) else constant_of(form)
    if not (found := as_levels(tosa, form)):
        return None
    levels, grid = found
    return Sum.of(Term(levels, np.array(grid.scale), np.array(grid.farthest), grid.zero))
