"""Prints the reads and writes of elements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from opforge.core.expr import Element, Expr, Index, Number, Reduce, parts_of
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

from .lanes import Access, access_of
from .scopes import Names, bare
from .values import PREFIXES, Values

_TURNS_AHEAD = Number(16, True)  # far enough for a row to arrive from main memory


class Accesses(Values):
    def __init__(self, names: Names, arrays: Mapping[str, Array]) -> None:
        super().__init__(names, arrays)
        self.opened: dict[str, bool] = {}  # each array, and whether lanes run along its last dim
        self.collapsed: dict[str, set[int]] = {}  # the dims that a worker's own temporary lacks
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
        self.opened[element.name] |= access_of(element, index).kind == "row"
        return text

    def element(self, node: Element, form: str) -> str:
        if node.name in self.variables:
            return self.variables[node.name]
        array, lanes, active = self.array(node.name), self.scope.lanes, self.scope.active
        if not (lanes and self.varies(node)):
            return f"{PREFIXES[form]}at(&{array}, {self.offset(node)})"
        access = access_of(node, lanes)
        if access.kind in ("row", "strided"):
            self._prefetch(node, access)
            place = f"{self.offset(node)}, {self.step(node, lanes)}"
            return f"{PREFIXES[form]}row(&{array}, {place}, {active})"
        if (access.kind, form) in (("spread", "real"), ("spread", "small"), ("wrapped", "real")):
            self._prefetch(node, access)
            self.opened[node.name] |= access.dim == len(node.subscripts) - 1
            place = f"{self.offset(_with_subscript(node, access.dim, access.rest or ZERO))}, {array}.strides[{access.dim}]"
            ramp = f"{self.lead(access.first)}, {self.value(access.divisor, 'integer')}"
            return f"{PREFIXES[form]}{access.kind}(&{array}, {place}, {ramp}, {active})"
        gathered = f"{'v_' if form == 'real' else 'v_int_'}gather(&{array}, {self._offsets(node)}, {active})"
        return f"v_narrowed({gathered})" if form == "small" else gathered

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
        """Fetches the row that data will pick some turns later in the innermost plain loop."""
        loops = (s.loop.index for s in self.scope.outward() if s.loop and s.loop.index != s.lanes)
        turn = next(loops, None)
        pickers = [e for e in elements_in(*node.subscripts) if turn in free_indices(e)]
        is_lazy = any(
            isinstance(p, Reduce) or getattr(p, "name", "") == "select" for p in parts_of(node)
        )
        if not (turn and pickers and access.kind in ("row", "spread")) or is_lazy:
            return
        if access.kind == "spread" and not isinstance(access.divisor, Number):
            return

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

        later = {turn: integer("add", Index(turn), _TURNS_AHEAD)}
        places = (with_elements(substituted(each, later), (), clamped) for each in node.subscripts)
        ahead = replace(node, subscripts=tuple(places))
        if access.kind == "row":
            offset = self.offset(ahead)
        else:
            access = access_of(ahead, self.scope.lanes or "")
            offset = self.offset(_with_subscript(ahead, access.dim, access.rest or ZERO))
            offset += (
                f" + (uint64_t)of_quotient({self.lead(access.first)}, {self.lead(access.divisor)})"
            )
        self.emit(f"OF_EACH(of_fetch(&{self.array(node.name)}, {offset}, u, vectors));")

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


def _with_subscript(element: Element, dim: int, subscript: Expr) -> Element:
    places = element.subscripts
    return replace(element, subscripts=(*places[:dim], subscript, *places[dim + 1 :]))
