"""Prints the C functions of a nest: its stages, its checks, and the right factors of its GEMMs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opforge.core import dtypes
from opforge.core.expr import Expr, Flag, Index, Range
from opforge.core.nest import Array, Check, Sweep, arrays_read, integer, stores_of

from ...nests.contractions import Contraction
from .frame import truth
from .groups import owned_dim
from .lanes import lines_are_columns, vectors_at_once
from .layouts import Buffered, shared_dims
from .scopes import Scope, bare
from .statements import FIRST, OWNED, STOP, Statements

_ANY, _STORED = "OF_ANY_DTYPE", "stored"
_INDEX_DTYPES = ("int32", "int64")


@dataclass(frozen=True)
class Function:
    name: str
    about: str
    lines: Sequence[str]
    plain: Sequence[str]  # the conditions under which its operands are plain
    rows: str = ""  # an array whose dtype the other rows of reals must then have
    indices: Sequence[str] = ()  # fields of int32 or int64, if it is built for each of the two


class Printer(Statements):
    """Prints one function."""

    def checks(self, name: str) -> Function:
        for statement in self.group.statements:
            self.statement(statement)
        self.emit("return true;")
        first = self.group.statements[0]
        about = f"In {first.place}" if isinstance(first, Check) else "The subscripts of each step"
        function = self._finished(name, about, {})
        return (
            function if self.walks_segments and not function.rows else replace(function, plain=())
        )

    def stage(self, name: str, buffers: Mapping[str, str]) -> Function:
        group, rank = self.group, len(self.group.shared)
        self.loops = group.shared
        self.emit(
            f"const of_tiling *tiling = &frame->{name};",
            f"int64_t at[{rank + 1}];",
            f"of_find_tile(tiling, {rank}, first, at);",
        )
        advance = f"tile++, of_next_tile(tiling, {rank}, at)"
        with self.block(f"for (int64_t tile = first; tile < stop; {advance}) {{", Scope()):
            self._enter_tile()
            for each in self.layout.private:
                self._take_part(self.arrays[each])
            for buffered in self.layout.buffered:
                self._move_tile(
                    buffered, buffers[buffered.name], "in" if buffered.is_filled else ""
                )
            for position, statement in enumerate(group.statements):
                self.streamed = self._streamed(position)
                self.statement(statement)
            for buffered in (each for each in self.layout.buffered if each.is_written):
                self._move_tile(buffered, buffers[buffered.name], "out")
        targets = dict.fromkeys(store.target.name for store in stores_of(group.statements))
        # Without lanes, a test of the dtype at each element would be much of the work.
        is_scalar = not any("OF_ALONG" in line for line in self.scope.lines)
        indices = [n for n in self.opened if is_scalar and self.arrays[n].dtypes == _INDEX_DTYPES]
        return self._finished(name, f"Writes {', '.join(targets)}", buffers, indices)

    def _streamed(self, position: int) -> dict[str, tuple[str, Expr]]:
        """Memory would be idle during the later passes over a tile's rows. So the second pass over
        a tensor fetches the rows of the next tile."""
        statements, shared = self.group.statements, self.group.shared
        if not shared or any(isinstance(each, Sweep) for each in statements):
            return {}
        earlier = Counter(name for each in statements[:position] for name in arrays_read(each))
        ahead = shared[-1].index, integer("sub", STOP, FIRST)
        return {n: ahead for n in earlier if earlier[n] == 1 and self.arrays[n].tensor is not None}

    def _enter_tile(self) -> None:
        shared = self.group.shared
        for dim, each in enumerate(shared[:-1]):
            self._declare(Index(each.index), each.index, f"at[{dim}]")
        if shared:
            index, size = shared[-1].index, self.value(shared[-1].stop, "integer")
            first = self._declare(FIRST, f"{index}_first", f"at[{len(shared) - 1}]")
            count = f"of_min(tiling->block, {size} - {first})"
            self._declare(STOP, f"{index}_stop", f"{first} + {count}")
        if (owned := owned_dim(self.group)) is not None:
            target = self.arrays[stores_of(self.group.statements)[0].target.name]
            size = self.value(target.shape[owned], "integer")
            for end, more in zip(OWNED, ("", " + 1"), strict=True):
                text = f"of_owned_from(tiling, at[{len(shared)}]{more}, {size})"
                self._declare(end, end.name.replace(" ", "_"), text)

    def _declare(self, index: Index, hint: str, text: str) -> str:
        name = self.names.rename("index", index.name, hint)
        self.emit(f"OF_MAYBE_UNUSED const int64_t {name} = {text};")
        return name

    def _take_part(self, array: Array) -> None:
        if not array.shape:
            form, zero = ("integer", "0") if array.is_integer else ("real", "v_splat(0)")
            self.variables[array.name] = self.variable(array.name, form, zero, False)
            return
        dims, tiled, first = shared_dims(self.group, array.name), -1, "0"
        if self.group.shared:
            tiled, first = dims.pop(self.group.shared[-1].index), self.value(FIRST, "integer")
        self.collapsed[array.name] = set(dims.values())
        self.emit(f"of_take_part(&{self.array(array.name)}, worker, {tiled}, {first});")

    def _move_tile(self, each: Buffered, buffer: str, way: str) -> None:
        """`way` is in, out, or neither, for a buffer that the tile only writes."""
        array, tiled = self.array(each.name), self.group.shared[-1].index
        first, stop = (self.value(end, "integer") for end in (FIRST, STOP))
        corner = ["0"] * len(self.arrays[each.name].shape)
        for index, dim in each.dims.items():
            corner[dim] = first if index == tiled else self.names.of("index", index)
        with self.when(f"frame->{buffer}"):
            if way != "out":
                self.emit(f"of_take_part(&{array}, worker, {len(corner) - 1}, {first});")
            if way:
                box = f"OF_INTS({', '.join(corner)}), {each.dims[tiled]}, {stop} - {first}"
                tensors = f"frame->{array}, frame->{buffer}, worker"
                self.emit(f"of_move_tile({tensors}, {box}, {truth(way == 'out')});")

    def factor(self, name: str, each: Contraction) -> Function:
        across, along = (each.columns, each.depth)[:: 1 if lines_are_columns(each) else -1]
        self.loops, lanes = (*each.batch, *each.columns, *each.depth), along[-1].index
        self.note_shared([each.right])
        self._unflatten("batch", each.batch)
        self._unflatten("line", across)
        with self.block("for (int64_t done = 0; done < count;) {", Scope()):
            self._unflatten("(first + done)", [*along[:-1], replace(along[-1], index=FIRST.name)])
            first, size = self.value(FIRST, "integer"), self.value(along[-1].stop, "integer")
            stop = self._declare(STOP, f"{lanes}_stop", f"of_min({first} + count - done, {size})")
            vectors = vectors_at_once([each.right], lanes)
            with self.under([Range(lanes, FIRST, STOP)], lanes, vectors):
                place = f"to + done + ({self.lead(Index(lanes))} - {first})"
                value = bare(self.value(each.right, "real"))
                self.emit(f"OF_EACH(v_store_some({place}, active, {value}));")
            self.emit(f"done += {stop} - {first};")
        return self._finished(name, f"The right factor of {each.product}", {})

    def _unflatten(self, position: str, loops: Sequence[Range]) -> None:
        for loop in reversed(loops):
            is_outermost = loop is loops[0]
            size = "" if is_outermost else self.value(loop.stop, "integer")
            text = bare(position) if is_outermost else f"{position} % {size}"
            self._declare(Index(loop.index), loop.index.replace(" ", "_"), text)
            position = f"{position} / {size}"

    def _finished(
        self, name: str, about: str, buffers: Mapping[str, str], indices: Sequence[str] = ()
    ) -> Function:
        """With the lines that take its arrays and uniforms from the frame."""
        heading: list[str] = []
        plain = [f"of_is_whole_vectors(frame->{name})" for name in sorted(self.groups)]
        for each in self.layout.buffered:
            field, dim = self.array(each.name), each.dims[self.group.shared[-1].index]
            tensors = f"frame->{field}, frame->{buffers[each.name]}"
            rank = len(self.arrays[each.name].shape)
            heading.append(f"of_array {field} = of_open_along({tensors}, {rank}, {dim});")
        for array in (self.arrays[each] for each in self.opened if each not in buffers):
            heading.append(self._opening(array, plain, array.name in indices))
        for field, node in self.given.items():
            kind = "bool" if isinstance(node, Flag) else "int64_t" if node.is_integer else "of_real"
            heading.append(f"const {kind} {field} = frame->{field};")
        rows = [
            n for n in self.opened if n not in buffers and self._dtype_of(self.arrays[n]) == _STORED
        ]
        rows.sort(key=lambda each: self.arrays[each].is_optional)
        first = f"frame->{self.array(rows[0])}" if rows else ""
        lines = [*heading, *self.scope.lines]
        return Function(name, about, lines, plain, first, [*map(self.array, indices)])

    def _opening(self, array: Array, plain: list[str], is_index: bool) -> str:
        field, is_dense = self.array(array.name), self.opened[array.name]
        is_dense |= array.dtypes == _INDEX_DTYPES and len(array.shape) == 1
        is_private = array.name in self.layout.private
        dtype, dense = self._dtype_of(array), truth(is_dense)
        if is_index:
            dtype, dense = "index_dtype", "is_plain" if array.shape else dense
            plain.append(f"of_is_plain(frame->{field}, {dtype}, {truth(bool(array.shape))})")
        elif array.tensor is not None or (array.home and not is_private):
            if is_dense or dtype != _ANY:
                plain.append(f"of_is_plain(frame->{field}, {dtype}, {dense})")
            dtype = dtype if dtype in (_ANY, _STORED) else f"is_plain ? {dtype} : {_ANY}"
            dense = "is_plain" if is_dense else dense
        if array.dtypes == _INDEX_DTYPES and not is_index:
            plain.append(f"frame->{field}->origin != OF_POSITION")
            opened = f"of_open_indices(frame->{field}, {len(array.shape)}, is_plain, {dense})"
            return f"const of_array {field} = {opened};"
        opened = f"frame->{field}, {len(array.shape)}, {_possible(array)}, {dtype}, {dense}"
        return f"{'' if is_private else 'const '}of_array {field} = of_open({opened});"

    def _dtype_of(self, array: Array) -> str:
        """When the operands are plain."""
        if array.tensor is None:
            return "OF_INT64" if array.is_integer else "OF_COMPUTE"
        if len(array.dtypes) == 1 and array.shape:  # a Python number may stand for one with no dims
            return dtypes.macro(array.dtypes[0])
        return _STORED if self.opened[array.name] and not array.is_integer else _ANY


def _possible(array: Array) -> str:
    """A bit for each dtype that it may have."""
    if array.tensor is None:
        return "1u << OF_INT64" if array.is_integer else "1u << OF_COMPUTE"
    bits = (f"1u << {dtypes.macro(name)}" for name in array.dtypes)
    return " | ".join(bits) if array.is_integer else "OF_DTYPES"
