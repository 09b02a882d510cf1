"""What each name of a body stands for, and how far each index runs, at one of its lines."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opforge.core.errors import Mistake
from opforge.core.expr import Apply, Clause, Element, Expr, Index, Range
from opforge.core.nest import (
    ZERO,
    Array,
    Store,
    free_indices,
    free_under,
    substituted,
)
from opforge.core.spelling import counted

from ..rules.budget import check_size
from ..rules.op_rules import OpRules
from ..rules.scope import Scope
from . import ranges
from .definitions import Definition, Findings, found
from .lines import Line
from .reader import NestReader, starred_name
from .stores import Stores, as_reduction, whole_store, with_distinct_indices
from .tensors import Size

NO_RANGE = "nothing says how far {0} runs; put this under 'for {0} in range(...):'"


class Namespace:
    def __init__(
        self, rules: OpRules, scope: Scope, lines: Sequence[Line], findings: Findings
    ) -> None:
        self.reader, self._scope = NestReader(rules, lines[0].snippet, self), scope
        self.reader.scope = scope.within(lines[0].snippet)
        self.reader.find_indices(lines)
        self.stores = Stores(self.reader.new_name)
        self._rules, self._lines, self._findings = rules, lines, findings
        self._defs: dict[str, Definition] = {}
        self._ended: dict[str, Definition] = {}
        self._whole: set[str] = set()
        self._tensors: dict[str, tuple[Array, list[str]]] = {}  # held ones, with their indices
        self._read: dict[str, Array] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._defs or name in self._ended

    def __iter__(self) -> Iterator[str]:
        return iter(self._defs)

    def whole(self) -> set[str]:
        return self._whole

    def value_of(self, name: str, subscripts: Sequence[ast.expr] | None, place: ast.expr) -> Expr:
        if self.reader.is_tensor(name):
            array = self._read[name] = self.array_of(name, subscripts or (), place)
            if self._is_result(array):
                found(self._findings.held, name)
                if name not in self._defs and not self.stores.sweep:
                    cause = f"'{name}' is read before it is assigned; a result starts out empty"
                    raise Mistake(f"{cause}, and a recurrence is written under 'scan'")
            if name not in self._findings.held:
                element = self._element(array, name, subscripts or ())
                is_bool = array.dtypes == ("bool",)
                return Apply("nonzero", (element,), True) if is_bool else element
            self._hold(name, array, subscripts or ())
        definition = self._definition(name)
        if definition.is_stale:
            found(self._findings.stored, name)
        value = self._applied(name, definition, subscripts)
        check_size(getattr(value, "size", 1), getattr(value, "depth", 0))
        return Apply("nonzero", (value,), True) if definition.is_truth else value

    def array_of(self, name: str, subscripts: Sequence[ast.expr], place: ast.expr) -> Array:
        stars = [dim for dim, each in enumerate(subscripts) if starred_name(each)]
        if len(stars) > 1:
            raise Mistake("only one subscript may stand for several dims")
        # An optional tensor stays one, though the reader may know that it is given just here.
        star, scope = min(stars, default=None), self._scope.within(self.reader.scope.snippet)
        array = self.reader.tensors.array(name, len(subscripts), star, place, scope)
        self.stores.arrays[array.name] = array
        return array

    def _is_result(self, array: Array) -> bool:
        return any(result.name == array.root for result in self._rules.results)

    def _element(self, array: Array, name: str, subscripts: Sequence[ast.expr]) -> Element:
        places = tuple(map(self.reader.subscript, subscripts, array.shape))
        return Element(array.name, places, array.is_integer, (name, *map(ast.unparse, subscripts)))

    def _definition(self, name: str) -> Definition:
        if name not in self._defs:
            ended = self._ended[name]
            if ended.is_plain and any(block.index for block in ended.blocks):
                raise Mistake(f"'{name}' is set inside a for; give it subscripts to use it outside")
            self._findings.stored.add(name)
            found(self._findings.lasting, name)
        return self._defs[name]

    def _applied(self, name: str, known: Definition, subscripts: Sequence[ast.expr] | None) -> Expr:
        if known.is_plain:
            if subscripts is not None:
                raise Mistake(f"'{name}' was set with no subscripts, so it takes none")
            return substituted(known.value, {i: self.reader.index(i) for i in known.params})
        if len(subscripts or ()) != len(known.params):
            cause = f"{name} has {counted(len(known.params), 'subscript')}"
            raise Mistake(f"{cause}; write {name}[{', '.join(known.params)}]")
        if isinstance(known.value, Element) and known.is_stored:
            array, lead = self.stores.arrays[known.value.name], known.value.subscripts
            lead = lead[: len(lead) - len(known.params)]
            own = self._element(
                replace(array, shape=array.shape[len(lead) :]), name, subscripts or ()
            )
            return own if not lead else Element(own.name, lead + own.subscripts, own.is_integer)
        places = map(self.reader.subscript, subscripts or ())
        return substituted(known.value, dict(zip(known.params, places, strict=True)))

    def _hold(
        self, name: str, array: Array, subscripts: Sequence[ast.expr], first: Store | None = None
    ) -> str:
        """The temporary that stands in for a tensor, so that later lines see it unrounded."""
        if name not in self._defs:
            held = self.stores.temporary(f"{name}_held", array.shape, array.is_integer, array.name)
            names = index_names(subscripts)
            element = whole_store(held, None, names).target
            params = tuple(getattr(each, "name", "") for each in element.subscripts)
            self._defs[name] = Definition(params, element, False, (), is_stored=True)
            self._tensors[name] = array, names
            if not self._is_result(array):
                self.stores.fill(held, array, names)
                self.stores.mark_complete(held.name)
            elif self.stores.sweep or not (first and self.stores.covers(first)):
                self.stores.fill(held, None, names)
        return getattr(self._defs[name].value, "name", "")

    def _swept(self) -> list[str]:
        return [self.stores.sweep.index] if self.stores.sweep else []

    def _store(
        self, line: Line, target: Element, value: Expr, clauses: tuple[Clause, ...]
    ) -> Store:
        """With a loop for each index that no `for` names."""
        swept = set(self._swept())
        heading = free_under(clauses) - swept
        left = [i for each in target.subscripts for i in sorted(free_indices(each))]
        free = free_under(clauses, target, value) - swept
        if not line.combine:
            require_bound(free - heading - set(left), line)
        loops = {}
        for index in dict.fromkeys(name for name in [*left, *sorted(free)] if name in free):
            sizes = zip(target.subscripts, self.stores.arrays[target.name].shape, strict=True)
            size = next((size for place, size in sizes if place == Index(index)), None)
            size = size or self._extent(index, clauses, [*target.subscripts, value], target)
            if size is None:
                raise Mistake(NO_RANGE.format(index))
            loops[index] = Range(index, ZERO, size)
        outer = [loop for index, loop in loops.items() if index in heading]
        inner = [loop for index, loop in loops.items() if index not in heading]
        store = Store(target, value, (*outer, *clauses, *inner), line.combine)
        return with_distinct_indices(as_reduction(store), swept)

    def _extent(
        self, index: str, clauses: Sequence[Clause], nodes: Sequence[Expr], target: Expr = ZERO
    ) -> Size | None:
        arrays, shortened = self.stores.arrays, self.reader.tensors.shortened
        return (
            ranges.from_reads(index, clauses, nodes, arrays, shortened)
            or ranges.from_reads(index, (), [target], arrays, shortened)
            or self.namesake(index)
        )

    def namesake(self, index: str) -> Size | None:
        return ranges.from_namesakes(index, self._lines, self.reader, self.array_of)


def index_names(subscripts: Sequence[ast.expr]) -> list[str]:
    names = [starred_name(each) or getattr(each, "id", "") for each in subscripts]
    return [name or f"i_{dim}" for dim, name in enumerate(names)]


def require_bound(stray: frozenset[str], line: Line) -> None:
    for index in sorted(stray):
        cause = f"'{index}' is an index on the right, but not on the left"
        advice = f"reduce over it, as in SUM(... for {index} in range(N)), or write +="
        raise line.snippet.error(line.value, f"{cause}; {advice}")
