"""Values that go by line: runs of a special value, masks, and another style in each line.

A line runs along a tensor's longest dim, which the call's recipe puts along the op's dim or across
it. Kernels that work in blocks go wrong where a whole block holds nothing but one special value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, Array, finfo

from ..tensors import is_float
from .contents import Style, restyled
from .rng import Rng

SPECIALS = ("-inf", "lowest", "0", "inf", "nan")


def _share(rng: Rng, length: int, low: float, high: float) -> int:
    return round(length * rng.numpy.uniform(low, high))


# The part of a line that a run takes. In a line of 255, the first four are longer than 128.
_SPANS: dict[str, Callable[[Rng, int], slice]] = {
    "leading": lambda rng, n: slice(_share(rng, n, 0.55, 0.9)),
    "trailing": lambda rng, n: slice(_share(rng, n, 0.1, 0.45), None),
    "inner": lambda rng, n: slice(_share(rng, n, 0.02, 0.2), _share(rng, n, 0.8, 0.98)),
    "whole": lambda rng, n: slice(None),
    "none": lambda rng, n: slice(0),
    "short leading": lambda rng, n: slice(min(rng.pick(16, 17, 32, 33, 64, 65), n // 2)),
    "all but the last": lambda rng, n: slice(-1),
    "all but the first": lambda rng, n: slice(1, None),
    "short trailing": lambda rng, n: slice(n - min(rng.between(17, 70), n // 2), None),
}
RUN_LINES = 5  # enough for each long run, and a line without one
_MOST_LINES = 64  # then they repeat


def special_value(array: Array, name: str, largest: float) -> float:
    """Integers have the ends of their range for infinities. `largest` bounds a finite float."""
    if is_float(array):
        lowest = -min(float(finfo(array.dtype).max), largest)
        return {"-inf": -math.inf, "lowest": lowest, "0": 0, "inf": math.inf, "nan": math.nan}[name]
    low, high = dtypes.integer_range(DTYPE_NAMES[array.dtype])
    return {"-inf": low, "lowest": low, "0": 0, "inf": high, "nan": 1}[name]


def _by_line(array: Array, change: Callable[[Array], None]) -> Array:
    """`change` writes to a matrix whose rows are the lines."""
    if array.size < 2:
        return array
    axis = array.ndim - 1 - int(np.argmax(array.shape[::-1]))
    moved = np.moveaxis(array, axis, -1).copy()
    change(moved.reshape(-1, array.shape[axis]))
    return np.moveaxis(moved, -1, axis)


def run_styles(names: Sequence[str], spans: Sequence[str], largest: float) -> list[Style]:
    """Each puts one run into all the rows of a matrix."""

    def style(name: str, span: str) -> Style:
        def with_run(rng: Rng, rows: Array) -> Array:
            rows = rows.copy()
            rows[:, _SPANS[span](rng, rows.shape[1])] = special_value(rows, name, largest)
            return rows

        return with_run

    return [style(name, span) for span in spans for name in names]


def with_runs(rng: Rng, array: Array, names: Sequence[str], largest: float) -> Array:
    """Each of the named values in each span, as far as the lines go."""
    return patchwork(rng, array, run_styles(names, list(_SPANS), largest))


def patchwork(rng: Rng, array: Array, styles: Sequence[Style]) -> Array:
    """The lines take the styles in turn. With too few lines, the first styles are used."""

    def change(rows: Array) -> None:
        used = rng.shuffled(styles[: min(len(rows), _MOST_LINES)])
        for first, style in enumerate(used):
            rows[first :: len(used)] = restyled(style, rng, rows[first :: len(used)])

    return _by_line(array, change)


def _causal(rng: Rng, count: int, length: int) -> Array:
    """The lines are queries from all over the sequence, and each sees the keys up to its own."""
    last = np.linspace(0, length - 1, count) if count > 1 else np.array([length // 3])
    return np.arange(length) <= last[:, None]


def _padded(rng: Rng, count: int, length: int) -> Array:
    """Sequences of any length from none to all, padded on the left or on the right."""
    lengths = rng.numpy.integers(1, length + 1, count)
    if count > 2:
        lengths[rng.numpy.choice(count, 3, replace=False)] = 0, length // 5, length
    kept: Array = np.arange(length) < lengths[:, None]
    return np.where(rng.numpy.random((count, 1)) < 0.5, kept, kept[:, ::-1])


def _stretches(rng: Rng, count: int, length: int) -> Array:
    """Runs of either kind, which go on from one line into the next."""
    turns = rng.numpy.random(count * length) < 1 / rng.pick(max(length // 2, 2), 40)
    return np.reshape(np.cumsum(turns) % 2 == rng.pick(0, 1), (count, length))


# Which elements of so many lines of a length are kept.
MASKS: dict[str, Callable[[Rng, int, int], Array]] = {
    "all true": lambda rng, count, length: np.ones((count, length), bool),
    "all false": lambda rng, count, length: np.zeros((count, length), bool),
    "causal": _causal,
    "padding": _padded,
    "runs": _stretches,
}


def masked(rng: Rng, array: Array, mask: str, fill: float) -> Array:
    """`fill` wherever the mask drops an element. A bool tensor becomes the mask itself."""

    def change(rows: Array) -> None:
        kept = MASKS[mask](rng, *rows.shape)
        rows[...] = kept if rows.dtype == bool else np.where(kept, rows, np.array(fill, rows.dtype))

    return _by_line(array, change)
