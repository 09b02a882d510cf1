"""Prints the C functions of a nest: its stages, its checks, and the right factors of its GEMMs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opforge.core import dtypes
from opforge.core.expr import (
    Apply,
    Clause,
    Element,
    Expr,
    Flag,
    Index,
    Range,
    children_of,
    expressions_of,
)
from opforge.core.nest import (
    ONE,
    OUTSIDE,
    ZERO,
    Array,
    Check,
    Statement,
    Store,
    Sweep,
    evaluated_by,
    free_indices,
    integer,
    is_fixed,
    step_of,
    stores_of,
    substituted,
)

from ...nests.contractions import Contraction
from ...rules.printing import c_string
from .groups import Group, private_dims
from .lanes import access_of, lines_are_columns, vectors_at_once, with_lanes_last
from .loops import Loops
from .scopes import Names, Scope, bare

# Indices that the function itself sets. No name in a registry has a space.
_FIRST, _STOP = Index("tile first"), Index("tile stop")
_OWNED = Index("owned first"), Index("owned stop")


@dataclass(frozen=True)
class Function:
    name: str
    about: str
    lines: Sequence[str]
    plain: Sequence[str]  # the conditions under which its operands are plain


def owned_dim(group: Group) -> int | None:
    """For a scatter of rows, the dim that is divided among threads if the tiles are too few."""
    store = group.statements[0]
    if not (len(group.statements) == 1 and isinstance(store, Store) and store.collides):
        return None
    lanes, scattered = (
        group.lanes_of(store),
        {each.index for each in store.ranges} - store.distinct.keys(),
    )
    order = lanes and with_lanes_last(store.clauses, lanes, True)
    if not (lanes and order and isinstance(order[-1], Range)):
        return None
    for dim, subscript in enumerate(store.target.subscripts):
        step = step_of(subscript, lanes)
        if free_indices(subscript) & scattered and (
            step == ONE or (step == ZERO and is_fixed(order[-1]))
        ):
            return dim
    return None


class Printer(Loops):
    """Prints one function."""

    def __init__(self, names: Names, arrays: Mapping[str, Array]) -> None:
        super().__init__(names.copy(), arrays)
        self._group = Group(())
        self._private: Sequence[str] = ()

    def checks(self, name: str, group: Group) -> Function:
        self._group = group
        for statement in group.statements:
            self._statement(statement)
        self.emit("return true;")
        first = group.statements[0]
        return self._finished(
            name,
            f"In {first.place}" if isinstance(first, Check) else "Each step's subscripts",
            False,
        )

    def stage(self, name: str, group: Group, private: Sequence[str]) -> Function:
        self._group, self._private, self.loops = group, private, group.shared
        rank = len(group.shared)
        self.emit(
            f"const of_tiling *tiling = &frame->{name};",
            f"int64_t at[{rank + 1}];",
            f"of_find_tile(tiling, {rank}, first, at);",
        )
        opening = (
            f"for (int64_t tile = first; tile < stop; tile++, of_next_tile(tiling, {rank}, at)) {{"
        )
        with self.block(opening, Scope()):
            for dim, each in enumerate(group.shared[:-1]):
                self.emit(f"const int64_t {self.names.of('index', each.index)} = at[{dim}];")
            if group.shared:
                index, stop = group.shared[-1].index, self.value(group.shared[-1].stop, "integer")
                first = self._declare(_FIRST, f"{index}_first", f"at[{rank - 1}]")
                self._declare(
                    _STOP, f"{index}_stop", f"{first} + of_min(tiling->block, {stop} - {first})"
                )
            if (dim := owned_dim(group)) is not None:
                size = self.value(
                    self.arrays[stores_of(group.statements)[0].target.name].shape[dim], "integer"
                )
                for end, hint, owner in zip(_OWNED, ("first", "stop"), ("", " + 1"), strict=True):
                    self._declare(
                        end, f"owned_{hint}", f"of_owned_from(tiling, at[{rank}]{owner}, {size})"
                    )
            for each in private:
                self._take_part(self.arrays[each], group)
            for statement in group.statements:
                self._statement(statement)
        targets = dict.fromkeys(store.target.name for store in stores_of(group.statements))
        return self._finished(name, f"Writes {', '.join(targets)}", True)

    def _declare(self, index: Index, hint: str, text: str) -> str:
        name = self.names.rename("index", index.name, hint)
        self.emit(f"const int64_t {name} = {text};")
        return name

    def _take_part(self, array: Array, group: Group) -> None:
        dims = private_dims(group, array)
        if not array.shape:
            form = "integer" if array.is_integer else "real"
            self.variables[array.name] = self.variable(
                array.name, form, "0" if array.is_integer else "v_splat(0)", False
            )
            return
        tiled = dims.pop(group.shared[-1].index) if group.shared else -1
        self.collapsed[array.name] = set(dims.values())
        first = self.value(_FIRST, "integer") if group.shared else "0"
        self.emit(f"of_take_part(&{self.array(array.name)}, worker, {tiled}, {first});")

    def factor(self, name: str, each: Contraction) -> Function:
        across, along = (
            (each.columns, each.depth) if lines_are_columns(each) else (each.depth, each.columns)
        )
        self.loops, lanes = (*each.batch, *each.columns, *each.depth), along[-1]
        self._note_shared([each.right])
        self._unflatten("batch", each.batch)
        self._unflatten("line", across)
        with self.block("for (int64_t done = 0; done < count;) {", Scope()):
            self._unflatten("(first + done)", [*along[:-1], replace(lanes, index=_FIRST.name)])
            first, size = self.value(_FIRST, "integer"), self.value(lanes.stop, "integer")
            stop = self._declare(
                _STOP, f"{lanes.index}_stop", f"of_min({first} + count - done, {size})"
            )
            with self.under(
                [Range(lanes.index, _FIRST, _STOP)],
                lanes.index,
                vectors_at_once([each.right], lanes.index),
            ):
                place = f"to + done + ({self.lead(Index(lanes.index))} - {first})"
                self.emit(
                    f"OF_EACH(v_store_some({place}, active, {bare(self.value(each.right, 'real'))}));"
                )
            self.emit(f"done += {stop} - {first};")
        return self._finished(name, f"The right factor of {each.product}", True)

    def _unflatten(self, position: str, loops: Sequence[Range]) -> None:
        for loop in reversed(loops):
            size = self.value(loop.stop, "integer")
            text = position if loop is loops[0] else f"{position} % {size}"
            name = self._declare(Index(loop.index), loop.index.replace(" ", "_"), bare(text))
            self.emit(f"(void){name};")
            position = f"{position} / {size}"

    def _statement(self, statement: Statement) -> None:
        """Nothing is hoisted from one statement to ahead of another."""
        if isinstance(statement, Sweep):
            self._sweep(statement)
            return
        self._note_shared(evaluated_by(statement))
        scope = Scope()
        with self.at(scope):
            self._check(statement) if isinstance(statement, Check) else self._store(statement)
        self.emit(*scope.lines)

    def _note_shared(self, nodes: Sequence[Expr]) -> None:
        uses, pending = Counter[Expr](), list(nodes)
        while pending:
            uses[node := pending.pop()] += 1
            pending += children_of(node) if uses[node] == 1 else ()
        self.shared = {
            node for node, count in uses.items() if count > 1 and not isinstance(node, Index)
        }

    def _sweep(self, sweep: Sweep) -> None:
        start, stop = (self.value(end, "integer") for end in (sweep.over.start, sweep.over.stop))
        backwards, turn = self.value(sweep.backwards, "truth"), self.names.new("turn")
        outer, self.loops = self.loops, (*self.loops, sweep.over)
        with self.block(f"for (int64_t {turn} = {start}; {turn} < {stop}; {turn}++) {{", Scope()):
            index = self.names.of("index", sweep.over.index)
            self.emit(
                f"const int64_t {index} = {backwards} ? {stop} - 1 - ({turn} - {start}) : {turn};",
                f"(void){index};",
            )
            for statement in sweep.statements:
                self._statement(statement)
        self.loops = outer

    def _check(self, check: Check) -> None:
        self.target = ""
        with self.under(check.clauses):
            value = self.let("subscript", "integer", self.value(check.subscript, "integer"), False)
            size = self.value(check.size, "integer")
            with self.when(f"(uint64_t){value} >= (uint64_t){size}"):
                words = f"{c_string(check.place)}, (int64_t){value}, {c_string(check.dim)}, (int64_t){size}"
                self.emit(f"of_refuse(call, {c_string(OUTSIDE)}, {words});", "return false;")

    def _store(self, store: Store) -> None:
        group, self.target = self._group, store.target.name
        lanes = group.lanes_of(store)
        clauses = [
            c
            for c in (lanes and with_lanes_last(store.clauses, lanes, True)) or store.clauses
            if c not in group.shared[:-1]
        ]
        if group.shared:
            tiled = group.shared[-1]
            clauses = [Range(tiled.index, _FIRST, _STOP) if c == tiled else c for c in clauses]
        if (dim := owned_dim(group)) is not None:
            clauses = _within_share(clauses, store.target.subscripts[dim])
        value = store.value
        if store.combine:
            value = Apply(store.combine, (store.target, value), store.target.is_integer)
        with contextlib.ExitStack() as stack:
            if isinstance(value, Element) and self._may_be_one(store.target, value):
                both = (f"frame->{self.names.of('array', e.name)}" for e in (store.target, value))
                stack.enter_context(self.when(" != ".join(both)))
            last = clauses[-1] if clauses else None
            if lanes and isinstance(last, Range) and _is_copy(value, lanes):
                stack.enter_context(self.under(clauses[:-1], None, 1, [last]))
                self._row(store.target, value, last)
                return
            vectors = (
                vectors_at_once([*expressions_of(clauses), store.target, value], lanes)
                if lanes
                else 1
            )
            stack.enter_context(self.under(clauses, lanes, vectors))
            self.write(store.target, value)

    def _may_be_one(self, a: Element, b: Element) -> bool:
        """Whether one is a temporary that may have been given the other's memory."""
        is_home = self.arrays[a.name].home == b.name or self.arrays[b.name].home == a.name
        return is_home and a.subscripts == b.subscripts and not {a.name, b.name} & {*self._private}

    def _row(self, target: Element, value: Expr, loop: Range) -> None:
        """A choice is made once for the row, and a row that needs no conversion moves as bytes."""
        index = loop.index
        ends = [
            self.let("bound", "integer", self.value(end, "integer"), False)
            for end in (loop.start, loop.stop)
        ]
        with self.when(" < ".join(ends)):
            self._full_row(target, value, loop, f"{ends[1]} - {ends[0]}", index)

    def _full_row(self, target: Element, value: Expr, loop: Range, count: str, index: str) -> None:
        def by_vectors() -> None:
            with self.under([loop], index, vectors_at_once([target, value], index)):
                self.write(target, value)

        match value:
            case Apply("select", (test, then, otherwise)) if index not in free_indices(test):
                with self.when(self.value(test, "truth")):
                    self._full_row(target, then, loop, count, index)
                with self.otherwise():
                    self._full_row(target, otherwise, loop, count, index)
            case Element() if _is_copy(value, index):
                to, source = (f"&{self.array(each.name)}" for each in (target, value))
                with self.when(
                    f"of_is_alike({to}, {self.step(target, index)}, {source}, {self.step(value, index)})"
                ):
                    starts = (substituted(each, {index: loop.start}) for each in (target, value))
                    offsets = [self.offset(each) for each in starts if isinstance(each, Element)]
                    self.emit(f"of_copy_row({to}, {offsets[0]}, {source}, {offsets[1]}, {count});")
                with self.otherwise():
                    by_vectors()
            case _:
                by_vectors()

    def _finished(self, name: str, about: str, may_be_plain: bool) -> Function:
        heading, plain = [], []
        for each, is_dense in self.opened.items():
            array, field = self.arrays[each], self.names.of("array", each)
            possible, dtype = _dtypes_of(array)
            opening = f"{len(array.shape)}, {possible}, "
            if array.tensor is None and not (array.home and each not in self._private):
                opening += f"{dtype}, {'true' if is_dense else 'false'}"
            else:
                dtype = dtype if array.shape else "OF_ANY_DTYPE"
                opening += (
                    "OF_ANY_DTYPE"
                    if dtype == "OF_ANY_DTYPE"
                    else f"is_plain ? {dtype} : OF_ANY_DTYPE"
                )
                opening += ", is_plain" if is_dense else ", false"
                if is_dense or dtype != "OF_ANY_DTYPE":
                    plain.append(f"of_is_plain(frame->{field}, {dtype}, {str(is_dense).lower()})")
            heading.append(
                f"{'' if each in self._private else 'const '}of_array {field} = of_open(frame->{field}, {opening});"
            )
        for field, node in self.given.items():
            kind = "bool" if isinstance(node, Flag) else "int64_t" if node.is_integer else "of_real"
            heading.append(f"const {kind} {field} = frame->{field};")
        return Function(name, about, [*heading, *self.scope.lines], plain if may_be_plain else [])


def _dtypes_of(array: Array) -> tuple[str, str]:
    """Those that it may have, as bits, and the one that it has if it is plain."""
    if array.tensor is None:
        dtype = "OF_INT64" if array.is_integer else "OF_COMPUTE"
        return f"1u << {dtype}", dtype
    if not array.is_integer:
        return "~0u", "OF_COMPUTE"
    macros = [dtypes.macro(name) for name in array.dtypes]
    return " | ".join(f"1u << {each}" for each in macros), macros[0] if len(
        macros
    ) == 1 else "OF_ANY_DTYPE"


def _is_copy(value: Expr, index: str) -> bool:
    """Whether some rows of it are rows of an array."""
    if (
        isinstance(value, Apply)
        and value.name == "select"
        and index not in free_indices(value.args[0])
    ):
        return any(_is_copy(arm, index) for arm in value.args[1:])
    return (
        isinstance(value, Element)
        and index in free_indices(value)
        and access_of(value, index).kind == "row"
    )


def _within_share(clauses: Sequence[Clause], subscript: Expr) -> list[Clause]:
    """Leaves out the writes to other owners' rows. The last clause is the loop of the lanes."""
    *outer, last = clauses
    assert isinstance(last, Range)
    if last.index not in free_indices(subscript):
        tests = Apply("ge", (subscript, _OWNED[0]), True), Apply("lt", (subscript, _OWNED[1]), True)
        return [*outer, *tests, last]
    base = substituted(subscript, {last.index: ZERO})
    low, high = (integer("sub", end, base) for end in _OWNED)
    clipped = Range(last.index, integer("max", last.start, low), integer("min", last.stop, high))
    return [*outer, Apply("lt", (last.start, last.stop), True), clipped]
