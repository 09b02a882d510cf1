"""The calls that are made from one example: its sizes, values, layouts and numbers, varied."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..cases.rng import VECTOR_SIZES, Rng
from ..verdict.bounds import is_half
from .contents import (
    EMPTY_SEGMENT,
    FADING,
    FINITE_STYLES,
    LIKE_EXAMPLE,
    LONE_STYLES,
    ORDINARY,
    STYLES,
)
from .sizes import Sizes, moved
from .study import Study

# Past the usual lengths of a block, and what a 16-bit sum can count.
_LONG = (259, 1031, 4111, 16411, 66001)
_FEW = (3, 2, 5, 4, 7, 6)
MOST_ELEMENTS = 1 << 19
_RANDOM_CALLS = 12


@dataclass(frozen=True)
class Wish:
    """What one call should be like."""

    sizes: tuple[Sizes, ...]  # the first that the reference accepts
    styles: dict[str, str] = field(default_factory=dict)  # by tensor; the others are ordinary
    layouts: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)
    repeats: bool = False
    primed: tuple[str, ...] = ()
    has_other_parameters: bool = False
    rank_change: int = 0
    long_axis: int | None = None  # left out once a shorter call was slow


def in_turns(streams: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """So that a small count still has some of each."""
    rounds = itertools.zip_longest(*streams)
    return (item for each in rounds for item in each if item is not None)


class Plan:
    def __init__(self, study: Study, rng: Rng, layouts: tuple[str, ...], finite: bool) -> None:
        self._study, self._rng, self._layouts = study, rng, layouts
        self._axes, self._free = study.space.axes, study.contents.free
        self._styles = list(FINITE_STYLES if finite else STYLES)
        self._tensors = [n for n in study.example.tensors if n not in study.declared.constant]

    def wishes(self, endless: bool) -> Iterator[Wish]:
        sizes = in_turns(map(self._of_axis, range(len(self._axes))))
        yield from in_turns([self._of_state(), self._of_all_axes(), self._of_numbers()])
        yield from in_turns([sizes, self._of_values(), self._of_layouts()])
        yield from itertools.islice(iter(self._random, None), None if endless else _RANDOM_CALLS)

    def _all(self, style: str) -> dict[str, str]:
        return dict.fromkeys(self._free, style)

    def _at(self, wanted: Iterable[int]) -> Sizes:
        return tuple(axis.near(size) for axis, size in zip(self._axes, wanted, strict=True))

    def _with(self, position: int, size: int) -> tuple[Sizes, ...]:
        """One axis at that size, beside others that are as small as the reference allows."""
        study, size = self._study, self._axes[position].near(size)
        few = self._at(
            itertools.islice(itertools.cycle(_FEW[: 2 if size > 300 else None]), len(self._axes))
        )
        beside = [study.home] * (size < 100) + [
            few,
            self._at([1] * len(few)),
            study.home,
            study.near,
        ]
        choices = dict.fromkeys(moved(sizes, position, size) for sizes in beside)
        return tuple(sizes for sizes in choices if study.space.elements(sizes) <= MOST_ELEMENTS)

    def _of_state(self) -> Iterator[Wish]:
        home, near = (self._study.home,), (self._study.near,)
        changing = tuple(self._free or self._tensors)
        yield Wish(near, primed=changing)
        yield Wish(home, self._all(LIKE_EXAMPLE), repeats=True)
        if self._study.traits.plain_parameters:
            yield Wish(home, has_other_parameters=True)
        for name in self._study.contents.offsets:
            yield Wish((*near, self._study.largest), {name: EMPTY_SEGMENT})
        for name in changing[:4] if len(changing) > 1 else ():
            yield Wish(home, primed=(name,))
        for change in (1, -1, 2, -2) if self._study.declared.starred else ():
            yield Wish(home, rank_change=change)

    def _of_all_axes(self) -> Iterator[Wish]:
        study, count = self._study, len(self._axes)
        odd = [
            itertools.islice(itertools.cycle(n), count) for n in ((5, 7, 3, 11), (37, 70, 19, 3))
        ]
        choices = [(size + 1 + 2 * n for n, size in enumerate(study.near)), *odd, [1] * count]
        choices += [(size - 1 for size in study.near), (2 * size for size in study.near)]
        for sizes in dict.fromkeys(self._at(max(n, 1) for n in wanted) for wanted in choices):
            if count and study.space.elements(sizes) <= MOST_ELEMENTS // 4:
                yield Wish((sizes,), repeats=True)
        if (batch := study.batch_axis) is not None:
            yield Wish((moved(study.home, batch, 0),))

    def _of_axis(self, position: int) -> Iterator[Wish]:
        size = self._axes[position].size
        short = [size + 1, 1, 67, 2, 2 * size + 3, size - 1, 17, 131, 3, 96, 2 * size]
        short = [n for n in dict.fromkeys(short) if 0 < n < _LONG[0]]
        long = sorted({*_LONG, *(n for n in (size + 1, 2 * size + 3) if n >= _LONG[0])})
        for turn, wanted in enumerate(short):
            # A lane that is masked with 0 shows in a maximum only if all the others are negative.
            style = "negative" if turn % 3 == 2 else ORDINARY
            yield Wish(self._with(position, wanted), self._all(style))
        tensors = self._study.example.tensors
        along = [name for name, _ in self._axes[position].rates if name in self._free]
        halves = [name for name in along if is_half(tensors[name].values.dtype)]
        for turn, wanted in enumerate(long):
            sizes = self._with(position, wanted)
            if halves and wanted > _LONG[0]:
                yield Wish(sizes, self._all("alike") | {halves[0]: FADING}, long_axis=position)
            yield Wish(sizes, self._all("alike"), long_axis=position)
            if turn % 2 == 0 and wanted < _LONG[-1]:
                yield Wish(sizes, long_axis=position)

    def _of_values(self) -> Iterator[Wish]:
        study = self._study
        if not self._free:
            return
        largest = max(self._free, key=lambda name: study.example.tensors[name].values.size)
        others = [name for name in self._free if name != largest]
        for turn, style in enumerate(self._styles):
            sizes = (study.home,) if turn % 4 else (study.near,)
            yield Wish(sizes, {largest: style} if style in LONE_STYLES else self._all(style))
            yield Wish((*self._with_a_line(turn), study.home), {largest: style})
            if others:
                yield Wish((study.home,), {others[turn % len(others)]: style})

    def _with_a_line(self, turn: int) -> tuple[Sizes, ...]:
        """A few lines that end inside a second or third block."""
        if (inner := self._study.inner_axis) is None:
            return ()
        length = 301 if self._styles[turn].startswith(("runs", "ramp", "causal")) else 75
        sizes = moved(self._study.home, inner, self._axes[inner].near(length))
        is_small = self._study.space.elements(sizes) <= MOST_ELEMENTS // 16
        return (sizes,) * is_small + self._with(inner, length)

    def _of_layouts(self) -> Iterator[Wish]:
        for layout in self._layouts:
            yield Wish((self._study.near,), layouts=dict.fromkeys(self._tensors, layout))
            for name in self._tensors[:6]:
                yield Wish((self._study.home,), layouts={name: layout})

    def _of_numbers(self) -> Iterator[Wish]:
        for name, values in self._study.numbers.items():
            for value in values:
                yield Wish((self._study.home,), numbers={name: value})
                if isinstance(value, float | np.floating):  # an epsilon shows beside small values
                    yield Wish((self._study.home,), self._all("small"), numbers={name: value})

    def _random(self) -> Wish:
        rng, study = self._rng, self._study
        wanted = [rng.pick(size, rng.between(1, 9), rng.pick(*VECTOR_SIZES)) for size in study.home]
        while (
            study.space.elements(self._at(wanted)) > MOST_ELEMENTS // 32
            and max(wanted, default=0) > 4
        ):
            wanted[wanted.index(max(wanted))] //= 3
        style = rng.pick(*self._styles)
        styled = [name for name in self._free if rng.happens(0.4)]
        return Wish(
            (self._at(wanted), study.home),
            dict.fromkeys(styled[:1] if style in LONE_STYLES else styled, style),
            {
                n: rng.pick(*self._layouts)
                for n in self._tensors
                if self._layouts and rng.happens(0.3)
            },
            {n: rng.pick(*values) for n, values in study.numbers.items() if rng.happens(0.3)},
        )
