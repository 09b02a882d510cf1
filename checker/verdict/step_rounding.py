"""Runs plain NumPy code as if it rounded to a narrow float after every operation.

A sum is rounded once, at its end, as by a kernel that accumulates in float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opforge.core.arrays import Array


@dataclass(frozen=True)
class Grid:
    """Floats of so many binary digits, divided by `stretch`. Each stretch gives other rounding
    errors of the same size, and equal values still get equal errors."""

    digits: int
    stretch: float
    largest: float = math.inf  # anything above it overflows
    # Values that nearly cancel would almost always round alike, and so hide what they cost when
    # they do not. A dither that follows from each value's low bits rounds them independently.
    dithered: bool = False
    spares_exact: bool = False  # what float32 holds exactly stays as it is

    def rounded(self, x: Any) -> Any:
        fraction, exponent = np.frexp(x * self.stretch)
        units = fraction * 2.0**self.digits
        if self.dithered:
            low = units * 2.0**24
            units = units + 0.999 * np.fmin(low - np.floor(low) - 0.5, 0.5)  # fmin drops NaN
        near = np.ldexp(np.rint(units), exponent - self.digits) / self.stretch
        x = np.where(np.asarray(x).astype(np.float32) == x, x, near) if self.spares_exact else near
        return np.where(np.abs(x) > self.largest, x * np.inf, x) if self.largest < math.inf else x

    def traced(self, x: Array) -> Array:
        """`x`, rounded, and so is whatever is computed from it."""
        array = np.asarray(self.rounded(x)).view(_Traced)
        array.grid = self
        return array


class _Traced(np.ndarray[Any, Any]):
    grid: Grid

    def __array_finalize__(self, source: Any) -> None:
        self.grid = getattr(source, "grid", _EXACT)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        targets = kwargs.get("out", ())
        kwargs = {name: _plain(value) for name, value in kwargs.items()}
        result = getattr(ufunc, method)(*map(self._operand, inputs), **kwargs)
        if len(targets) == 1 and _is_float(result):
            result[...] = self.grid.rounded(result)
            return targets[0]
        return self._wrapped(result)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._wrapped(super().__array_function__(func, types, args, kwargs))

    def _operand(self, x: Any) -> Any:
        """A constant such as 0.1 is rounded too, but not one such as 0.5."""
        if isinstance(x, float) and Grid(self.grid.digits, 1).rounded(x) != x:
            return self.grid.rounded(x)
        return _plain(x)

    def _wrapped(self, result: Any) -> Any:
        is_new = _is_float(result) and not isinstance(result, _Traced)
        return self.grid.traced(result) if is_new else result


_EXACT = Grid(53, 1)


def _plain(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_plain, x))
    return x.view(np.ndarray) if isinstance(x, _Traced) else x


def _is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "f"
