"""Reverse-mode differentiation of a loop nest's stores, as more stores.

First each array that is written after it has been read becomes a new array, so that every value
is still there for the way back. A scan's step is run again from the states that it began with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge.core.expr import Apply, Clause, Element, Expr, Index, Range, Reduce
from opforge.core.nest import ZERO, Store, Sweep, arrays_read, free_indices, is_fixed

from .calculus import NOUGHT, ChainRule, call, element_of, total
from .drafts import NoGradient
from .stores import Arrays, Stored, reads_renamed, with_reductions_stored


@dataclass
class Reversed:
    """The stores of the gradient: ahead of its sweep, in each step, and after it."""

    start: list[Store] = field(default_factory=list)
    step: list[Store] = field(default_factory=list)
    end: list[Store] = field(default_factory=list)
    # The arrays that outlive a step, each with the forward array that it is. `step` reads them as
    # they were before that step, and `start` as they were after the last.
    carried: dict[str, str] = field(default_factory=dict)


class Adjoints:
    def __init__(
        self,
        arrays: Arrays,
        sources: Mapping[str, str],
        seeds: Mapping[str, str],
        sweep: Sweep | None,
    ) -> None:
        """`sources` names the gradient of each tensor that is read, and `seeds` of each result."""
        self._arrays, self._sweep, self._seeds = arrays, sweep, seeds
        self._gradients, self._active = {**sources, **seeds}, set(sources)
        self._started = set(seeds.values())  # the gradients that hold anything
        self._current: dict[str, str] = {}  # each array's latest version
        self._read: set[str] = set()
        self._done = Reversed()
        self._of_step: set[str] = set()  # the arrays that each step makes anew

    def reversed(
        self, before: Sequence[Store], step: Sequence[Store], after: Sequence[Store]
    ) -> Reversed:
        done, arrays = self._done, self._arrays
        for store in (*before, *after, *step):
            arrays.note(store)
        stored = Stored(), Stored(), Stored()
        first = self._versioned(before, stored[0])
        states, sinks = self._outliving(step, after)
        for name in (*states, *sinks):
            carried = arrays.like(name, name)
            done.carried[carried] = name
            if any(store.target.name == name for store in before):
                first.append(arrays.whole(carried, self._current.get(name, name)))
            self._current[name] = carried
        outside, known = dict(self._current), {*arrays}
        self._read |= {outside.get(name, name) for name in _targets(step) if not arrays[name].root}
        self._read -= {outside[name] for name in sinks}
        middle = self._versioned(step, stored[1])
        middle += [arrays.whole(outside[name], self._current[name]) for name in states]
        self._of_step, self._current = {*arrays} - known, outside
        self._read |= done.carried.keys()
        last = self._versioned(after, stored[2])

        self._stores = [*first, *middle, *last]
        self._in_step = {id(store) for store in middle}
        self._rule = ChainRule(
            lambda leaf: isinstance(leaf, Element) and leaf.name in self._active,
            (store.value for store in self._stores),
        )
        while new := _targets(filter(self._is_active, self._stores)).keys() - self._active:
            self._active |= new

        def again(stores: Iterable[Store]) -> list[Store]:
            return [
                s
                for s in stores
                if not arrays[s.target.name].root and s.target.name not in done.carried
            ]

        done.start += [*again(first), *again(last)]
        done.step += again(middle)
        for name, seed in self._seeds.items():
            if any(s.target.name == name and self._overwrites(s) for s in self._stores):
                self._gradients[name] = own = arrays.like(name, f"grad_{name}_left")
                done.start.append(arrays.whole(own, seed))
                self._started.add(own)
        self._go_back(last, done.start, stored[2])
        for name in (outside[name] for name in states if outside[name] in self._active):
            self._start(self._gradient(name), done.start)
        self._go_back(middle, done.step, stored[1])
        self._go_back(first, done.end, stored[0])
        return done

    def _outliving(
        self, step: Sequence[Store], after: Sequence[Store]
    ) -> tuple[list[str], list[str]]:
        """The temporaries that a step takes over from the last, and those that it only writes."""
        read, early, made = set[str](), set[str](), set[str]()
        for store in step:
            read |= _values_read(store)
            early |= _values_read(store) - made
            (made if self._arrays.covers(store) else early).update({store.target.name} - made)
        late = {name for store in after for name in arrays_read(store)} | _targets(after).keys()
        written = [name for name in _targets(step) if not self._arrays[name].root]
        states = [name for name in written if name in read and name in early | late]
        return states, [name for name in written if name not in read]

    def _versioned(self, stores: Sequence[Store], stored: Stored) -> list[Store]:
        arrays, done = self._arrays, list[Store]()
        for store in stores:
            if store.combine not in (None, "add") and not store.collides:
                joined = Apply(store.combine, (store.target, store.value), store.target.is_integer)
                store = replace(store, value=joined, combine=None)
            name, store = store.target.name, reads_renamed(store, self._current)
            self._read |= _values_read(store)
            if (old := self._current.get(name, name)) in self._read:
                self._current[name] = arrays.like(name, name)
                if not arrays.covers(store):
                    done.append(arrays.whole(self._current[name], old))
            target = replace(store.target, name=self._current.get(name, name))
            done += with_reductions_stored(replace(store, target=target), arrays, stored)
        return done

    def _is_active(self, store: Store) -> bool:
        return not store.target.is_integer and self._rule.reaches(store.value)

    def _overwrites(self, store: Store) -> bool:
        """Whether it may replace a value that has a gradient."""
        place = next(place for place, each in enumerate(self._stores) if each is store)
        earlier = self._stores[:place]
        if self._sweep and id(store) in self._in_step and store.target.name not in self._of_step:
            earlier += [each for each in self._stores[place + 1 :] if id(each) in self._in_step]
            steps = replace(store, clauses=(self._sweep.over, *store.clauses))
            earlier += [store] * (self._sweep.over.index not in steps.distinct)
        rivals = (each for each in earlier if each.target.name == store.target.name)
        return not store.combine and any(map(self._is_active, rivals))

    def _gradient(self, name: str) -> str:
        if name not in self._gradients:
            self._gradients[name] = self._arrays.like(name, f"grad_{name}")
        return self._gradients[name]

    def _start(self, gradient: str, stores: list[Store]) -> None:
        """A result is zero to begin with."""
        if gradient not in self._started and not self._arrays[gradient].root:
            stores.append(self._arrays.whole(gradient))
        self._started.add(gradient)

    def _go_back(self, stores: Sequence[Store], done: list[Store], stored: Stored) -> None:
        for store in reversed(stores):
            if (gradient := self._gradients.get(store.target.name, "")) not in self._started:
                continue
            if store.combine not in (None, "add") and store.target.name in self._active:
                raise NoGradient(f"it scatters with {store.combine}, where writes may meet")
            seed = replace(store.target, name=gradient)
            if self._is_active(store):
                clauses = (*store.clauses, *self._is_last_write(store, done))
                gains = defaultdict[tuple[Element, tuple[Clause, ...]], list[Expr]](list)
                for term in self._rule.terms(store.target.name, store.value, seed, clauses):
                    gains[element_of(term), term.clauses].append(term.value)
                for (element, under), terms in gains.items():
                    gain = Store(element, total(terms), under, "add")
                    *needed, gain = with_reductions_stored(gain, self._arrays, stored)
                    done += needed
                    self._accumulate(gain, done)
            if self._overwrites(store):
                done.append(Store(seed, NOUGHT, store.clauses))

    def _is_last_write(self, store: Store, done: list[Store]) -> list[Expr]:
        """Where writes meet, only the last has a gradient. Each index is scattered to find it."""
        tests: list[Expr] = []
        for loop in () if store.combine else store.ranges:
            if loop.index not in store.distinct:
                name = self._arrays.like(store.target.name, f"last_{loop.index}", is_integer=True)
                last = Element(name, store.target.subscripts, True)
                done += [self._arrays.whole(name), Store(last, Index(loop.index), store.clauses)]
                tests.append(call("eq", last, Index(loop.index)))
        return tests

    def _accumulate(self, gain: Store, done: list[Store]) -> None:
        """Into the gradient of its target."""
        element = gain.target
        target = replace(element, name=self._gradient(element.name))
        store = _as_sum(replace(gain, target=target))
        repeats = done is self._done.step and element.name not in self._of_step
        first = replace(store, combine=None)
        if target.name not in self._started and not repeats and self._arrays.covers(first):
            self._started.add(target.name)
            store = first
        self._start(target.name, self._done.start if repeats else done)
        done.append(store)


def _targets(stores: Iterable[Store]) -> dict[str, None]:
    return dict.fromkeys(store.target.name for store in stores)


def _values_read(store: Store) -> set[str]:
    return arrays_read(replace(store, combine=None))


def _as_sum(store: Store) -> Store:
    """The loops that do not move the target become a sum, which may then be a GEMM."""
    moving = free_indices(store.target)
    outer = [c for c in store.clauses if isinstance(c, Range) and c.index in moving]
    inner = tuple(clause for clause in store.clauses if clause not in outer)
    # Under a guard or an empty range, a subscript that is not a plain index may be out of range.
    are_safe = all(isinstance(each, Index) for each in store.target.subscripts)
    if not (inner and isinstance(inner[0], Range) and all(map(is_fixed, outer))):
        return store
    if not all(map(is_fixed, inner)) and not (are_safe and all(c.start == ZERO for c in outer)):
        return store
    return Store(store.target, Reduce("sum", inner, store.value), tuple(outer), "add")
