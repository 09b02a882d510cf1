"""Prints the reads and writes of elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opforge.core.expr import Apply, Element, Expr, Index, Number, Range, Reduce, Uniform, parts_of
from opforge.core.integer_bounds import INT32, of_dtypes, within
from opforge.core.nest import (
    FROM_BITS,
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
from .words import Word

# Far enough for a row to arrive from main memory: short rows are used up sooner.
_SHORT_ROW, _TURNS_AHEAD = Number(64, True), (Number(32, True), Number(16, True))


class Accesses(Choices):
    def __init__(self, names: Names, arrays: Mapping[str, Array]) -> None:
        super().__init__(names, arrays)
        self.opened: dict[str, bool] = {}  # each array, and whether lanes run along its last dim
        self.collapsed: dict[str, set[int]] = {}  # the dims that a worker's own temporary lacks
        self.groups: set[str] = set()  # the uniforms that say how many lanes share an element
        self.streamed: dict[str, tuple[str, Expr]] = {}  # an index, and how far ahead to fetch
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
        self.opened[element.name] |= access_of(element, index).kind in ("row", "interleaved")
        return text

    def element(self, node: Element, form: str) -> str:
        if node.name in self.variables:
            return self.variables[node.name]
        if isinstance(node, Word):
            return self._word(node, form)
        array, lanes, active = self.array(node.name), self.scope.lanes, self.scope.active
        if not (lanes and self.varies(node)):
            return f"{PREFIXES[form]}at(&{array}, {self.offset(node)})"
        access = access_of(node, lanes)
        if access.kind in ("row", "strided"):
            array = self._fetched(node, access)
            place = f"{self.offset(node)}, {self.step(node, lanes)}"
            return f"{PREFIXES[form]}row(&{array}, {place}, {active})"
        if access.kind == "interleaved":
            step = self.value(step_of(node.subscripts[-1], lanes) or ZERO, "integer")
            return f"v_interleaved({self._along_last(node)}, {step}, {active})"
        if (access.kind, form) in (("spread", "real"), ("spread", "small"), ("wrapped", "real")):
            ramp, divisor = self._divided(node, access), self.value(access.divisor, "integer")
            if (access.kind, form) == ("spread", "real"):
                is_group = isinstance(access.divisor, Uniform)
                self.groups |= {divisor} if is_group else set()
                ramp += ", is_plain" if is_group else f", of_is_whole_vectors({divisor})"
            return f"{PREFIXES[form]}{access.kind}({ramp}, {active})"
        arguments = f"&{array}, {self._offsets(node)}, {active}"
        if form == "small":
            return f"v_narrowed(v_int_gather({arguments}))"
        return f"{PREFIXES[form]}gather({arguments})"

    def _along_last(self, node: Element) -> str:
        """The array, the offset and the last stride, which is 1 for plain operands."""
        is_row = self.varies(node) and access_of(node, self.scope.lanes or "").kind == "row"
        array = self._fetched(node, Access("row")) if is_row else self.array(node.name)
        self.opened[node.name] = True
        return f"&{array}, {self.offset(node)}, {array}.strides[{len(node.subscripts) - 1}]"

    def _word(self, node: Word, form: str) -> str:
        if form == "integer":
            return f"of_word_at({self._along_last(node)}, {node.width})"
        if form == "small" and self._is_row_of_words(node, node.width):
            return f"v_words({self._along_last(node)}, {node.width}, {self.scope.active})"
        return self.value(node.from_bytes(), form)

    def _is_row_of_words(self, node: Expr, width: int) -> bool:
        if not (isinstance(node, Word) and node.width == width and self.varies(node)):
            return False
        return access_of(node, self.scope.lanes or "").kind == "row"

    def _converted(self, node: Apply, form: str) -> str | None:
        word = node.args[0]
        if node.name == f"{FROM_BITS}float16" and self._is_row_of_words(word, 2):
            assert isinstance(word, Word)
            return f"v_half_words({self._along_last(word)}, {self.scope.active})"
        if node.name == "real" and self.varies(word):
            match word:
                case Apply("sub", (field, Number(int(zero)))) if abs(zero) < 2**24:
                    pass
                case _:
                    field, zero = word, 0
            if fields := self._fields(field, (2,)):
                return f"v_nibble_real({fields}, {zero})"
        return super()._converted(node, form)

    def _small(self, node: Expr) -> str:
        if isinstance(node, Apply) and (fields := self._fields(node, (2, 4, 8))):
            return f"v_small_bit_and({fields}, {self.value(node.args[1], 'small')})"
        return super()._small(node)

    def _fields(self, node: Expr, counts: Sequence[int]) -> str | None:
        """`x[k // 2] >> 4 * (k % 2) & 15`, or the like for that many fields in a byte, unmasked."""
        match node:
            case Apply("bit_and", (Apply("shift_right", (Element() as row, shift)), Number(mask))):
                if isinstance(row, Word) or row.name in self.variables or not self.varies(row):
                    return None
            case _:
                return None
        access = access_of(row, self.scope.lanes or "")
        count = next((n for n in counts if access.divisor == Number(n, True)), None)
        if access.kind != "spread" or not count or mask != 2 ** (8 // count) - 1:
            return None
        place, bits = integer("mod", access.first, access.divisor), Number(8 // count, True)
        if shift not in (integer("mul", bits, place), integer("mul", place, bits)):
            return None
        return f"v_fields({self._divided(row, access)}, {self.scope.active})"

    def _divided(self, node: Element, access: Access) -> str:
        """The array, the offset and the stride of the divided dim, the dividend and the divisor."""
        array = self._fetched(node, access)
        self.opened[node.name] |= access.dim == len(node.subscripts) - 1
        place = f"{self._undivided(node, access)}, {array}.strides[{access.dim}]"
        divisor = self.value(access.divisor, "integer")
        return f"&{array}, {place}, {self.lead(access.first)}, {divisor}"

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

    def _fetched(self, node: Element, access: Access) -> str:
        """The array to read it from. If data picks its row, a later one is prefetched."""
        is_packed = access.kind == "spread" and isinstance(access.divisor, Number)
        if not (access.kind == "row" or is_packed) or not (ahead := self._ahead(node)):
            return self.array(node.name)
        width = node.width if isinstance(node, Word) else 1
        later, offset = self._pinned(ahead, "later")
        self.emit(f"OF_EACH(of_fetch(&{later}, {offset}, {width}, u, vectors));")
        return self._pinned(node, "row")[0]

    def _pinned(self, node: Element, hint: str) -> tuple[str, str]:
        """A copy of the array that points at the first vector, and the offset of vector `u`."""
        access = access_of(node, self.scope.lanes or "")
        if access.kind == "spread":
            quotient = f"of_quotient({self.lead(access.first)}, {self.lead(access.divisor)})"
            offset = f"{self._undivided(node, access)} + (uint64_t){quotient}"
        else:
            offset = self.offset(node)
        name, first = self.names.new(f"{node.name}_{hint}"), offset.replace("OF_LEAD(", "(")
        self.emit(f"const of_array {name} = of_pinned({self.array(node.name)}, {first});")
        return name, offset

    def prefetch_row(self, row: Element, loop: Range, count: str) -> None:
        if ahead := self._ahead(row):
            loop = loop if isinstance(loop.start, Number | Index) else replace(loop, start=ZERO)
            place = f"&{self.array(row.name)}, {self.start_of(ahead, loop)}"
            self.emit(f"of_fetch_row({place}, {count});")

    def _ahead(self, node: Element) -> Element | None:
        """If data picks its row: the one that it picks some turns later in the innermost loop."""
        loops = (s.loop.index for s in self.scope.outward() if s.loop and s.loop.index != s.lanes)
        turn = next(loops, None)
        is_lazy = any(
            isinstance(p, Reduce)
            or (getattr(p, "name", "") == "select" and turn in free_indices(p))
            for p in parts_of(node)
        )
        index, distance = self.streamed.get(node.name, (None, ZERO))
        if (
            turn
            and turn == index
            and turn in free_indices(node)
            and not elements_in(*node.subscripts)
        ):
            later = {turn: integer("add", Index(turn), distance)}
            return replace(node, subscripts=tuple(substituted(s, later) for s in node.subscripts))
        pickers = (each for each in elements_in(*node.subscripts) if turn in free_indices(each))
        if turn is None or is_lazy or not any(pickers):
            return None

        def clamped(element: Element, _: object) -> Expr:
            """The same array has just been read, so it is not empty."""
            pairs = zip(element.subscripts, self.arrays[element.name].shape, strict=True)
            return replace(element, subscripts=tuple(_clamped(*pair, turn) for pair in pairs))

        *rows, width = self.arrays[node.name].shape
        is_short = integer("le", width if rows else ZERO, _SHORT_ROW)
        later = {turn: integer("add", Index(turn), integer("select", is_short, *_TURNS_AHEAD))}
        places = (with_elements(substituted(each, later), (), clamped) for each in node.subscripts)
        return replace(node, subscripts=tuple(places))

    def write(self, target: Element, value: Expr) -> None:
        array, lanes = self.arrays[target.name], self.scope.lanes
        form = "integer" if array.is_integer else "real"
        if target.name in self.variables:
            self.assign(self.variables[target.name], self.value(value, form))
            return
        if isinstance(target, Word):
            text = bare(self.value(value, form))
            self.emit(f"of_put_word({self._along_last(target)}, {target.width}, {text});")
            return
        if not lanes:
            text = bare(self.value(value, form))
            self.emit(
                f"{PREFIXES[form]}put(&{self.array(target.name)}, {self.offset(target)}, {text});"
            )
            return
        if array.is_integer:
            form = "small" if array.dtypes and within(of_dtypes(array.dtypes), INT32) else "wide"
        if form == "wide" and "int32" in array.dtypes and step_of(value, lanes):
            with self.when(f"of_holds(&{self.array(target.name)}, OF_INT32)"):
                self._write_row(target, value, "small", lanes)
            with self.otherwise():
                self._write_row(target, value, form, lanes)
        else:
            self._write_row(target, value, form, lanes)

    def _write_row(self, target: Element, value: Expr, form: str, lanes: str) -> None:
        text = bare(self.value(value, form))
        place = f"&{self.array(target.name)}, {self.offset(target)}, {self.step(target, lanes)}"
        self.emit(f"OF_EACH({PREFIXES[form]}put_row({place}, {self.scope.active}, {text}));")


def _clamped(place: Expr, size: Expr, turn: str) -> Expr:
    """One that only rises from turn to turn is above a subscript that was in range."""
    if not (turn in free_indices(place) or elements_in(place)):
        return place
    below = integer("min", place, integer("sub", size, ONE))
    return below if step_of(place, turn) == ONE else integer("max", below, ZERO)
