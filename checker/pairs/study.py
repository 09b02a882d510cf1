"""What the reference teaches about one example, and the calls that follow from that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array

from ..cases.rng import Rng
from .calls import Call
from .contents import LIKE_EXAMPLE, ORDINARY, Contents
from .declared import Declared
from .numbers import other_values
from .outcomes import Reaction, Traits
from .session import Session
from .sizes import Learner, Sizes, Space, moved

LARGEST_EXAMPLE = 1 << 22  # elements; the comparison makes several copies in float64
_NEAR_ELEMENTS = 1 << 14
_HOME_ELEMENTS = 1 << 12
_HOME_OUTER = (6, 3, 5, 2, 4)


class Study:
    """`near` is the example's sizes, halved until a call is quick. `home` keeps only the innermost
    of those, for the many calls that vary something else."""

    def __init__(self, session: Session, example: Call, declared: Declared) -> None:
        self._session, self.example, self.declared = session, example, declared
        self.traits: Traits = session.traits_of(example, example.elements > LARGEST_EXAMPLE)
        self.contents = Contents(example, declared.constant, self.traits.overwrites)
        self._empty = sum(0 in held.shape for held in example.tensors.values())
        self.space = Learner(example, declared, self._accepts).learn()
        self.largest = self._halved(self.space.original, LARGEST_EXAMPLE)
        if example.elements > LARGEST_EXAMPLE:
            self._study_smaller()
        self.near = self._halved(self.largest, _NEAR_ELEMENTS)
        self.home = self._halved(self._thinned(self.near), _HOME_ELEMENTS)
        self._learn_domain()
        self.numbers = self._learn_numbers()

    @property
    def is_stuck(self) -> bool:
        has_sizes = any(held.values.size > 1 for held in self.example.tensors.values())
        return has_sizes and not (self.space.axes or self.declared.pinned)

    @property
    def inner_axis(self) -> int | None:
        return self._axis_of(-1)

    @property
    def batch_axis(self) -> int | None:
        return self._axis_of(0)

    def _axis_of(self, dim: int) -> int | None:
        """Of the largest tensor."""
        tensors = self.example.tensors
        name = max(tensors, key=lambda name: tensors[name].values.size, default=None)
        if name is None or not (rank := tensors[name].values.ndim):
            return None
        found = (n for n, axis in enumerate(self.space.axes) if (name, dim % rank) in axis.rates)
        return next(found, None)

    def call(
        self,
        rng: Rng,
        sizes: Sizes,
        styles: Mapping[str, str],
        layouts: Mapping[str, str],
        space: Space | None = None,
    ) -> Call | None:
        """None if an integer tensor has no values for these sizes."""
        space, tensors = space or self.space, {}
        shapes = space.shapes(sizes)
        for name, held in self.example.tensors.items():
            values = self.contents.drawn(rng, name, shapes, styles.get(name, ORDINARY))
            if values is None:
                return None
            layout = layouts.get(name)
            is_unfit = layout == "repeated" and (
                name in self.traits.written or name not in self.contents.free
            )
            tensors[name] = held.like(values, None if is_unfit else layout)
        return space.resized(replace(self.example, tensors=tensors), sizes)

    def redrawn_integers(self, sizes: Sizes) -> dict[str, Array | None]:
        rng, shapes = Rng(np.random.default_rng(0)), self.space.shapes(sizes)
        names = (n for n, held in self.example.tensors.items() if held.values.dtype.kind in "iu")
        return {name: self.contents.drawn(rng, name, shapes, ORDINARY) for name in names}

    def _react(self, sizes: Sizes, space: Space, styles: Mapping[str, str]) -> Reaction | None:
        call = self.call(Rng(np.random.default_rng(0)), sizes, styles, {}, space)
        return self._session.reaction(call) if call else None

    def _accepts(self, space: Space, sizes: Sizes) -> bool:
        styles = dict.fromkeys(self.contents.free, LIKE_EXAMPLE)
        is_empty = sum(0 in shape for shape in space.shapes(sizes).values()) > self._empty
        return not is_empty and self._react(sizes, space, styles) is not None

    def _halved(self, sizes: Sizes, most: int) -> Sizes:
        space, stuck = self.space, set[int]()
        while space.elements(sizes) > most and len(stuck) < len(sizes):
            # The innermost size matters most, so it gives way last.
            weights = [n / (16 if at == self.inner_axis else 1) for at, n in enumerate(sizes)]
            at = max(set(range(len(sizes))) - stuck, key=weights.__getitem__)
            smaller = moved(sizes, at, space.axes[at].near(max(sizes[at] // 2, 2)))
            is_slow = space.elements(smaller) > 4 * LARGEST_EXAMPLE and sizes[at] > 128
            if smaller[at] < sizes[at] and (is_slow or self._accepts(space, smaller)):
                sizes = smaller
            else:
                stuck.add(at)
        return sizes

    def _thinned(self, sizes: Sizes) -> Sizes:
        for at, axis in enumerate(self.space.axes):
            wanted = axis.near(_HOME_OUTER[at % len(_HOME_OUTER)])
            if at != self.inner_axis and wanted < sizes[at]:
                smaller = moved(sizes, at, wanted)
                sizes = smaller if self._accepts(self.space, smaller) else sizes
        return sizes

    def _study_smaller(self) -> None:
        """A large example was only tried, since each further run would cost as much."""
        sizes = self._halved(self.largest, LARGEST_EXAMPLE // 16)
        styles = dict.fromkeys(self.contents.free, LIKE_EXAMPLE)
        call = self.call(Rng(np.random.default_rng(0)), sizes, styles, {})
        self.traits = self._session.traits_of(call or self.example)

    def _learn_domain(self) -> None:
        """Finds the tensors, such as a variance, that cannot take ordinary values."""

        def is_fine(ordinary: list[str]) -> bool:
            styles = {name: LIKE_EXAMPLE for name in self.contents.free if name not in ordinary}
            reaction = self._react(self.home, self.space, styles)
            return reaction is not None and reaction.is_finite

        if not is_fine(self.contents.free) and is_fine([]):
            self.contents.narrow = {name for name in self.contents.free if not is_fine([name])}

    def _learn_numbers(self) -> dict[str, list[Any]]:
        """A number that the reference ignores is for tuning the kernel, and is left alone."""
        base = self.call(Rng(np.random.default_rng(0)), self.home, {}, {}) or self.example
        usual, found = self._session.reaction(base), {}
        linked = self.space.numbers(self.home)
        for name in self.example.numbers:
            if name in linked or name in self.declared.constant:
                continue
            values = other_values(self.example, name, self.declared.params.get(name))
            calls = (replace(base, numbers=base.numbers | {name: value}) for value in values)
            reactions = [self._session.reaction(call) for call in calls]
            is_float = isinstance(base.numbers[name], float)
            if any(each and (each != usual or is_float) for each in reactions):
                found[name] = [v for v, each in zip(values, reactions, strict=True) if each]
        return found
