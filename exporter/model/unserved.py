"""Finds the values of the dims that no plan serves, where they are too many to try one by one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opforge.core.sizes import Size, Symbols

from .dims import Dim, Domain, Point, signs_within, span_of

MOST_TESTS = 500_000  # which take about half a minute

Box = tuple[Dim, ...]  # a part of each dim's range


class TooIntricate(Exception):
    """The guards could not be settled within `MOST_TESTS`."""


@dataclass(frozen=True, eq=False)
class _Test:
    """Holds where `size - less` has one of these signs."""

    size: Size | str  # or a dim's name
    less: int
    signs: set[int]
    names: frozenset[str]  # of the dims that it depends on

    def signs_in(self, box: Box) -> set[int]:
        if isinstance(self.size, str):
            span = next((dim.lowest, dim.highest) for dim in box if dim.name == self.size)
        else:
            span = span_of(self.size, box)  # type: ignore[arg-type]
        return signs_within(span[0] - self.less, span[1] - self.less)


Tests = tuple[_Test, ...]  # all hold in a domain


class Search:
    """Halves the ranges until one domain holds a whole box, or none holds any of it."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        self._whole, self._budget = tuple(dims), MOST_TESTS
        # Guards on one dim alone are then settled once, whatever the values of the others.
        self._served: set[tuple[tuple[Tests, ...], Box]] = set()

    def outside(self, domains: Sequence[Domain]) -> Point | None:
        """A large point, or None if there is none."""
        return self._within(self._whole, [tuple(_tests_of(each)) for each in domains], None)

    def _within(self, box: Box, domains: Sequence[Tests], halved: str | None) -> Point | None:
        doubts = [x for tests in domains if (x := self._in_doubt(tests, box, halved)) is not None]
        if not doubts:
            return {dim.name: dim.highest for dim in box}
        if not all(doubts):
            return None
        names = {name for tests in doubts for test in tests for name in test.names}
        key = tuple(doubts), tuple(dim for dim in box if dim.name in names)
        if key in self._served:
            return None
        # Guards that tie dims together go first, or the others would be settled for each value.
        tied = max((test.names for tests in doubts for test in tests), key=len)
        deciding = (dim for dim in box if dim.name in tied)
        dim = max(deciding, key=lambda dim: dim.highest - dim.lowest)
        middle = (dim.lowest + dim.highest) // 2
        for half in replace(dim, lowest=middle + 1), replace(dim, highest=middle):
            if point := self._within(tuple(half if x is dim else x for x in box), doubts, dim.name):
                return point
        self._served.add(key)
        return None

    def _in_doubt(self, tests: Tests, box: Box, halved: str | None) -> Tests | None:
        """Those that may fail in the box. None if one fails in all of it."""
        left = []
        for test in tests:
            if halved is None or halved in test.names:
                self._budget -= 1
                if self._budget < 0:
                    raise TooIntricate
                if (signs := test.signs_in(box)).isdisjoint(test.signs):
                    return None
                if signs <= test.signs:
                    continue
            left.append(test)
        return tuple(left)


def _tests_of(domain: Domain) -> Iterator[_Test]:
    """In order, as a guard has a value only where those before it hold."""
    for name, value in (domain.fixed or {}).items():
        yield _Test(name, value, {0}, frozenset([name]))
    if symbols := domain.symbols:
        yield from (_Test(name, 1, {1}, frozenset([name])) for name in symbols.dims)
        for size, signs in symbols.guards.items():
            yield _Test(size, 0, signs, frozenset(_names_in(size, symbols)))


def _names_in(size: object, symbols: Symbols) -> Iterator[str]:
    for number in {n for each in size.terms for n in each} if isinstance(size, Size) else ():
        if isinstance(factor := symbols.factors[number], str):
            yield factor
        else:
            yield from (name for part in factor for name in _names_in(part, symbols))
