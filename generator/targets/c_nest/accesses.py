"""Prints the reads and writes of elements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from opforge.core.expr import Element, Expr, Index, Number, Range, Reduce, Uniform, parts_of
from opforge.core.integer_bounds import INT32, of_dtypes, within
from opforge.core.nest import (
    ONE,
    ZERO,
    Array,
    elements_in,
    free_indices,
    integer,
    step_of,
    substituted,
    with_elements,
)

from .choices import Choices
from .lanes import Access, access_of
from .scopes import Names, bare
from .values import PREFIXES

# Far enough for a row to arrive from main memory: short rows are used up sooner.
_SHORT_ROW, _TURNS_AHEAD = Number(64, True), (Number(32, True), Number(16, True))


class Accesses(Choices):
    def __init__(self, names: Names, arrays: Mapping[str, Array]) -> None:
        super().__init__(names, arrays)
        self.opened: dict[str, bool] = {}  # each array, and whether lanes run along its last dim
        self.collapsed: dict[str, set[int]] = {}  # the dims that a worker's own temporary lacks
        self.groups: set[str] = set()  # the uniforms that say how many lanes share an element
        self.variables: dict[str, str] = {}  # temporaries that have no dims left

    def array(self, name: str) -> str:
        self.opened.setdefault(name, False)
        return self.names.of("array", name)

    def _terms(self, element: Element, factors: Mapping[int, str]) -> str:
        array, gone = self.array(element.name), self.collapsed.get(element.name, ())
        terms = [
            f"{array}.strides[{dim}]" if text == "1" else f"{text} * {array}.strides[{dim}]"
            for dim, text in factors.items()
            if dim not in gone and text != "0"
        ]
        return " + ".join(terms) or "0"

    def offset(self, element: Element) -> str:
        """In the first lane."""
        return self._terms(element, dict(enumerate(map(self.lead, element.subscripts))))

    def step(self, element: Element, index: str) -> str:
        steps = (step_of(subscript, index) or ZERO for subscript in element.subscripts)
        text = self._terms(element, {dim: self.value(s, "integer") for dim, s in enumerate(steps)})
        self.opened[element.name] |= access_of(element, index).kind in ("row", "pairs")
        return text

    def element(self, node: Element, form: str) -> str:
        if node.name in self.variables:
            return self.variables[node.name]
        array, lanes, active = self.array(node.name), self.scope.lanes, self.scope.active
        if not (lanes and self.varies(node)):
            return f"{PREFIXES[form]}at(&{array}, {self.offset(node)})"
        access = access_of(node, lanes)
        if access.kind in ("row", "pairs", "strided"):
            self._prefetch(node, access)
            place = f"{self.offset(node)}, {self.step(node, lanes)}"
            return f"{PREFIXES[form]}row(&{array}, {place}, {active})"
        if (access.kind, form) in (("spread", "real"), ("spread", "small"), ("wrapped", "real")):
            self._prefetch(node, access)
            self.opened[node.name] |= access.dim == len(node.subscripts) - 1
            place = f"{self._undivided(node, access)}, {array}.strides[{access.dim}]"
            divisor = self.value(access.divisor, "integer")
            ramp = f"{self.lead(access.first)}, {divisor}"
            if (access.kind, form) == ("spread", "real"):
                is_group = isinstance(access.divisor, Uniform)
                self.groups |= {divisor} if is_group else set()
                ramp += ", is_plain" if is_group else f", of_is_whole_vectors({divisor})"
            return f"{PREFIXES[form]}{access.kind}(&{array}, {place}, {ramp}, {active})"
        arguments = f"&{array}, {self._offsets(node)}, {active}"
        if form == "small":
            return f"v_narrowed(v_int_gather({arguments}))"
        return f"{PREFIXES[form]}gather({arguments})"

    def _undivided(self, node: Element, access: Access) -> str:
        """The offset without the quotient or the remainder."""
        places = list(node.subscripts)
        places[access.dim] = access.rest or ZERO
        return self.offset(replace(node, subscripts=tuple(places)))

    def start_of(self, row: Element, loop: Range) -> str:
        places = (substituted(each, {loop.index: loop.start}) for each in row.subscripts)
        return self.offset(replace(row, subscripts=tuple(places)))

    def _offsets(self, node: Element) -> str:
        still = {
            d: self.lead(each) for d, each in enumerate(node.subscripts) if not self.varies(each)
        }
        text = f"v_int_splat((int64_t)({self._terms(node, still)}))"
        for dim, subscript in enumerate(node.subscripts):
            if dim not in still:
                stride = f"v_int_splat((int64_t){self.array(node.name)}.strides[{dim}])"
                text = f"v_int_add({text}, v_int_mul({self.value(subscript, 'wide')}, {stride}))"
        return text

    def _prefetch(self, node: Element, access: Access) -> None:
        is_packed = access.kind == "spread" and isinstance(access.divisor, Number)
        if not (access.kind == "row" or is_packed) or not (ahead := self._ahead(node)):
            return
        if is_packed:
            access = access_of(ahead, self.scope.lanes or "")
            quotient = f"of_quotient({self.lead(access.first)}, {self.lead(access.divisor)})"
            offset = f"{self._undivided(ahead, access)} + (uint64_t){quotient}"
        else:
            offset = self.offset(ahead)
        self.emit(f"OF_EACH(of_fetch(&{self.array(node.name)}, {offset}, u, vectors));")

    def prefetch_row(self, row: Element, loop: Range, count: str) -> None:
        if (ahead := self._ahead(row)) and isinstance(loop.start, Number | Index):
            place = f"&{self.array(row.name)}, {self.start_of(ahead, loop)}"
            self.emit(f"of_fetch_row({place}, {count});")

    def _ahead(self, node: Element) -> Element | None:
        """If data picks its row: the one that it picks some turns later in the innermost loop."""
        loops = (s.loop.index for s in self.scope.outward() if s.loop and s.loop.index != s.lanes)
        turn = next(loops, None)
        is_lazy = any(
            isinstance(p, Reduce) or getattr(p, "name", "") == "select" for p in parts_of(node)
        )
        pickers = (each for each in elements_in(*node.subscripts) if turn in free_indices(each))
        if turn is None or is_lazy or not any(pickers):
            return None

        def clamped(element: Element, _: object) -> Expr:
            """The same array has just been read, so it is not empty."""
            sizes = self.arrays[element.name].shape
            places = (
                integer("max", integer("min", place, integer("sub", size, ONE)), ZERO)
                if turn in free_indices(place) or elements_in(place)
                else place
                for place, size in zip(element.subscripts, sizes, strict=True)
            )
            return replace(element, subscripts=tuple(places))

        is_short = integer("le", self.arrays[node.name].shape[-1], _SHORT_ROW)
        later = {turn: integer("add", Index(turn), integer("select", is_short, *_TURNS_AHEAD))}
        places = (with_elements(substituted(each, later), (), clamped) for each in node.subscripts)
        return replace(node, subscripts=tuple(places))

    def write(self, target: Element, value: Expr) -> None:
        array, lanes = self.arrays[target.name], self.scope.lanes
        form = "integer" if array.is_integer else "real"
        if target.name in self.variables:
            self.assign(self.variables[target.name], self.value(value, form))
            return
        if not lanes:
            text = bare(self.value(value, form))
            self.emit(
                f"{PREFIXES[form]}put(&{self.array(target.name)}, {self.offset(target)}, {text});"
            )
            return
        if array.is_integer:
            form = "small" if array.dtypes and within(of_dtypes(array.dtypes), INT32) else "wide"
        text = bare(self.value(value, form))
        place = f"&{self.array(target.name)}, {self.offset(target)}, {self.step(target, lanes)}"
        self.emit(f"OF_EACH({PREFIXES[form]}put_row({place}, {self.scope.active}, {text}));")
