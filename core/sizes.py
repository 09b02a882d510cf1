"""Sizes that stand for a model's dynamic dims, so that one plan serves many shapes.

A `Size` is a polynomial in those dims. It passes for an int, and a comparison gives what it would
for one example of the dims. Each such answer is kept as a guard: rules and passes would have done
the same for any other values that meet the guards."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeGuard, TypeVar, cast

from .errors import OpError, Unsupported

Monomial = tuple[int, ...]  # the numbers of its factors, in order
Terms = dict[Monomial, int]
_Plan = TypeVar("_Plan")


class NotGeneral(Exception):
    """A size was needed as a plain number, as for the length of an array."""


class Symbols:
    """The sizes of one plan, and its guards."""

    def __init__(self, example: Mapping[str, int]) -> None:
        # A factor is a dim's name, or the operands of a division that leaves a remainder.
        self.factors: list[str | tuple[int, int]] = [*example]
        self.guards: dict[Size, set[int]] = {}  # the signs that each may have
        self.is_general = True  # kept here, since a library may swallow `NotGeneral`
        self.is_needed = False  # in an export, which cannot plan for each size instead
        self.example = Values(self, example)
        self._made: dict[frozenset[tuple[Monomial, int]], Size] = {}
        self._quotients: dict[tuple[int, int], int] = {}
        self.dims = {name: self.size({(number,): 1}) for number, name in enumerate(example)}

    def size(self, terms: Terms) -> int:
        """A plain int if it is constant. Equal polynomials are one object."""
        terms = {monomial: count for monomial, count in terms.items() if count}
        if terms.keys() <= {()}:
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._made:
            self._made[key] = Size(self, terms)
        return cast(int, self._made[key])

    def values(self, dims: Mapping[str, int]) -> Values | None:
        """None unless these values of the dims meet every guard."""
        values = Values(self, dims)
        try:
            holds = all(_sign(values(size)) in signs for size, signs in self.guards.items())
        except (ZeroDivisionError, KeyError):
            return None
        return values if holds else None

    def planned(self, plan: Callable[[], _Plan]) -> _Plan | None:
        """None if it takes plain sizes to make that plan, or to word its refusal."""
        with contextlib.suppress(NotGeneral, OpError, Unsupported):
            made = plan()
            return made if self.is_general else None
        return None

    def quotient(self, a: int, b: int) -> int:
        """`a // b`. What does not divide evenly becomes a new factor."""
        if not is_symbolic(b):
            whole = {monomial: count // b for monomial, count in _terms(a).items()}
            rest = a - self.size(whole) * b
            return self.size(whole) + (self._factor(rest, b) if _is_size(rest) else 0)
        if not b:
            raise ZeroDivisionError
        lead, count = max(_terms(b).items(), key=_degree)
        whole, rest = {}, a
        while _is_size(rest):
            monomial, times = max(rest.terms.items(), key=_degree)
            if times % count or not Counter(lead) <= Counter(monomial):
                break
            whole[tuple((Counter(monomial) - Counter(lead)).elements())] = times // count
            rest = a - self.size(whole) * b
        times = self.example(rest) // self.example(b)
        left = rest - times * b
        if _seems_natural(left) and _seems_natural(b - 1 - left) and 0 <= left < b:
            return self.size(whole) + cast(int, times)
        return self.size(whole) + self._factor(rest, b)

    def _factor(self, a: int, b: int) -> int:
        if (a, b) not in self._quotients:
            self.factors.append((a, b))
            self._quotients[a, b] = self.size({(len(self.factors) - 1,): 1})
        return self._quotients[a, b]


class Values:
    """Gives each size its value for some values of the dims. Anything else is given back."""

    def __init__(self, symbols: Symbols, dims: Mapping[str, int]) -> None:
        self._factors, self._dims = symbols.factors, dims
        self._known: dict[Size, int] = {}

    def __call__(self, size: Any) -> Any:
        if type(size) is not Size:
            return size
        if size not in self._known:
            terms = size.terms.items()
            self._known[size] = sum(n * math.prod(map(self._of, each)) for each, n in terms)
        return self._known[size]

    def _of(self, number: int) -> int:
        factor = self._factors[number]
        return self._dims[factor] if isinstance(factor, str) else self(factor[0]) // self(factor[1])


def _arithmetic(function: Callable[[Size, int], int]) -> Callable[[Size, Any], int]:
    def apply(self: Size, other: Any) -> int:
        key = function, other if type(other) in (int, Size) else self.integer(other)
        if key not in self.results:
            self.results[key] = function(self, key[1])
        return self.results[key]

    return apply


def _comparison(*signs: int) -> Callable[[Size, Any], bool]:
    """`signs` are those of the difference for which it holds."""

    def compare(self: Size, other: Any) -> bool:
        if type(other) not in (int, Size):
            return guarded(self, other)
        if (guarded, other) not in self.results:
            self.results[guarded, other] = guarded(self, other)
        return cast(bool, self.results[guarded, other])

    def guarded(self: Size, other: Any) -> bool:
        if not isinstance(other, int | float) and not hasattr(other, "__index__"):
            return cast(bool, NotImplemented)
        if isinstance(other, float) and not other.is_integer():
            return -_sign(other) in signs if math.isinf(other) else self.refuse()
        difference = self - (int(other) if isinstance(other, float) else other)
        holds = _sign(self.symbols.example(difference)) in signs
        if _is_size(difference):
            allowed = self.symbols.guards.setdefault(difference, {-1, 0, 1})
            (allowed.intersection_update if holds else allowed.difference_update)(signs)
        return holds

    return compare


def _sum(a: Size, b: int) -> int:
    terms = Counter(a.terms)
    terms.update(_terms(b))
    return a.symbols.size(terms)


def _product(a: Size, b: int) -> int:
    terms: Counter[Monomial] = Counter()
    for left, m in a.terms.items():
        for right, n in _terms(b).items():
            terms[tuple(sorted(left + right))] += m * n
    return a.symbols.size(terms)


class Size:
    """Its type is given as int everywhere else, and `isinstance` agrees. It is no subclass, as then
    NumPy and `range` would take the example's value with no guard."""

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.results: dict[tuple[object, int], int] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        self.symbols.is_general = False
        raise NotGeneral(str(self))

    def integer(self, other: Any) -> int:
        return operator.index(other) if hasattr(other, "__index__") else self.refuse()

    __add__ = __radd__ = _arithmetic(_sum)
    __sub__ = _arithmetic(lambda a, b: _sum(a, -b))
    __rsub__ = _arithmetic(lambda a, b: -a + b)
    __mul__ = __rmul__ = _arithmetic(_product)
    __floordiv__ = _arithmetic(lambda a, b: a.symbols.quotient(cast(int, a), b))
    __rfloordiv__ = _arithmetic(lambda a, b: a.symbols.quotient(b, cast(int, a)))
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
    __eq__, __ne__ = _comparison(0), _comparison(-1, 1)
    __lt__, __le__ = _comparison(-1), _comparison(-1, 0)
    __gt__, __ge__ = _comparison(1), _comparison(0, 1)
    __hash__ = object.__hash__
    __index__ = __int__ = __float__ = __array__ = __reduce_ex__ = refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lshift__ = __rlshift__ = refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __rshift__ = __rrshift__ = refuse

    def __pos__(self) -> int:
        return cast(int, self)

    __trunc__ = __floor__ = __ceil__ = __round__ = __pos__

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else cast(int, self)

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        """As Python would compute it."""

        def factor(number: int) -> str:
            made = self.symbols.factors[number]
            return made if isinstance(made, str) else f"(({made[0]}) // ({made[1]}))"

        terms = sorted(self.terms.items(), key=_degree, reverse=True)
        parts = ([str(n)] * (n != 1 or not each) + [*map(factor, each)] for each, n in terms)
        return " + ".join(map("*".join, parts))


class _Real:
    """A size as a float, which can only be compared."""

    def __init__(self, size: Size) -> None:
        self.size = size

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        self.size.refuse()

    @staticmethod
    def _by(test: Callable[[Any, Any], bool]) -> Callable[[_Real, Any], bool]:
        return lambda a, b: test(a.size, b.size if type(b) is _Real else b)

    __eq__, __ne__ = _by(operator.eq), _by(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_by, (operator.lt, operator.le, operator.gt, operator.ge))
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __bool__ = __int__ = __float__ = __array__ = _refuse


def as_float(number: float) -> float:
    is_exact = _is_size(number) and abs(number) < 2**53
    return cast(float, _Real(cast(Size, number))) if is_exact else float(number)


def is_symbolic(*numbers: object) -> bool:
    return not {Size, _Real}.isdisjoint(map(type, numbers))


def must_stay_symbolic(*numbers: object) -> bool:
    return any(_is_size(each) and each.symbols.is_needed for each in numbers)


def example_of(size: Any) -> Any:
    """Its value in the example, unguarded."""
    return size.symbols.example(size) if type(size) is Size else size


def is_at_least(count: int, least: int) -> bool:
    """For a choice that bears only on speed. A symbolic count is taken to be large, unguarded."""
    return is_symbolic(count) or count >= least


def _is_size(number: object) -> TypeGuard[Any]:
    return type(number) is Size


def _terms(size: int) -> Terms:
    return size.terms if _is_size(size) else {(): size}


def _seems_natural(size: int) -> bool:
    """Whether it is 0 or more wherever each factor is 2 or more, so a guard costs no plan."""
    shifted: Counter[Monomial] = Counter()  # with 2 + x for each factor x
    for monomial, count in _terms(size).items():
        for kept in range(len(monomial) + 1):
            for factors in itertools.combinations(monomial, kept):
                shifted[factors] += count << (len(monomial) - kept)
    return all(count >= 0 for count in shifted.values())


def _degree(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    return len(term[0]), term[0][::-1]


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)
