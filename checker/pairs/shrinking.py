"""Makes a failing call as small and as plain as it can be, and sure to fail by itself."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opforge.core.arrays import Array

from ..findings import Status
from .calls import Call, Held
from .outcomes import Outcome
from .session import Session
from .sizes import Sizes, moved
from .study import Study

SECONDS_FOR_ONE = 10.0
_MOST_ATTEMPTS = 150
_MOST_EARLIER = 6
_MOST_LISTED = 24  # elements of a tensor whose values are simplified one by one
NOT_ALONE = "it did not fail again in a fresh process, so it depends on chance or on earlier calls"


class Shrinker:
    def __init__(self, session: Session, study: Study, call: Call, outcome: Outcome) -> None:
        self._session, self._study = session, study
        self.call, self.outcome = call, outcome
        self._is_alone = False  # each attempt gets a fresh process
        self._attempts, self._deadline = 0, 0.0

    def shrink(self, history: Sequence[Call]) -> bool:
        """Whether the call, once shrunk, fails in a fresh process."""
        if self.outcome.finding.status is Status.HANG:
            self._simplify(attempts=3)
            return True
        if not self._make_self_contained(history):
            return False
        first = self.call, self.outcome
        # A kernel that keeps state fails for what came before. That is the usual case if primed.
        for is_alone in (True,) if self.call.earlier or self.call.primed else (False, True):
            self._is_alone = is_alone
            self._simplify(_MOST_ATTEMPTS)
            if self._fails(self.call, alone=True):
                break
            self.call, self.outcome = first
        return True

    def _make_self_contained(self, history: Sequence[Call]) -> bool:
        call = self.call
        floats = tuple(self._study.contents.free or call.tensors)
        choices = [replace(call, primed=()), call, replace(call, primed=floats)]
        earlier = [*history[:1], *history[:0:-1]][:_MOST_EARLIER]
        choices += [replace(call, earlier=replace(each, primed=())) for each in earlier]
        return any(self._fails(each, alone=True) for each in choices)

    def _fails(self, call: Call, alone: bool) -> bool:
        if alone:
            self._session.restart()
        outcome = self._session.attempt(call)
        was, now = self.outcome, outcome
        if (now.fault, now.finding.status) != (was.fault, was.finding.status):
            return False
        if now.finding.status is Status.REFUSED and now.finding.signature != was.finding.signature:
            return False
        self.call, self.outcome = call, outcome
        return True

    def _tries(self, call: Call | None) -> bool:
        self._attempts -= 1
        if call is None or self._attempts < 0 or time.monotonic() > self._deadline:
            return False
        return self._fails(call, self._is_alone)

    def _simplify(self, attempts: int) -> None:
        self._attempts, self._deadline = attempts, time.monotonic() + SECONDS_FOR_ONE
        for _ in range(2):
            before = self.call
            for _ in filter(self._tries, self._plainer()):
                pass
            self._shrink_sizes()
            for name in self._study.contents.free:
                self._shrink_values(name)
            if self.call is before:
                break

    def _plainer(self) -> Iterator[Call]:
        example = self._study.example
        if self.call.gradients and not str(self.outcome.tensor).endswith(".grad"):
            yield replace(self.call, gradients=False)
        if self.call.parameters:
            yield replace(self.call, parameters={})
        for name, held in self.call.tensors.items():
            if held.layout:
                plain = example.tensors[name].like(held.values, None)
                yield replace(self.call, tensors=self.call.tensors | {name: plain})
        for name in self._study.numbers:
            if self.call.numbers[name] != example.numbers[name]:
                yield replace(self.call, numbers=self.call.numbers | {name: example.numbers[name]})

    def _shrink_sizes(self) -> None:
        space = self._study.space
        sizes = space.original if self.call.sizes is None else self.call.sizes
        if space.shapes(sizes) != {name: held.shape for name, held in self.call.tensors.items()}:
            return  # its rank was changed
        for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
            axis = space.axes[at]
            # A fault at the end of a block shows one past a power of two.
            for wanted in (1, 2, 3, *(2**n + 1 for n in range(2, 17)), sizes[at] // 2):
                smaller = moved(sizes, at, axis.near(max(wanted, 1)))
                if smaller[at] < sizes[at] and any(map(self._tries, self._cropped(smaller))):
                    sizes = smaller
                    break

    def _cropped(self, sizes: Sizes) -> Iterator[Call | None]:
        """From the start of each dim, and from the end."""
        study, call = self._study, self.call
        shapes = study.space.shapes(sizes)
        drawn = study.redrawn_integers(sizes)
        for from_end in (False, True):
            tensors = {}
            for name, held in call.tensors.items():
                if any(now > was for now, was in zip(shapes[name], held.shape, strict=True)):
                    return
                ends = zip(shapes[name], held.shape, strict=True)
                part = [slice(was - now, was) if from_end else slice(now) for now, was in ends]
                values = held.values[(*part, ...)]
                if name in drawn and not study.contents.allows(name, values, shapes):
                    if (other := drawn[name]) is None:
                        return
                    values = other
                tensors[name] = study.example.tensors[name].like(values, held.layout)
            yield study.space.resized(replace(call, tensors=tensors), sizes)

    def _shrink_values(self, name: str) -> None:
        """Never to zeros, which fresh memory holds as well."""
        held = self.call.tensors[name]
        with np.errstate(all="ignore"):
            for values in _simpler(held.values):
                if values.tobytes() == held.values.tobytes():
                    return
                if self._tries(self._with_values(name, held, values)):
                    break
        for position in range(held.values.size if held.values.size <= _MOST_LISTED else 0):
            held = self.call.tensors[name]
            if held.values.flat[position] != 1:
                values = held.values.copy()
                values.flat[position] = 1
                self._tries(self._with_values(name, held, values))

    def _with_values(self, name: str, held: Held, values: Array) -> Call:
        return replace(self.call, tensors=self.call.tensors | {name: held.with_values(values)})


def pattern(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """What a reproducer can write in one line, for any size."""
    return np.asarray((np.arange(np.prod(shape, dtype=int)) % 7 + 1).reshape(shape), dtype)


def _simpler(values: Array) -> Iterator[Array]:
    if not values.size:
        return
    yield np.ones_like(values)
    if values.dtype.kind == "c":
        return
    wide = values.astype(np.float64)
    unit = 10.0 ** np.floor(np.log10(np.where(np.isfinite(wide) & (wide != 0), np.abs(wide), 1)))
    rounded = np.asarray(np.round(wide / unit) * unit)
    if values.size > _MOST_LISTED:
        yield np.full_like(values, rounded.flat[0])
    yield pattern(values.shape, values.dtype)
    yield rounded.astype(values.dtype)
    yield np.asarray(np.round(wide / unit, 2) * unit).astype(values.dtype)
