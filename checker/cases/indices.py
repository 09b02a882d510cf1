"""Fills the tensors whose values an op's rules or subscripts restrict.

They start as zeros. First, patterns are tried until no rule is broken, as `sum(lengths.data) == L`
is. Then each tensor in turn takes a pattern, stretched as far as the op accepts. The rules and the
subscripts' checks are the only judge."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, Array
from opforge.core.binding import Arguments
from opforge.core.nest_checks import check_subscripts
from opforge.core.op import OpDef
from opforge.core.refusals import Refusal

from ..nest_work import NestWork
from ..tensors import is_float, tensors_in
from .candidate import is_affordable
from .index_patterns import FOR_COUNTS, FOR_INDICES, FOR_OFFSETS, Pattern
from .index_roles import WHOLE, Part, Role, roles_of
from .rng import Rng
from .traced_rules import Trace, trace_rules

Score = tuple[int, int]  # how many rules are broken, and how early. Lower is better.

_ACCEPTED: Score = (0, 0)
_STRAYS: Score = (0, 1)
_MOST_REPAIRS = 8
_SINGLE_CHANGES = 16
# A search ends after so many comparisons of the rules, each worth so many steps in NumPy.
_BUDGET, _STEPS_PER_COMPARISON = 200_000, 40
_HIGHEST = 1 << 20
_EIGHTHS = 8  # what a float is counted in


@dataclass(frozen=True)
class _Slot:
    name: str
    part: Part = WHOLE


def solve_indices(op: OpDef, arguments: Arguments, free: Collection[str], rng: Rng) -> None:
    search = IndexSearch(op, arguments, free, rng)
    if search.make_valid():
        search.make_interesting()


class IndexSearch:
    """Replaces some of the `free` arguments of a call."""

    def __init__(self, op: OpDef, arguments: Arguments, free: Collection[str], rng: Rng) -> None:
        self._op, self._call, self._rng = op, arguments, rng
        self._roles = roles_of(op)
        self._drawn: dict[str, Array] = {
            name: x
            for name, x in arguments.items()
            if name in free and isinstance(x, np.ndarray) and x.size and x.dtype.kind not in "bc"
            if name in self._roles or not is_float(x)
        }
        self._read = set(self._roles)
        self._bounds: dict[str, tuple[int, int]] = {}
        self._limited: set[str] = set()  # those that the op was seen to restrict
        self._trace, self._spent = Trace(), 0.0
        self._numbers = [n for n in arguments.values() if type(n) is int and abs(n) < _HIGHEST]
        self._sizes = sorted({2, *(n for x in tensors_in(arguments) for n in x.shape)})

    def make_valid(self) -> bool:
        """If it cannot, the call is left as it was."""
        self._call.update({name: np.zeros_like(x) for name, x in self._drawn.items()})
        if self._drawn and self._repair():
            return True
        self._call.update(self._drawn)
        return False

    def make_interesting(self) -> list[Array]:
        """Gives the tensors whose values must now be kept."""
        repaired = set(self._limited)
        slots = [_Slot(name, part) for name in self._names() for part in self._role(name).parts]
        # What bounds a loop comes first, since it decides which of the others are read.
        slots.sort(key=lambda s: not (self._role(s.name).counts or self._role(s.name).is_offsets))
        stuck = [slot for slot in slots if not self._stretch(slot, shares=slot != slots[-1])]
        for slot in stuck:
            if slot.name not in repaired and not self._stretch(slot, shares=False):
                self._change_singly(slot)
        for slot in slots:
            self._add_padding(slot)
        kept = []
        for name, drawn in self._drawn.items():
            is_needed = name in self._limited or self._role(name).counts
            if is_needed or (name in self._read and self._rng.happens(0.5)):
                kept.append(self._call[name])
            elif name not in self._read or is_float(drawn):
                self._spent = 0  # zeros in its place would hide what the kernel computes
                self._put(_Slot(name), drawn)
        return kept

    def _names(self) -> list[str]:
        return self._rng.shuffled(name for name in self._drawn if name in self._read)

    def _role(self, name: str) -> Role:
        return self._roles.get(name, Role())

    # Asking the op

    def _score(self, call: Arguments) -> Score:
        described = self._op.described(call)
        self._trace = trace = trace_rules(self._op, described)
        self._read |= trace.read
        self._spent += len(trace.sides)
        score = _ACCEPTED
        if trace.breaches or not trace.is_complete:
            reached = sum(site[0] for site in trace.breaches if site)
            score = len(trace.breaches) + (not trace.is_complete), -reached
        elif not is_affordable(self._op, call, trace.plan):
            score = _STRAYS
        elif self._op.body.nest and trace.plan.operands:
            steps = NestWork(self._op.body.nest, trace.plan).steps_to_check
            self._spent += steps / _STEPS_PER_COMPARISON
            try:
                check_subscripts(self._op.body.nest, trace.plan)
            except (Refusal, MemoryError):
                score = _STRAYS
        for name in self._drawn:
            if bounds := described[name].bounds:
                self._bounds[name] = max(b[0] for b in bounds), min(b[1] for b in bounds)
        return score

    def _with(self, slot: _Slot, values: Array) -> Arguments:
        changed = self._call[slot.name].copy()
        with np.errstate(all="ignore"):
            changed[slot.part] = values
        return {**self._call, slot.name: changed}

    def _put(self, slot: _Slot, values: Array) -> bool:
        """If the op accepts that."""
        call = self._with(slot, values)
        is_accepted = self._spent < _BUDGET and self._score(call) == _ACCEPTED
        if is_accepted:
            self._call.update(call)
        return is_accepted

    # Patterns

    def _unit(self, slot: _Slot) -> int:
        return _EIGHTHS if is_float(self._call[slot.name]) else 1

    def _patterns(self, slot: _Slot) -> list[Pattern]:
        role = self._role(slot.name)
        weights = FOR_OFFSETS if role.is_offsets else FOR_COUNTS if role.counts else FOR_INDICES
        return sorted(weights, key=lambda each: self._rng.numpy.exponential() / weights[each])

    def _filler(self, slot: _Slot, pattern: Pattern, low: int) -> Callable[[int], Array]:
        """Gives the values for a top."""
        seed, unit = self._rng.between(0, 2**62), self._unit(slot)
        shape = np.shape(self._call[slot.name][slot.part])

        def values(top: int) -> Array:
            numbers = pattern(np.random.default_rng(seed), shape, low, top)
            return numbers if unit == 1 else numbers / unit

        return values

    def _highest(self, slot: _Slot) -> int:
        """Above any bound that sizes are likely to set."""
        factors = sorted([*self._sizes, *self._numbers, self._sizes[-1]])[-3:]
        highest = min(math.prod(max(n, 2) for n in factors) + 2, _HIGHEST) * self._unit(slot)
        dtype = DTYPE_NAMES[self._call[slot.name].dtype]
        return min(highest, dtypes.integer_range(dtype)[1] if dtype in dtypes.INTEGERS else 60_000)

    # Making the call valid

    def _repair(self) -> bool:
        score = self._score(self._call)
        if score == _STRAYS and not is_affordable(self._op, self._call, self._trace.plan):
            return False
        for _ in range(_MOST_REPAIRS):
            if score == _ACCEPTED:
                return True
            sides = [n for site in self._trace.breaches if site for n in self._trace.sides[site]]
            wanted = [n for n in sides if type(n) is int and 0 < n < _HIGHEST]
            for name, call in self._repairs(wanted):
                if self._spent > _BUDGET:
                    return False
                if (after := self._score(call)) < score:
                    self._call.update(call)
                    self._limited.add(name)
                    score = after
                    break
            else:
                return False
        return score == _ACCEPTED

    def _repairs(self, wanted: list[int]) -> Iterable[tuple[str, Arguments]]:
        """Calls with one tensor refilled, up to a number that a broken rule compares with."""
        for name in self._names():
            slot = _Slot(name)
            lowest, highest = self._bounds.get(name, (0, _HIGHEST))
            for low in dict.fromkeys([max(lowest, 0), max(lowest, 1)]):
                tops = [*wanted, *[highest] * (highest < _HIGHEST), *(n - 1 for n in wanted), low]
                for top in dict.fromkeys(top for top in tops if top >= low):
                    for pattern in self._patterns(slot):
                        values = self._filler(slot, pattern, low)(top * self._unit(slot))
                        yield name, self._with(slot, values)

    # Making it interesting

    def _stretch(self, slot: _Slot, shares: bool) -> bool:
        """With `shares`, it may leave room for another, as in `start[b] + length[b] <= L`."""
        lowest, highest = (0, _HIGHEST)
        if slot.part == WHOLE:
            lowest, highest = self._bounds.get(slot.name, (lowest, highest))
        low = lowest if lowest > 0 or (lowest > -_HIGHEST and self._rng.happens(0.5)) else 0
        for pattern in self._patterns(slot):
            values = self._filler(slot, pattern, low)
            if low <= highest < _HIGHEST and self._put(slot, values(highest)):
                self._limited.add(slot.name)
                return True
            if not self._put(slot, values(low + 1)):
                self._limited.add(slot.name)
                continue
            top = self._highest_top(slot, values, low + 1)
            if top is None:
                top = min((self._sizes[-1] + 2) * self._unit(slot), self._highest(slot))
                self._put(slot, values(self._rng.pick(top, min(top, 9 * self._unit(slot)))))
                return True
            self._limited.add(slot.name)
            if shares and self._rng.happens(0.25):
                self._put(slot, values(self._rng.between(low + 1, top)))
            if top > self._unit(slot) > 1 and self._rng.happens(0.5):
                self._put(slot, np.floor(self._call[slot.name][slot.part]))
            return True
        return False

    def _highest_top(self, slot: _Slot, values: Callable[[int], Array], low: int) -> int | None:
        """The slot is left with its values. None if there is no limit."""

        def is_refused(top: int) -> bool:
            return not self._put(slot, values(top))

        unit, highest = self._unit(slot), self._highest(slot)
        if self._spent < _BUDGET and self._score(self._with(slot, values(highest))) == _ACCEPTED:
            return None
        # The limit is mostly a size, or next to one.
        near = {n * unit + step for n in self._sizes for step in (-1, 0, 1)}
        marks = [low, *sorted(n for n in near if low < n < highest), highest]
        found = bisect.bisect(marks, False, 1, len(marks) - 1, key=is_refused)
        between = range(marks[found - 1] + 1, marks[found])
        return between.start - 1 + bisect.bisect(between, False, key=is_refused)

    def _change_singly(self, slot: _Slot) -> None:
        """For a rule that no pattern meets, such as one between the elements of two tensors."""
        for _ in range(_SINGLE_CHANGES):
            values = np.array(self._call[slot.name][slot.part])
            place = self._rng.between(0, values.size - 1)
            values.flat[place] = np.array(
                self._rng.between(0, self._rng.pick(*self._sizes))
            ).astype(values.dtype)
            self._put(slot, values)

    def _add_padding(self, slot: _Slot) -> None:
        """Values that an op may take to mean "none": -1, one past the end, or an argument's."""
        values = np.array(self._call[slot.name][slot.part])
        if self._rng.happens(0.5):
            padding = self._rng.pick(-1, -1, int(values.max()) + 1, *self._numbers * 2)
            chosen = self._rng.numpy.random(values.shape) < 0.3
            self._put(slot, np.where(chosen, padding, values))
