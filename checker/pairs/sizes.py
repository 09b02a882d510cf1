"""Which sizes of an example can move, and which must move together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from .calls import Call
from .declared import Declared, Place

Sizes = tuple[int, ...]  # of each axis
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_PROBES = 400
_MOST_PARTED = 3  # places, in a part of a group that is found by trying every subset
_SMALLEST_LINKED = 4  # a smaller integer argument is more likely a dim than a size


@dataclass(frozen=True)
class Axis:
    """One way in which the sizes can move. Each place moves by its rate times as much."""

    size: int  # in the example
    rates: dict[Place, Fraction]
    numbers: tuple[str, ...] = ()  # integer arguments that are this size
    step: int = 1
    is_parted: bool = False  # from an equal size, which a kernel may rely on

    def near(self, wanted: int) -> int:
        """The first size from `wanted` on that is a whole number of steps from the example's."""
        return wanted + (self.size - wanted) % self.step


@dataclass
class Space:
    example: Call
    axes: list[Axis] = field(default_factory=list)
    counts: dict[str, str] = field(default_factory=dict)  # integers that are a tensor's numel

    @property
    def original(self) -> Sizes:
        return tuple(axis.size for axis in self.axes)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        shapes = {name: list(held.shape) for name, held in self.example.tensors.items()}
        for axis, size in zip(self.axes, sizes, strict=True):
            for (name, dim), rate in axis.rates.items():
                shapes[name][dim] += int(rate * (size - axis.size))
        return {name: tuple(max(n, 0) for n in shape) for name, shape in shapes.items()}

    def numbers(self, sizes: Sizes) -> dict[str, Any]:
        """Those that follow from the sizes."""
        shapes = self.shapes(sizes)
        found = {number: math.prod(shapes[name]) for number, name in self.counts.items()}
        return found | {
            n: size for a, size in zip(self.axes, sizes, strict=True) for n in a.numbers
        }

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes).values()))

    def resized(self, call: Call, sizes: Sizes) -> Call:
        """Of a call whose tensors have these sizes already."""
        is_empty = any(not held.values.size for held in call.tensors.values())
        return replace(
            call,
            numbers=call.numbers | self.numbers(sizes),
            sizes=sizes,
            may_refuse=is_empty or self._is_parted(sizes),
            is_degenerate=any(n <= 1 < a.size for a, n in zip(self.axes, sizes, strict=True)),
        )

    def _is_parted(self, sizes: Sizes) -> bool:
        parted = [(a.size, n) for a, n in zip(self.axes, sizes, strict=True) if a.is_parted]
        is_one_moved = any(was == 1 != now for was, now in parted)
        return is_one_moved or len(set(parted)) > len(dict(parted))


def moved(sizes: Sizes, position: int, size: int) -> Sizes:
    return (*sizes[:position], size, *sizes[position + 1 :])


Accepts = Callable[[Space, Sizes], bool]


class Learner:
    """Asks the reference about one group of equal sizes after another, the largest first."""

    def __init__(self, example: Call, declared: Declared, accepts: Accepts) -> None:
        self._example, self._declared, self._accepts = example, declared, accepts
        self._probes = 0
        self._integers = {
            name: int(value)
            for name, value in example.numbers.items()
            if is_integer(value) and name not in declared.constant
        }
        self.space = Space(example)
        self.small: Sizes = ()  # that were accepted; with these, later questions are quick
        numels = {held.values.size: name for name, held in example.tensors.items()}
        sizes = {size for held in example.tensors.values() for size in held.shape}
        for name, value in self._integers.items():
            if value >= _SMALLEST_LINKED and value in numels and value not in sizes:
                self.space.counts[name] = numels[value]

    def learn(self) -> Space:
        groups = self._groups()
        stuck = [group for group in groups if not self._try_parts(group)]
        for group in stuck:
            if not self._is_moving(group):
                self._try_with_others(group, groups)
        self._try_batch_of_one()
        for group in groups:
            self._try_one_group(group[0])
        return self.space

    def _size(self, place: Place) -> int:
        return self._example.tensors[place[0]].shape[place[1]]

    def _is_moving(self, group: Sequence[Place]) -> bool:
        return any(place in axis.rates for axis in self.space.axes for place in group)

    def _groups(self) -> list[list[Place]]:
        declared, groups = self._declared, dict[Any, list[Place]]()
        named = {self._size(place): name for place, name in declared.names.items()}
        for name, held in self._example.tensors.items():
            has_pattern = name in declared.params and declared.params[name].pattern is not None
            for dim, size in enumerate(held.shape):
                key = declared.names.get(
                    (name, dim), size if has_pattern else named.get(size, size)
                )
                if size > 1 or (name, dim) in declared.names:
                    groups.setdefault(key, []).append((name, dim))
        free = [
            [place for place in group if place not in declared.pinned] for group in groups.values()
        ]
        return sorted(filter(None, free), key=lambda group: -self._size(group[0]))

    def _try_parts(self, group: list[Place]) -> bool:
        """Whether any of the group can move. It is parted only where a tensor has the size twice,
        as a square example hides a swap of two strides, or where it cannot move as one."""
        is_named = any(place in self._declared.names for place in group)
        is_square = len({name for name, _ in group}) < len(group)
        before = (list(self.space.axes), self.small)
        is_whole = self._try(self._axes(group))
        if is_named or len(group) == 1 or (is_whole and not is_square):
            return is_whole
        whole = (list(self.space.axes), self.small)
        self.space.axes, self.small = before
        steps = [whole[0][-1].step] if is_whole else [1]
        rest = list(group)
        for part in self._parts(group):
            is_free = set(part) <= set(rest) and len(part) < len(group)
            if is_free and self._try(self._axes(part, is_whole, steps)):
                rest = [place for place in rest if place not in part]
        if rest and len(rest) < len(group) and self._try(self._axes(rest, is_whole)):
            rest = []
        if is_whole and rest:
            self.space.axes, self.small = whole
        return self._is_moving(group)

    def _parts(self, group: list[Place]) -> Iterator[list[Place]]:
        def from_end(place: Place) -> int:
            return self._example.tensors[place[0]].values.ndim - place[1]

        for position in sorted(set(map(from_end, group))):
            yield [place for place in group if from_end(place) == position]
        for count in range(1, _MOST_PARTED + 1):
            yield from map(list, itertools.islice(itertools.combinations(group, count), 20))

    def _axes(
        self, places: Sequence[Place], is_parted: bool = False, steps: Sequence[int] | None = None
    ) -> Iterator[Axis]:
        """Integers that equal the size move with it if they may, as a kernel may rely on them."""
        size = self._size(places[0])
        taken = {name for axis in self.space.axes for name in axis.numbers}
        equal = tuple(n for n, value in self._integers.items() if value == size and n not in taken)
        choices = [equal, ()] if size >= _SMALLEST_LINKED else [(), equal]
        choices += [(name,) for name in equal]
        divisors = sorted({*_STEPS, 3, *(n for n in self._integers.values() if n > 0)})
        for step in steps or [n for n in divisors if size % n == 0]:
            for numbers in dict.fromkeys(choices):
                yield Axis(size, dict.fromkeys(places, Fraction(1)), numbers, step, is_parted)

    def _try_with_others(self, group: list[Place], groups: list[list[Place]]) -> None:
        """A size may be a multiple of others, or so much more than another."""
        size = self._size(group[0])
        others = [g for g in groups if g is not group]
        related = [
            g for g in others if max(size, self._size(g[0])) % min(size, self._size(g[0])) == 0
        ]
        stuck = [g for g in related if not self._is_moving(g)]
        ways = [([g], True) for g in related] + [(stuck, True)] * (len(stuck) > 1)
        for partners, is_ratio in ways + [([g], False) for g in others]:
            places = [place for partner in partners for place in partner]
            rates = {p: Fraction(self._size(p), size) if is_ratio else Fraction(1) for p in places}
            step = math.lcm(*(rate.denominator for rate in rates.values()))
            axes = self._axes(group, steps=[step, 2 * step])
            if self._try(replace(axis, rates=axis.rates | rates) for axis in axes):
                return

    def _try_batch_of_one(self) -> None:
        """Other sizes of 1 are there to be broadcast."""
        tensors = self._example.tensors
        rank = max((held.values.ndim for held in tensors.values()), default=0)
        first = [(name, 0) for name, held in tensors.items() if held.values.ndim == rank > 1]
        if first and self._size(first[0]) == 1 and not self._is_moving(first):
            every = [(name, 0) for name, held in tensors.items() if held.shape[:1] == (1,)]
            for places in ([p for p in first if self._size(p) == 1], every):
                if not self._declared.pinned & set(places) and self._try(self._axes(places, True)):
                    return

    def _try_one_group(self, members: Place) -> None:
        """A 1 counts groups, as of heads, if the size at its place in another tensor must be a
        multiple of it. A 1 that is broadcast takes no divisor, and a free one takes any size."""
        (name, dim), size, tensors = members, self._size(members), self._example.tensors
        rank = tensors[name].values.ndim
        places = [(other, dim) for other, held in tensors.items() if held.values.ndim == rank]
        ones = [place for place in places if self._size(place) == 1]
        divisor = next((n for n in range(2, math.isqrt(size) + 1) if size % n == 0), None)
        if not ones or not divisor or self._is_moving(ones) or self._declared.pinned & set(places):
            return
        alone = Axis(1, dict.fromkeys(ones, Fraction(1)), is_parted=True)
        space = replace(self.space, axes=[*self.space.axes, alone])
        others = zip(self.space.axes, self.small, strict=True)
        sizes = tuple(axis.size if members in axis.rates else n for axis, n in others)
        stranger = next(n for n in itertools.count(2) if size % n)
        if self._accepts(space, (*sizes, divisor)) and not self._accepts(space, (*sizes, stranger)):
            rates = {place: Fraction(self._size(place)) for place in places}
            self.space = replace(space, axes=[*self.space.axes, replace(alone, rates=rates)])
            self.small = (*sizes, 1)

    def _try(self, axes: Iterator[Axis]) -> bool:
        """Keeps the first that the reference accepts."""
        shapes = self.space.shapes(self.small).values()
        present = {size for shape in shapes for size in shape}
        for axis in axes:
            space = replace(self.space, axes=[*self.space.axes, axis])
            for size in _questions(axis, present):
                self._probes += 1
                if self._probes <= _MOST_PROBES and self._accepts(space, (*self.small, size)):
                    self.space, self.small = space, (*self.small, min(size, axis.size))
                    return True
        return False


def _questions(axis: Axis, present: set[int]) -> Iterator[int]:
    """A small size, a larger one and a smaller one. Each is an odd number of steps from the
    example's, and differs from the call's other sizes, lest it be accepted by chance."""
    to_small = (axis.size - 20) // axis.step - 1 | 1
    for counts in ([-to_small, 2 - to_small] * (to_small > 7), [1, 3, 5], [-1, -3]):
        sizes = (axis.size + count * axis.step for count in counts)
        yield from itertools.islice((n for n in sizes if n > 1 and n not in present), 1)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
