"""Where NaN and the infinities leave a result open, since correct formulas differ there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opforge.core.arrays import Array

from ..adapters.traced_arrays import is_inexact
from ..tensors import equal
from .calls import Call

_STAND_IN = 1000.0


def open_elements(
    call: Call, got: Array, answers: Sequence[Array], rerun: Callable[[Call], Array | None]
) -> Array:
    """`answers` are the reference's, and `rerun` gives its answer to another call."""
    inputs = [held.values for held in call.tensors.values() if is_inexact(held.values)]
    has_nan = any(np.isnan(x).any() for x in inputs)
    has_infinity = any(np.isinf(x).any() for x in inputs)
    is_nan = np.asarray(np.isnan(answers[0]) | np.isnan(answers[-1]))
    is_special = np.asarray(~np.isfinite(answers[0]) | ~np.isfinite(answers[-1]))
    is_open = is_special & np.isnan(got)
    if has_infinity:
        # A row that has no answer is spoiled sooner by one formula than by another.
        is_open |= np.isnan(got) & (is_nan.any(-1, keepdims=True) if got.ndim else is_nan)
    if not has_nan:
        is_open |= is_nan  # outside the domain
    if (has_nan or has_infinity) and (is_special & ~is_open & np.isfinite(got)).any():
        # The reference may multiply by a zero that a kernel skips.
        low, high = (rerun(_without_specials(call, sign * _STAND_IN)) for sign in (-1, 1))
        if low is not None and high is not None:
            is_open |= is_nan & equal(low, high)
    return np.asarray(is_open)


def _without_specials(call: Call, stand_in: float) -> Call:
    tensors = dict(call.tensors)
    for name, held in call.tensors.items():
        if is_inexact(values := held.values):
            tensors[name] = replace(
                held, values=np.where(np.isfinite(values), values, stand_in).astype(values.dtype)
            )
    return replace(call, tensors=tensors)
