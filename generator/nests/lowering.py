"""Turns a body's lines into stores. A name that is not a tensor is put in where it is read, unless
that would be slow or wrong: then it gets a temporary."""

from __future__ import annotations

import ast
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opforge.core.errors import Mistake, did_you_mean
from opforge.core.expr import Clause, Element, Expr, Index, Range, expressions_of
from opforge.core.nest import (
    ZERO,
    Array,
    Store,
    elements_in,
    free_indices,
    free_under,
    is_fixed,
    substituted,
)

from ..rules.expressions import located
from ..rules.op_rules import OpRules
from ..rules.scope import Scope
from . import ranges, types
from .definitions import Definition, Findings, ReadAgain, found, is_worth_storing
from .lines import Block, Line
from .namespace import NO_RANGE, Namespace, index_names, require_bound
from .stores import Loops, whole_store, with_distinct_indices


class Lowering(Namespace):
    """One reading of the lines, given what earlier readings found."""

    def __init__(
        self, rules: OpRules, scope: Scope, lines: Sequence[Line], findings: Findings
    ) -> None:
        super().__init__(rules, scope, lines, findings)
        self._started: set[str] = set()  # the results and temporaries that hold no garbage
        self._written: dict[str, Array] = {}
        self._entered: dict[Block, Counter[str]] = {}
        self._loops: Loops = ()
        self._states: set[str] = set()

    def run(self, lines: Sequence[Line]) -> None:
        for line in lines:
            self.reader.scope = self.reader.scope.within(line.snippet)
            for name, definition in list(self._defs.items()):
                if line.blocks[: len(definition.blocks)] != definition.blocks:
                    self._ended[name] = self._defs.pop(name)
            outer = self.reader.bound
            with located(self.reader.scope, line.target):
                clauses = self._clauses(line)
                value = self.reader.value(line.value)
                assign = self._set_tensor if self.reader.is_tensor(line.name) else self._set_name
                assign(line, value, clauses)
            self.reader.bound = outer

    @contextlib.contextmanager
    def sweeping(self, over: Range, backwards: Expr, lines: Sequence[Line]) -> Iterator[None]:
        changed = {line.name for line in lines}
        self._states = changed & self._defs.keys()
        for name in self._states:
            if not self._defs[name].is_stored:
                found(self._findings.stored, name)
        sources = {self._source_of(name) for name in changed}
        self._spoil(lambda value: any(e.name in sources for e in elements_in(value)))
        before = dict(self._defs)
        self.stores.sweep = over
        yield
        self.stores.close_sweep(backwards)
        self.reader.bound = {}
        for name, definition in self._defs.items():
            if before.get(name) is not definition and name not in self._findings.lasting:
                definition.blocks += () if name in self._tensors else (Block(ast.Name("scan")),)

    def _source_of(self, name: str) -> str | None:
        if name in self._defs:
            return getattr(self._defs[name].value, "name", None)
        return self._read[name].name if name in self._read else None

    def _spoil(self, reads_it: Callable[[Expr], bool]) -> None:
        for definition in self._defs.values():
            definition.is_stale |= not definition.is_stored and reads_it(definition.value)

    def _clauses(self, line: Line) -> tuple[Clause, ...]:
        clauses: list[Clause] = []
        for block in line.blocks:
            index, reader = block.index, self.reader
            clauses.append(
                reader.open_loop(index, block.value) if index else reader.test(block.value)
            )
            writes = self._entered.setdefault(block.opposite or block, self.stores.writes.copy())
            for element in elements_in(*expressions_of(clauses[-1:])):
                if self.stores.writes[element.name] != writes[element.name]:
                    cause = "an earlier line of this block changes what its heading reads"
                    raise Mistake(f"{cause}; name that value above the block")
        pairs = zip(line.blocks, clauses, strict=True)
        self._loops = tuple((block, c.index) for block, c in pairs if isinstance(c, Range))
        return tuple(clauses)

    def _set_tensor(self, line: Line, value: Expr, clauses: tuple[Clause, ...]) -> None:
        name, subscripts = line.name, line.subscripts or ()
        array = self._written[name] = self.array_of(name, subscripts, line.target)
        if not self.reader.tensors.is_writable(array.root):
            cause = f"{name} looks into {array.root}, which" if array.root != name else name
            raise Mistake(f"{cause} is neither new nor Mut; declare it Mut, or use another name")
        value = _converted(value, array)
        store = self._store(line, self._element(array, name, subscripts), value, clauses)
        if store.combine and (store.collides or self._is_result(array)) and not array.is_integer:
            found(self._findings.held, name)  # or a 16-bit float would be rounded at each step
        if name not in self._findings.held:
            self._start(array, store, line)
            self._add(store, line)
            return
        if name not in self._defs and self._is_result(array) and self._can_inline(line, store):
            params = tuple(getattr(each, "name", "") for each in store.target.subscripts)
            self._defs[name], self._tensors[name] = (
                Definition(params, value, False, ()),
                (array, [*params]),
            )
            self._start(array, store, line)
            return
        if name in self._defs and not self._defs[name].is_stored:
            found(self._findings.stored, name)
        self._start(array, store, line)
        held = self._hold(name, array, subscripts, store)
        self._add(replace(store, target=replace(store.target, name=held)), line)

    def _can_inline(self, line: Line, store: Store) -> bool:
        is_free = line.name not in self._findings.stored and not self.stores.sweep
        are_bare = all(isinstance(each, Index) for each in store.target.subscripts)
        is_cheap = not is_worth_storing(store.value, False)
        return is_free and are_bare and is_cheap and self.stores.covers(store)

    def _start(self, array: Array, store: Store, line: Line) -> None:
        """A result is zero wherever no line reaches."""
        if not self._is_result(array) or array.root in self._started:
            return
        self._started.add(array.root)
        is_whole = self.reader.tensors.shows_all(self.reader.scope.values[line.name])
        if not is_whole:
            self.stores.fill(self.array_of(array.root, [ast.Constant(...)], line.target))
        elif not self.stores.covers(store) and line.name not in self._findings.held:
            self.stores.fill(array, None, index_names(line.subscripts or ()))

    def _set_name(self, line: Line, value: Expr, clauses: tuple[Clause, ...]) -> None:
        name, is_plain = line.name, line.subscripts is None
        old = self._defs.get(name)
        inner = line.blocks[len(old.blocks) :] if old else ()
        if is_plain and any(block.index for block in inner) and name not in self._findings.lasting:
            cause = f"a for cannot change '{name}' from outside it"
            raise Mistake(f"{cause}; write SUM(... for ...) or the like, or a 'scan'")
        is_state = name in self._findings.lasting or name in self._states
        if old and (inner or is_state or not is_plain):
            if not old.is_stored:
                found(self._findings.stored, name)
            self._change(line, old, value, clauses)
            return
        params = self._params(line, value, clauses)
        is_guarded = not is_plain and not all(isinstance(clause, Range) for clause in clauses)
        is_scatter = not is_plain and free_under(clauses) - {*params, *self._swept()}
        must = name in self._findings.stored or is_guarded or bool(is_scatter)
        self._ended.pop(name, None)
        # A range that data gives has room for its longest run, if that starts at 0.
        has_room = all(
            is_fixed(c) or (getattr(c, "start", None) == ZERO and not is_plain) for c in clauses
        )
        if must or (has_room and is_worth_storing(value, is_plain)):
            definition = self._stored(line, params, value, clauses, must)
            if definition:
                self._defs[name] = definition
                return
        is_local = is_plain or free_indices(value) - {*params, *self._swept()}
        self._defs[name] = Definition(params, value, is_plain, line.blocks if is_local else ())

    def _params(self, line: Line, value: Expr, clauses: tuple[Clause, ...]) -> tuple[str, ...]:
        free = free_under(clauses, value) - set(self._swept())
        if line.subscripts is None:
            order = [
                name for each in self._lines[::-1] for name in index_names(each.subscripts or ())
            ]
            free |= self._findings.indices.get(line.name, frozenset())
            return tuple(dict.fromkeys(name for name in [*order, *sorted(free)] if name in free))
        places = [self.reader.subscript(each) for each in line.subscripts]
        params = tuple(dict.fromkeys(each.name for each in places if isinstance(each, Index)))
        if line.combine or len(params) < len(places):
            cause = f"'{line.name}' is not a result, and has no shape yet"
            first = f"for k in range(SIZE): {line.name}[k] = 0"
            raise Mistake(f"{cause}; first set all of it, as in '{first}'")
        require_bound(free - set(params) - free_under(clauses), line)
        return params

    def _stored(
        self,
        line: Line,
        params: tuple[str, ...],
        value: Expr,
        clauses: tuple[Clause, ...],
        must: bool,
    ) -> Definition | None:
        name, lasts = line.name, line.name in self._findings.lasting
        loops = {c.index: c for c in clauses if isinstance(c, Range)}
        used = free_indices(value).union(*map(free_indices, expressions_of(clauses)))
        lead = [index for index in loops if index in used and index not in params and not lasts]
        shape = []
        for index in (*lead, *params):
            loop = self.stores.sweep if index in self._swept() else loops.get(index)
            size = self.reader.tensors.reach(loop) if loop else None
            if size is None and loop:
                times = self.reader.tensors.times
                size = ranges.capacity(index, clauses, value, self.stores.arrays, times)
            if size is None and (must or not loop):
                size = self._extent(index, clauses, [value])
            if size is None:
                if must:
                    raise Mistake(NO_RANGE.format(index))
                return None
            shape.append(size)
        kind = max(types.kind_of(value), self._findings.kinds.get(name, types.TRUTH))
        array = self.stores.temporary(name, shape, kind != types.REAL)
        element = Element(array.name, tuple(map(Index, (*lead, *params))), array.is_integer)
        store = self._store(line, element, _converted(value, array), clauses)
        ranges_ = {*store.clauses}
        is_all = len(ranges_) == len(shape) and all(is_fixed(c) for c in ranges_)
        is_all &= all(each.start == ZERO for each in store.ranges) and not (
            lasts and self.stores.sweep
        )
        if not is_all:
            self.stores.fill(array, None, (*lead, *params))
        self._add(store, line)
        if not must and types.is_whole(value, self._whole):
            self._whole.add(array.name)
        is_plain = line.subscripts is None
        blocks = line.blocks if (lead or is_plain) and not lasts else ()
        return Definition(params, element, is_plain, blocks, True, kind == types.TRUTH)

    def _change(
        self, line: Line, old: Definition, value: Expr, clauses: tuple[Clause, ...]
    ) -> None:
        target = self._applied(line.name, old, line.subscripts)
        assert isinstance(target, Element)
        kind = types.TRUTH if old.is_truth else types.kind_of(target)
        wanted = max(types.kind_of(value), types.INTEGER if line.combine else types.TRUTH)
        if wanted > kind:
            self._findings.kinds[line.name] = wanted
            raise ReadAgain
        if target.name in self._whole:
            found(self._findings.stored, line.name)
        more = free_under(clauses, value) - {*old.params, *self._swept()}
        if old.is_plain and more:
            self._findings.indices[line.name] = more.union(old.params)
            raise ReadAgain
        value = _converted(value, self.stores.arrays[target.name])
        self._add(self._store(line, target, value, clauses), line)

    def _add(self, store: Store, line: Line) -> None:
        self.stores.add(store, self._loops, line.name)
        self._spoil(lambda value: any(e.name == store.target.name for e in elements_in(value)))

    def finish(self) -> None:
        """Copies what was held to where it belongs, and sees that each result was written."""
        for name, (array, names) in self._tensors.items():
            known = self._defs[name]
            if known.is_stale:
                found(self._findings.stored, name)
            if name in self._written:
                store = whole_store(array, None, names)
                places = dict(zip(known.params, store.target.subscripts, strict=True))
                store = replace(store, value=substituted(known.value, places))
                self.stores.statements.append(with_distinct_indices(store, set()))
        for name, array in self._written.items():
            users = {**self._read, **(self._written if name in self._tensors else {})}
            for other, seen in users.items():
                if seen.root == array.root and seen.name != array.name:
                    cause = f"{array.root} is written as {name} and also used as {other}"
                    raise Mistake(f"{cause}; use one view of it, with the same dims throughout")
        roots = {array.root for array in self._written.values()}
        for result in self._rules.results:
            if result.name not in roots and not result.always_empty:
                cause = f"no line assigns '{result.name}', which the rules make with new()"
                near = did_you_mean(result.name, {line.name for line in self._lines})
                advice = (
                    near.replace("did you mean", "is it misspelt as") or "; assign its elements"
                )
                raise Mistake(cause + advice)
        if not roots:
            raise Mistake("no line writes to a result or to a Mut argument")


def _converted(value: Expr, array: Array) -> Expr:
    if array.dtypes == ("bool",) and types.kind_of(value) != types.TRUTH:
        value = types.applied("nonzero", [value])
    return types.as_integer(value) if array.is_integer else types.as_real(value)
