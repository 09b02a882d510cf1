"""A model's dynamic dims: their ranges, and their sizes as C computes them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opforge.core.sizes import Size, Symbols, Values, is_symbolic
from opforge.generator.rules.printing import c_number

Point = Mapping[str, int]  # a value for each dim, by its name in C
_MOST_POINTS = 1 << 16
_SMALL = 20  # kernels take other paths below about this size


@dataclass(frozen=True)
class Dim:
    name: str
    symbol: str  # as the model calls it
    lowest: int
    highest: int
    example: int


def points_of(dims: Sequence[Dim]) -> Iterator[Point]:
    """From the largest down. If they are too many: a coarse grid, each edge, and the diagonal."""
    ranges = [range(dim.highest, dim.lowest - 1, -1) for dim in dims]
    found: list[tuple[int, ...]] = []
    if are_few(dims):
        found += itertools.product(*ranges)
    else:
        each = round(_MOST_POINTS ** (1 / len(dims)) / 2)
        found += itertools.product(*(thinned(values[::-1], each)[::-1] for values in ranges))
        for d, values in enumerate(ranges):
            ends = [(other[0], other[-1]) for other in ranges]
            line = thinned(values[::-1], _MOST_POINTS >> len(dims))
            found += itertools.product(*ends[:d], line, *ends[d + 1 :])
            found += (tuple(min(max(n, x[-1]), x[0]) for x in ranges) for n in line)
    names = [dim.name for dim in dims]
    return (dict(zip(names, values, strict=True)) for values in dict.fromkeys(found))


def are_few(dims: Sequence[Dim]) -> bool:
    return math.prod(dim.highest - dim.lowest + 1 for dim in dims) <= _MOST_POINTS


def thinned(items: Sequence[Any], count: int) -> list[Any]:
    """About so many of them: the first few, the last, and others spread by their ratio."""
    if len(items) <= count:
        return [*items]
    count = max(count, 2)
    places = {round(len(items) ** (n / count)) - 1 for n in range(count + 1)}
    return [items[place] for place in sorted({*places, *range(min(_SMALL, count // 2))})]


def span_of(size: int, dims: Sequence[Dim]) -> tuple[int, int]:
    """Bounds on it. A dim that is symbolic is at least 2, as a plan has 1 for a plain number."""
    if not isinstance(size, Size):
        return size, size
    spans = []
    for monomial, count in size.terms.items():
        span = count, count
        for factor in map(size.symbols.factors.__getitem__, monomial):
            corners = [a * b for a in span for b in _span_of_factor(factor, dims)]
            span = min(corners), max(corners)
        spans.append(span)
    return sum(low for low, _ in spans), sum(high for _, high in spans)


def _span_of_factor(factor: str | tuple[int, int], dims: Sequence[Dim]) -> tuple[int, int]:
    if isinstance(factor, str):
        return next((max(dim.lowest, 2), dim.highest) for dim in dims if dim.name == factor)
    above, (low, high) = span_of(factor[0], dims), span_of(factor[1], dims)
    below = [n for n in (low, high, -1, 1) if n and low <= n <= high]
    corners = [a // b for a in above for b in below]
    return min(corners), max(corners)


def in_c(size: int) -> str:
    if not isinstance(size, Size):
        return c_number(size)

    def factor(number: int) -> str:
        made = size.symbols.factors[number]
        return made if isinstance(made, str) else f"the_quotient({in_c(made[0])}, {in_c(made[1])})"

    terms = sorted(size.terms.items(), key=lambda term: (-len(term[0]), term[0]))
    parts = ([c_number(n)] * (n != 1 or not each) + [*map(factor, each)] for each, n in terms)
    return " + ".join(map(" * ".join, parts)).replace("+ -", "- ")


_COMPARISONS: dict[tuple[int, ...], str] = {(-1,): "<", (0,): "==", (1,): ">"}
_COMPARISONS |= {(-1, 0): "<=", (0, 1): ">=", (-1, 1): "!="}


@dataclass(frozen=True)
class Domain:
    """The values of the dims that one plan serves."""

    dims: Sequence[Dim] = ()
    fixed: Point | None = None
    symbols: Symbols | None = None  # the other dims

    def prune(self) -> None:
        """Drops the guards that the dims' ranges make true."""
        guards = self.symbols.guards if self.symbols else {}
        for size, signs in [*guards.items()]:
            if signs >= signs_within(*span_of(size, self.dims)):  # type: ignore[arg-type]
                del guards[size]

    def values_at(self, point: Point) -> Any:
        """What gives each size its value there. None outside the domain."""
        if any(point[name] != value for name, value in (self.fixed or {}).items()):
            return None
        if self.symbols is None:
            return lambda value: value
        is_large = all(point[name] >= 2 for name in self.symbols.dims)
        return self.symbols.values(point) if is_large else None

    def most(self, size: int) -> int:
        return span_of(size, self.dims)[1] if is_symbolic(size) else size

    def conditions(self) -> list[str]:
        """In C."""
        self.prune()
        found = [f"{name} == {value}" for name, value in (self.fixed or {}).items()]
        if self.symbols:
            found += (f"{d.name} > 1" for d in self.dims if d.name in self.symbols.dims)
            for size, signs in self._telling_guards(self.symbols):
                found.append(f"{in_c(size)} {_COMPARISONS[tuple(sorted(signs))]} 0")
        return found

    def _telling_guards(self, symbols: Symbols) -> Iterator[tuple[Any, set[int]]]:
        """Where every point can be tried, only the guards that rule out one more."""
        own = [replace(d, lowest=max(d.lowest, 2)) for d in self.dims if d.name in symbols.dims]
        if not are_few(own):
            yield from symbols.guards.items()
            return
        left = [Values(symbols, point) for point in points_of(own)]
        for size, signs in symbols.guards.items():
            if len(meeting := [each for each in left if _sign(each(size)) in signs]) < len(left):
                left = meeting
                yield size, signs


def signs_within(low: int, high: int) -> set[int]:
    return set(range(_sign(low), _sign(high) + 1))


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
