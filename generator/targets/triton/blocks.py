"""Prints the expressions of a loop nest on blocks of [ROWS, COLUMNS, LANES].

Every load is masked by its tensor's bounds. So none can stray, whatever the data is, and both arms
of a choice may be computed. Guards are needed only by stores, reducers and ragged loops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opforge.core.expr import (
    Apply,
    Clause,
    Element,
    Expr,
    Flag,
    Index,
    Number,
    Range,
    Reduce,
    Uniform,
    expressions_of,
    parts_of,
)
from opforge.core.nest import Array, is_fixed, is_inside, is_integer

from ...nests.rewrites import runs_along_rows
from .expressions import Code, Names, Printer, Reals, as_tuple, conjunction, less

_LONGEST = 70  # characters of an expression that gets no name
_SHAPES = {"COLUMNS": "of.columns_from", "LANES": "of.lanes_from"}


@dataclass(frozen=True)
class Scope:
    depth: int = 1
    indices: Mapping[str, str] = field(default_factory=dict)
    loops: tuple[Range, ...] = ()
    ends: Mapping[str, Code] = field(default_factory=dict)  # of the indices that may run past them
    guards: tuple[Code, ...] = ()
    has_columns: bool = False
    known: dict[str, str] = field(default_factory=dict)  # the variable that holds each text

    @property
    def mask(self) -> list[Code]:
        return [*self.ends.values(), *self.guards]


def reduces(*nodes: Expr) -> bool:
    return any(isinstance(part, Reduce) for node in nodes for part in parts_of(node))


def last_loop(clauses: Sequence[Clause]) -> tuple[Range | None, list[Expr]]:
    """And the guards that follow it."""
    at = max((k for k, each in enumerate(clauses) if isinstance(each, Range)), default=-1)
    loop = clauses[at] if at >= 0 else None
    return loop if isinstance(loop, Range) else None, expressions_of(clauses[at + 1 :])


class BlockPrinter(Printer):
    def __init__(
        self, arrays: Mapping[str, Array], reals: Reals, shared: Mapping[str, str], names: Names
    ) -> None:
        """`shared` has the variables of the arrays and numbers, which the launcher uses too."""
        super().__init__(reals, "int64")
        self.arrays, self._shared, self.names = arrays, shared, Names(names.taken)
        self.scope = Scope()
        self.lines: list[str] = []
        # What the kernel has come to need.
        self.tensors: dict[str, None] = {}
        self.numbers: dict[Uniform | Flag, None] = {}
        self.blocked: dict[str, list[Range]] = {"COLUMNS": [], "LANES": []}
        self.runs_along_rows = False

    def emit(self, line: str) -> None:
        self.lines.append("    " * self.scope.depth + line)

    def name(self, leaf: Expr) -> str:
        match leaf:
            case Index(name):
                return self.scope.indices[name]
            case Element():
                return self._element(leaf)
            case Reduce():
                return self._reduction(leaf)
        assert isinstance(leaf, Uniform | Flag)
        self.numbers[leaf] = None
        return self._shared[leaf.name]

    def size(self, size: Expr) -> str:
        return str(size.value) if isinstance(size, Number) else self.text(size)

    def code(self, node: Expr) -> Code:
        match node:
            case Apply("select" | "and" | "or", (test, *arms)) if reduces(*arms):
                code = self._guarding(node, self.kept(self.code(test), "condition"), arms)
            case _:
                code = super().code(node)
        is_long = len(code.text) > _LONGEST or code.text in self.scope.known
        return self.kept(code, "part") if is_long else code

    def kept(self, code: Code, hint: str) -> Code:
        if code.text.isidentifier():
            return code
        if code.text not in self.scope.known:
            self.scope.known[code.text] = self.variable(hint, code.text)
        return Code(self.scope.known[code.text])

    def variable(self, hint: str, text: str) -> str:
        name = self.names.new(hint)
        self.emit(f"{name} = {text}")
        return name

    def _guarding(self, node: Apply, test: Code, arms: Sequence[Expr]) -> Code:
        """In an arm that is not taken, a range may be anything."""
        outer, texts = self.scope, []
        guards = [test, Code(f"~{test.text}")][node.name == "or" :]
        for arm, guard in zip(arms, guards, strict=False):
            self.scope = replace(outer, guards=(*outer.guards, guard))
            texts.append(self.kept(self.code(arm), "arm").text)
        self.scope = outer
        if node.name == "select":
            return Code(f"tl.where({test.text}, {texts[0]}, {texts[1]})")
        return Code(f"({test.text} {'&' if node.name == 'and' else '|'} {texts[0]})")

    def place(self, element: Element) -> tuple[str, list[Code]]:
        """The tensor and the index, as arguments, and where that index is inside the tensor."""
        array, scope = self.arrays[element.name], self.scope
        self.tensors[element.name] = None
        subscripts, bounds = [], []
        for dim, subscript in enumerate(element.subscripts):
            code = self.code(subscript)
            if not is_inside(array, dim, subscript, scope.loops):
                code = self.kept(code, f"{element.name}_at")
                bounds.append(Code(f"of.within({code.text}, {self.size(array.shape[dim])})"))
            elif isinstance(subscript, Index) and subscript.name in scope.ends:
                bounds.append(scope.ends[subscript.name])
            subscripts.append(code.text)
        return f"{self._shared[element.name]}, {as_tuple(subscripts)}", bounds

    def _element(self, element: Element) -> str:
        place, bounds = self.place(element)
        load = f"of.load({place}, {conjunction(bounds)}, {self.dtype(element.is_integer)})"
        return self.kept(Code(load), f"{element.name.rstrip('_')}_value").text

    def _reduction(self, node: Reduce) -> str:
        key = f"{node!r} {self.scope.mask}"
        if key not in self.scope.known:
            loop, guards = last_loop(node.clauses)
            blocked = loop if not reduces(node.value, *guards) else None
            columns = "COLUMNS" if self.scope.has_columns else "1"
            shape = f"(ROWS, {columns}, {'LANES' if blocked else '1'})"
            self.runs_along_rows |= bool(blocked and runs_along_rows(node.value, blocked.index))
            make = self._search if node.name.startswith("arg") else self._total
            self.scope.known[key] = make(node, shape, blocked)
        return self.scope.known[key]

    def _total(self, node: Reduce, shape: str, blocked: Range | None) -> str:
        kind, dtype = node.name, self.dtype(node.is_integer)
        hint = {"sum": "total", "prod": "product", "max": "highest", "min": "lowest"}[kind]
        total = self.variable(hint, f'of.identity("{kind}", {shape}, {dtype})')
        lost = self.variable("lost", total) if (kind, dtype) == ("sum", "REAL") else None
        with self.under(node.clauses, blocked, "LANES"):
            term = f"{self.text(node.value)}, {conjunction(self.scope.mask)}"
            if lost:
                self.emit(f"{total}, {lost} = of.add_term({total}, {lost}, {term})")
            else:
                self.emit(f'{total} = of.fold("{kind}", {total}, {term})')
        lanes = f"of.compensated({total}, {lost})" if lost else total
        self.emit(f'{total} = of.reduce("{kind}", {lanes})')
        return total

    def _search(self, node: Reduce, shape: str, blocked: Range | None) -> str:
        kind, over = f'"{node.name[3:]}"', node.clauses[0]
        assert isinstance(over, Range)
        dtype, start = self.dtype(is_integer(node.value)), self.text(over.start)
        best = self.variable("best", f"of.identity({kind}, {shape}, {dtype})")
        place = self.variable("place", f"of.nowhere({shape}, tl.int64)")
        with self.under(node.clauses, blocked, "LANES"):
            candidate = f"{self.text(node.value)}, {self.scope.indices[over.index]}"
            mask = conjunction(self.scope.mask)
            self.emit(f"{best}, {place} = of.seek({kind}, {best}, {place}, {candidate}, {mask})")
        self.emit(f"{place} = of.found({kind}, {best}, {place}, {start})")
        return place

    @contextlib.contextmanager
    def under(
        self, clauses: Sequence[Clause], blocked: Range | None = None, axis: str = ""
    ) -> Iterator[None]:
        """One loop may take a block of turns at a time, along that axis."""
        outer, taken = self.scope, None
        for clause in clauses:
            if isinstance(clause, Range):
                before = self._loop(clause, axis if clause is blocked else "")
                taken = taken or before
            else:
                guard = self.kept(self.code(clause), "guard")
                self.scope = replace(self.scope, guards=(*self.scope.guards, guard))
        yield
        self.scope, self.names.taken = outer, taken or self.names.taken

    def _loop(self, loop: Range, axis: str) -> set[str]:
        """Gives the names that outlive it. A ragged loop runs as long as any lane needs it."""
        step, is_ragged = f", {axis}" * bool(axis), not is_fixed(loop)
        if is_ragged:
            start = self.kept(self.code(loop.start), f"{loop.index}_start").text
            stop = self.kept(self.code(loop.stop), f"{loop.index}_stop").text
            turns = f"0, of.longest({start}, {stop}, {conjunction(self.scope.mask)})"
        else:
            stop = self.size(loop.stop)
            turns = f"{self.size(loop.start)}, {stop}"
        outer, taken = self.scope, set(self.names.taken)
        index, turn = self.names.new(loop.index), self.names.new(f"{loop.index}_turn")
        self.emit(f"for {turn} in range({turns}{step}):")
        self.scope = replace(
            outer,
            depth=outer.depth + 1,
            indices={**outer.indices, loop.index: index},
            loops=(*(each for each in outer.loops if each.index != loop.index), loop),
            ends={**outer.ends, loop.index: less(index, stop)} if axis or is_ragged else outer.ends,
            has_columns=outer.has_columns or axis == "COLUMNS",
            known=dict(outer.known),
        )
        value = f"{_SHAPES[axis]}({turn}, {axis})" if axis else f"tl.cast({turn}, tl.int64)"
        self.emit(f"{index} = {start} + {value}" if is_ragged else f"{index} = {value}")
        if axis:
            self.blocked[axis].append(loop)
        return taken
