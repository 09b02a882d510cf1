"""Makes a check for each subscript that might leave its array, and puts them all ahead of the first
write to a tensor. A call that is refused has then changed nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge.core.errors import Mistake
from opforge.core.estimates import ANYTHING, estimate_of, whole_tensor
from opforge.core.expr import Apply, Clause, Element, Expr, Number, expressions_of, parts_of
from opforge.core.nest import (
    Array,
    Check,
    Statement,
    Store,
    Sweep,
    arrays_read,
    clauses_with_elements,
    in_range,
    is_inside,
    is_integer,
    is_truth,
    needed_clauses,
    stores_of,
    with_elements,
)

Statements = tuple[Statement, ...]


def checked(
    statements: Sequence[Statement], arrays: Mapping[str, Array]
) -> tuple[Statements, Statements]:
    """The validation, and the rest."""
    writes = Counter(store.target.name for store in stores_of(statements))
    checker = _Checker(arrays, writes)
    mixed = [each for statement in statements for each in checker.statement(statement)]
    validation = _needed_for_checks(mixed)
    for store in stores_of(validation):
        if root := arrays[store.target.name].root:
            cause = f"a subscript, range or guard depends on what is written to {root}"
            raise Mistake(f"{cause}; give that value a name, and use the name for both")
    moved = [s for s in validation if isinstance(s, Store) and writes[s.target.name] == 1]
    rest = [without_checks(s) for s in mixed if not isinstance(s, Check) and s not in moved]
    return validation, without_dead_stores(rest, arrays)


class _Checker:
    def __init__(self, arrays: Mapping[str, Array], writes: Counter[str]) -> None:
        self._arrays, self._writes = arrays, writes
        self._contents: dict[str, Expr] = {}  # estimates of what temporaries hold
        self._inexact: set[str] = set()  # temporaries of integers that were made from reals
        self._made: set[tuple[Expr, Expr, tuple[Clause, ...]]] = set()
        self._checks: list[Check] = []
        self._outer: tuple[Clause, ...] = ()

    def statement(self, statement: Statement) -> list[Statement]:
        if isinstance(statement, Store):
            return [*self._store(statement)]
        assert isinstance(statement, Sweep)
        stores = stores_of([statement])
        for store in stores * len(stores):  # a later step may read what this one writes
            self._note_inexact(store)
        self._outer = (statement.over,)
        inner = [each for store in stores for each in self._store(store)]
        self._outer = ()
        # Checks that need no state are made for all steps at once, up to the first that does.
        changing = {store.target.name for store in stores}
        ahead: list[Statement] = []
        for check in [each for each in inner if isinstance(each, Check)]:
            if arrays_read(check) & changing:
                break
            inner.remove(check)
            clauses = needed_clauses((statement.over, *check.clauses), check.subscript)
            ahead.append(replace(check, clauses=clauses))
        return [*ahead, replace(statement, statements=tuple(inner))]

    def _store(self, store: Store) -> list[Store | Check]:
        self._checks = []
        self._note_inexact(store)
        clauses = clauses_with_elements(store.clauses, (), self._read)
        places = tuple(with_elements(each, clauses, self._read) for each in store.target.subscripts)
        target = replace(store.target, subscripts=places)
        value = with_elements(store.value, clauses, self._read)
        guards = self._checked(target, clauses)
        if self._writes[target.name] == 1 and target.is_integer and not store.combine:
            self._contents[target.name] = self._estimate(value, clauses)
        return [*self._checks, Store(target, value, (*clauses, *guards), store.combine)]

    def _read(self, element: Element, clauses: tuple[Clause, ...]) -> Expr:
        value: Expr = element
        for guard in self._checked(element, clauses):
            value = Apply(
                "select", (guard, value, Number(0, element.is_integer)), element.is_integer
            )
        return value

    def _checked(self, element: Element, clauses: tuple[Clause, ...]) -> list[Expr]:
        """Gives the guards that the kernel must keep: it may round a real otherwise than the check
        did, and so come to another subscript."""
        array, guards = self._arrays[element.name], list[Expr]()
        for dim, (subscript, size) in enumerate(zip(element.subscripts, array.shape, strict=True)):
            if is_inside(array, dim, subscript, self._outer + clauses):
                continue
            needed = needed_clauses(clauses, subscript)
            name, *words = element.spelling or (array.name, *["..."] * len(array.shape))
            check = Check(
                subscript,
                size,
                needed,
                f"{name}[{', '.join(words)}], {words[dim]}",
                f"dim {dim} of {name}",
                self._estimate(subscript, clauses),
            )
            is_settled = all(self._writes[read] <= 1 for read in arrays_read(check))
            if (key := (subscript, size, self._outer + needed)) not in self._made:
                self._checks.append(check)
            if is_settled and not any(
                self._arrays[read].root and self._writes[read] for read in arrays_read(check)
            ):
                self._made.add(key)
            if any(map(self._is_inexact, (subscript, *expressions_of(needed)))):
                guards.append(in_range(subscript, size))
        return guards

    def _estimate(self, node: Expr, clauses: tuple[Clause, ...]) -> Expr:
        return estimate_of(node, self._outer + clauses, self._held_by)

    def _held_by(self, element: Element) -> Expr:
        if self._arrays[element.name].tensor is not None:
            return whole_tensor(element)
        return self._contents.get(element.name, ANYTHING)

    def _note_inexact(self, store: Store) -> None:
        if any(map(self._is_inexact, (store.target, store.value, *expressions_of(store.clauses)))):
            self._inexact.add(store.target.name)

    def _is_inexact(self, node: Expr) -> bool:
        return any(
            not (is_integer(part) or is_truth(part))
            or (isinstance(part, Element) and part.name in self._inexact)
            for part in parts_of(node)
        )


def _needed_for_checks(statements: Sequence[Statement]) -> Statements:
    return _sliced(statements, set(), keeps_checks=True)


def without_dead_stores(statements: Sequence[Statement], arrays: Mapping[str, Array]) -> Statements:
    return _sliced(statements, {name for name, array in arrays.items() if array.root}, False)


def _sliced(statements: Sequence[Statement], needed: set[str], keeps_checks: bool) -> Statements:
    """The stores to `needed` arrays, with those that they in turn need."""
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, Sweep):
            inner: Statements = ()
            for _ in statement.statements:  # each pass may find what an earlier step needs
                inner = _sliced(statement.statements, needed, keeps_checks)
            leaves = tuple(each for each in inner if not isinstance(each, Sweep))
            kept += [replace(statement, statements=leaves)] if leaves else []
        elif keeps_checks if isinstance(statement, Check) else statement.target.name in needed:
            needed |= arrays_read(statement)
            kept.append(statement)
    return tuple(reversed(kept))


def without_checks(statement: Statement) -> Statement:
    if isinstance(statement, Sweep):
        return replace(statement, statements=tuple(stores_of([statement])))
    return statement
