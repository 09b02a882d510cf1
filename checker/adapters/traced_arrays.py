"""NumPy arrays that show each step of a function to a `Steps`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core.arrays import is_from_ml_dtypes

from .steps import RANKING, Steps


def is_inexact(x: Any) -> bool:
    if not isinstance(x, np.ndarray | np.generic):
        return False
    return x.dtype.kind in "fc" or is_from_ml_dtypes(x.dtype)


class Traced(np.ndarray[Any, Any]):
    steps: Steps

    @staticmethod
    def of(x: Any, steps: Steps) -> Traced:
        array = np.asarray(x).view(Traced)
        array.steps = steps
        return array

    def __array_finalize__(self, source: Any) -> None:
        self.steps = getattr(source, "steps", None) or Steps()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at":  # which writes to its first operand
            return ufunc.at(_mapped(inputs[0], _plain), *_mapped(inputs[1:], self._operand("at")))
        return self._step(ufunc.__name__, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._step(func.__name__, func, args, kwargs)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        return np.argsort(self, *args, **kwargs)

    def _step(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        steps, plain = self.steps, _mapped(args, _plain)
        kwargs = {key: _mapped(value, _plain) for key, value in kwargs.items()}
        writes = name.startswith(("put", "place", "fill_"))
        is_stable = name in RANKING and (kwargs.get("kind") == "stable" or kwargs.get("stable"))
        if not steps.rounds(name, plain) or writes or is_stable:
            return _mapped(function(*plain, **kwargs), lambda x: Traced.of(x, steps))
        first = next((np.asarray(x) for x in plain if is_inexact(x)), None)

        def rounded(x: Any) -> Any:
            x = np.asarray(x)
            x = x if x.flags.writeable else x.copy()
            x[...] = steps.result(name, x, first)  # in place, as it may be `out`
            return Traced.of(x, steps)

        return _mapped(function(*_mapped(plain, self._operand(name)), **kwargs), rounded)

    def _operand(self, name: str) -> Callable[[Any], Any]:
        return lambda x: self.steps.operand(name, np.asarray(x)) if self.steps.error else _plain(x)


def _plain(x: Any) -> Any:
    return x.view(np.ndarray) if isinstance(x, Traced) else x


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if is_inexact(value) else value
