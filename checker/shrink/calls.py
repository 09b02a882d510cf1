"""Cuts a failing call down, knowing no more of its op than the schema and the rules."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.binding import Arguments, Place, plain_default
from opforge.core.errors import OpError
from opforge.core.op import OpDef
from opforge.core.schema import REQUIRED, Kind, Param

from ..cases.case_files import decode, encode
from ..tensors import get, places, put, tensors_in
from ..verdict.trial import refusal_of
from .shapes import fewer_dims, merged_dims, shorter_lists, smaller_sizes

_HARMLESS_RESULT = 1 << 20  # elements; a simpler option may make a result larger, up to this
_MOST_EDITED = 64  # in a larger tensor, values are simplified in runs and not one by one


class _OutOfTime(Exception):
    pass


def elements(arguments: Arguments) -> int:
    return sum(tensor.size for tensor in tensors_in(list(arguments.values())))


def shrink(
    op: OpDef, arguments: Arguments, still_fails: Callable[[Arguments], bool], seconds: float
) -> Arguments:
    """The simplest call found in the time. A valid call stays valid, and an invalid one invalid."""
    shrinker = _Shrinker(op, arguments, still_fails, time.monotonic() + seconds)
    with contextlib.suppress(_OutOfTime):
        shrinker.run()
    return shrinker.best


class _Shrinker:
    def __init__(
        self,
        op: OpDef,
        arguments: Arguments,
        still_fails: Callable[[Arguments], bool],
        deadline: float,
    ) -> None:
        self.op, self.best = op, arguments
        self._still_fails, self._deadline = still_fails, deadline
        self._is_valid = refusal_of(op, arguments) is None
        self._cost = _cost(op, arguments)
        self._most_results = _HARMLESS_RESULT
        if self._is_valid:
            made = sum(tensor.numel for tensor in op.plan(arguments).outputs)
            self._most_results = max(made, _HARMLESS_RESULT)
        self._tried: set[int] = set()

    def run(self) -> None:
        steps: list[Callable[[], Iterable[Arguments]]] = [
            lambda: _plainer_layouts(self.best),
            lambda: shorter_lists(self.op, self.best),
            lambda: _plainer_options(self.op, self.best),
            lambda: smaller_sizes(self.op, self.best, self._fitted),
            lambda: fewer_dims(self.op, self.best),
            lambda: merged_dims(self.op, self.best),
            lambda: _plainer_values(self.best),
        ]
        while True:
            before = self._cost
            for step in steps:
                while any(map(self._improves, step())):
                    pass
            if self._cost == before:
                return

    def _improves(self, candidate: Arguments) -> bool:
        fitted = self._fitted(candidate)
        if fitted is None or (cost := _cost(self.op, fitted)) >= self._cost:
            return False
        key = hash(repr(encode(list(fitted.values()))))
        if key in self._tried:
            return False
        self._tried.add(key)
        if not self._still_fails(fitted):
            return False
        self.best, self._cost = fitted, cost
        return True

    def _fitted(self, candidate: Arguments) -> Arguments | None:
        """The candidate, with its indices brought back in range, if it is valid as it should be."""
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        if not self._is_valid:
            return candidate if refusal_of(self.op, candidate) else None
        for attempt in (candidate, None):
            call = attempt or _indices_in_range(self.op, candidate)
            if call is None:
                break
            with contextlib.suppress(OpError):
                made = sum(tensor.numel for tensor in self.op.plan(call).outputs)
                return call if made <= self._most_results else None
        return None


def _indices_in_range(op: OpDef, arguments: Arguments) -> Arguments | None:
    if not any(t.dtype.kind in "iu" for t in tensors_in(list(arguments.values()))):
        return None
    fitted = arguments
    for place, (low, high) in op.index_bounds(arguments).items():
        tensor = get(arguments, place)
        if not isinstance(tensor, np.ndarray) or tensor.dtype.kind not in "iu":
            continue
        if low < high and tensor.size and not low <= tensor.min() <= tensor.max() < high:
            clipped = np.clip(tensor.astype(np.int64), low, high - 1)
            fitted = put(fitted, place, _holding(tensor, clipped))
    return None if fitted is arguments else fitted


def _cost(op: OpDef, arguments: Arguments) -> tuple[float, ...]:
    """Every step must lower it, so shrinking ends."""
    tensors = tensors_in(list(arguments.values()))
    numbers = [value for _, value in places(arguments) if isinstance(value, int | float)]
    return (
        elements(arguments),
        sum(tensor.ndim for tensor in tensors)
        + sum(len(value) for value in arguments.values() if isinstance(value, list)),
        sum(sum(tensor.shape) for tensor in tensors),
        sum(not _is_default(param, arguments[param.name]) for param in op.schema.params),
        sum(_oddness(tensor) for tensor in tensors),
        sum(abs(n) + (n < 0) if isinstance(n, int) else int(_awkwardness(n)) for n in numbers),
        sum(int(_awkwardness(tensor).sum()) for tensor in tensors),
    )


def _is_default(param: Param, value: Any) -> bool:
    default = None if param.default is REQUIRED else plain_default(param)
    return type(value) is type(default) and (value is None or repr(value) == repr(default))


def _oddness(tensor: Array) -> int:
    return (not tensor.flags.c_contiguous) + (not tensor.flags.aligned)


def _awkwardness(values: Any) -> Array:
    """0 for a zero, then one, small whole numbers, short decimals and everything else."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        x = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
        small = np.abs(x) < 100
        short = small & (np.abs(x - np.round(x, 1)) < 1e-6 * np.abs(x))
        tests = [(x == 0) & ~np.signbit(x), x == 1, small & (x == np.round(x)), short]
    return np.select(tests, [0, 1, 2, 3], 4)


def _arrays(arguments: Arguments) -> list[tuple[Place, Array]]:
    return [(place, t) for place, t in places(arguments) if isinstance(t, np.ndarray)]


def _plainer_layouts(arguments: Arguments) -> Iterator[Arguments]:
    odd = [(place, tensor) for place, tensor in _arrays(arguments) if _oddness(tensor)]
    together = arguments
    for place, tensor in odd:
        together = put(together, place, tensor.copy())
    yield together
    yield from (put(arguments, place, tensor.copy()) for place, tensor in odd)


def _plainer_options(op: OpDef, arguments: Arguments) -> Iterator[Arguments]:
    for param in op.schema.params:
        if param.default is not REQUIRED and not param.is_seed:
            yield {**arguments, param.name: plain_default(param)}
        elif param.optional and not param.is_seed:
            yield {**arguments, param.name: None}
    for place, value in places(arguments):
        param_kind = next(p.kind for p in op.schema.params if p.name == place[0])
        if isinstance(value, bool):
            yield put(arguments, place, False)
        elif isinstance(value, int):
            # An empty result would more likely show another fault than a smaller form of this one.
            least = [] if param_kind is Kind.INTS and value > 0 else [0]
            for simpler in (*least, 1, int(value / 2)):
                yield put(arguments, place, simpler)
        elif isinstance(value, float):
            for rounder in (1.0, 0.0, round(value, 0), round(value, 1)):
                yield put(arguments, place, rounder)


def _plainer_values(arguments: Arguments) -> Iterator[Arguments]:
    for place, tensor in _arrays(arguments):
        for values in _plainer(tensor.flatten()):
            if values.tobytes() != tensor.tobytes():
                yield put(arguments, place, _holding(tensor, values.reshape(tensor.shape)))


def _plainer(flat: Array) -> Iterator[Array]:
    """All of the values at once, then ever shorter runs of them."""
    with np.errstate(all="ignore"):
        plain = [np.zeros_like(flat), np.ones_like(flat), np.arange(flat.size) % 99 + 1]
        if flat.dtype.kind not in "biuc":
            plain += [np.round(flat.astype(np.float64), digits) for digits in (0, 1)]
        plain = [values.astype(flat.dtype) for values in plain]
    length = flat.size
    while length and length * _MOST_EDITED >= flat.size:
        for start in range(0, flat.size, length):
            for values in plain:
                changed = flat.copy()
                changed[start : start + length] = values[start : start + length]
                yield changed
        length = length // 2 if flat.size <= _MOST_EDITED**2 else 0


def _holding(tensor: Array, values: Array) -> Array:
    """Other values in the same layout."""
    copy: Array = decode({**encode(tensor), "readonly": False})
    copy[...] = values
    copy.flags.writeable = tensor.flags.writeable
    return copy
