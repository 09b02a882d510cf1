"""Judges a model's results by what rounding costs eager PyTorch.

An engine rounds at other places than the graph does: it keeps sums wide, quantizes biases, or
chooses a scale for each row. So all are measured from a run that rounds no activation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opforge.core.arrays import Array

from ...verdict.compare import Comparison

_FLOAT32_ERROR = 1e-4
_TOO_LOOSE = 0.1  # a bound that would pass values 10% too small


def ordinary_size(values: Array) -> float:
    """Above most elements, and not set by a mask's huge ones."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(100 * np.quantile(sizes, 0.1)) if sizes.size else 0


def relative_error(got: Array, exact: Array) -> float:
    """In the root mean square. Integers are right or wrong."""
    if exact.dtype.kind in "biu":
        return math.sqrt(np.mean(got != exact)) if exact.size else 0
    wide = np.result_type(exact, np.float64)
    got, exact, is_finite = got.astype(wide), exact.astype(wide), np.isfinite(exact)
    if not np.array_equal(got[~is_finite], exact[~is_finite], equal_nan=True):
        return math.inf
    got, exact = got[is_finite], exact[is_finite]
    if np.array_equal(got, exact):
        return 0
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(exact), ordinary_size(exact))
        error = float(np.linalg.norm(np.abs(got - exact) / scale) / np.linalg.norm(exact / scale))
    return math.inf if math.isnan(error) else error


class Yardstick:
    def __init__(self, rounded: Sequence[Array], unrounded: Sequence[Array]) -> None:
        self._exact = unrounded
        self._errors = [*map(relative_error, rounded, unrounded)]

    @classmethod
    def saved_in(cls, folder: Path) -> Yardstick:
        with np.load(folder / "rounded.npz") as first, np.load(folder / "unrounded.npz") as second:
            return cls([*first.values()], [*second.values()])

    def judge(self, results: Sequence[Array]) -> Comparison:
        if [each.shape for each in results] != [each.shape for each in self._exact]:
            return Comparison(problem="its results have other shapes than PyTorch's")
        doubt = None
        for number, (got, exact) in enumerate(zip(results, self._exact, strict=True)):
            error, eagers = relative_error(got, exact), self._errors[number]
            # The error of a few elements varies more from one right run to another.
            allowed = (1.5 + 4 / math.sqrt(exact.size or 1)) * eagers + _FLOAT32_ERROR
            if error > allowed:
                cause = f"result {number} is off by {error:.1e}, and PyTorch's by {eagers:.1e}"
                return Comparison(problem=cause)
            if allowed >= _TOO_LOOSE:
                doubt = f"rounding moves PyTorch's result {number} by {eagers:.0%}"
        return Comparison(doubt=doubt)
