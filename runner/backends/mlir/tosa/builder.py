"""TOSA 1.0's spellings, and the ways round its limits on rank and on lists.

Ops are in MLIR's generic form, because the short forms differ between versions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, converted

from ..ir import constants
from ..ir.builder import Builder, aligned
from ..ir.geometry import Geometry, Sliding
from ..ir.value import Bounds, Ends, Made, Shape, Value, around, replaced
from ..ops.sums import reduce
from . import emulation, float64, maths, scatter
from .convolution import native_convolution
from .pooling import native_pool
from .sorting import ranking

MAX_RANK = 6
MAX_JOINED = 64
MAX_BYTES = 2**31 - 1
MAX_POSITIONS = 2**24  # TOSA has no iota, so positions are spelled out in a constant

_SAME_NAME = "add sub mul abs floor ceil exp log rsqrt sin cos erf reciprocal select"
_ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {
    **{name: f"logical_{name}" for name in ("and", "or", "xor", "not")},
    "neg": "negate",
    "min": "minimum",
    "max": "maximum",
    "eq": "equal",
    "gt": "greater",
    "ge": "greater_equal",
    "quotient": "intdiv",
    "bare_tanh": "tanh",
    **{f"bit_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
    "bare_shift_left": "logical_left_shift",
    "bare_shift_right": "arithmetic_right_shift",
    "bare_shift_right_logical": "logical_right_shift",
}
_MIRRORED = {"lt": "gt", "le": "ge"}
_REDUCERS = {"sum": "sum", "prod": "product", "max": "max", "min": "min"}
_BOOL_REDUCERS = {"max": "any", "min": "all"}


def _numbers(items: Iterable[int]) -> str:
    return ", ".join(map(str, items))


def _kept_order(values: Sequence[Value]) -> Shape | None:
    """Levels are moved before they are transposed, so that channels stay last between layers."""
    transposed = (value.transposed_from for value in values if value.dtype == "int8")
    return next((each[1] for each in transposed if each), None)


class Tosa(Builder):
    NAME, TITLE = "TOSA", "TOSA 1.0"
    HAS_EMPTY_TENSORS = False
    HAS_IOTA = False
    SCATTERS_IN_TURN = False
    SUMS_IN_TURN = True
    DECOMPOSED: ClassVar[Mapping[str, Callable[..., Value]]] = maths.DECOMPOSED

    def stored_shape(self, shape: Shape) -> Shape:
        return shape if len(shape) <= MAX_RANK else (math.prod(shape),)

    def stored_dtype(self, dtype: str) -> str:
        return emulation.STORED.get(dtype, dtype)

    def obstacle(self, value: Value) -> str | None:
        if value.made is Made.IMPOSSIBLE:
            return value.text
        if value.dtype == "float64":
            return float64.NO_FLOAT64
        if value.dtype == "shape":
            return None
        if value.dtype == "int64" and value.known is not None:
            return self.result_obstacle(value)
        if value.numel * dtypes.ITEM_SIZE[self.stored_dtype(value.dtype)] > MAX_BYTES:
            return f"TOSA's level 8K has no tensor of 2 GiB or more, such as {self.type_of(value)}"
        return None

    def result_obstacle(self, value: Value) -> str | None:
        is_lost = value.dtype == "int64" and not emulation.fits(emulation.bounds_of(value))
        return emulation.NO_INT64 if is_lost else None

    def as_result(self, value: Value) -> Value:
        return (value.dtype == "float64" and float64.as_float32(value)) or value

    def bounds_of(self, value: Value) -> Bounds:
        return emulation.bounds_of(value)

    def clamp_index(self, index: Value, low: int, high: int) -> Value:
        low, high = max(low, -(2**31)), min(max(high, low), 2**31 - 1)
        return emulation.as_int32(self, index).apply("max", low).apply("min", high)

    def constant_text(self, value: Value) -> str:
        literal = constants.literal(converted(value.known, self.stored_dtype(value.dtype)))
        kind = self.type_of(value)
        return f'"tosa.const"() <{{values = {literal} : {kind}}}> : () -> {kind}'

    def type_of(self, value: Value) -> str:
        if value.dtype == "shape":
            return f"!tosa.shape<{value.numel}>"
        return super().type_of(value)

    def tosa(
        self,
        name: str,
        operands: Sequence[Value],
        shape: Shape,
        dtype: str,
        attributes: str = "",
        bounds: Bounds | None = None,
    ) -> Value:
        text = (
            f'"tosa.{name}"({", ".join(["%s"] * len(operands))})'
            + (f" <{{{attributes}}}>" if attributes else "")
            + f" : ({', '.join(map(self.type_of, operands))}) -> {self.type(shape, dtype)}"
        )
        return self.op(text, operands, shape, dtype, bounds)

    def zero_point(self, value: Value) -> Value:
        return self.constant(0, value.dtype, (1,))

    def inline(self, array: Array) -> Value:
        """An operand that must be a constant of the module, such as a table."""
        key = ("inline", array.dtype, array.tobytes())
        if key not in self._built:
            self._built[key] = self.known(array, (array.size,))
            self._built[key].stays_inline = True
        return self._built[key]

    def _shape(self, sizes: Sequence[int]) -> Value:
        listed = f"[{_numbers(sizes)}]" if sizes else ""
        text = f"values = dense<{listed}> : tensor<{len(sizes)}xindex>"
        text = f'"tosa.const_shape"() <{{{text}}}> : () -> !tosa.shape<{len(sizes)}>'
        value = self.op(text, [], (len(sizes),), "shape")
        value.name = "shape"
        return value

    def emit_iota(self, shape: Shape, dim: int, dtype: str) -> Value:
        if (count := shape[dim]) > MAX_POSITIONS:
            why = f"TOSA has no iota, and {count} positions are too many for a constant"
            return self.impossible(why, shape, dtype)
        line = converted(np.arange(count, dtype=np.int64), dtype)
        return self.broadcast(self.known(line, replaced((1,) * len(shape), dim, count)), shape)

    # Elements

    def _applied(self, name: str, args: list[Value], dtype: str) -> Value:
        if dtype == "float64" and (narrowed := float64.applied(self, name, args)):
            return narrowed
        if (name, dtype) == ("div", "float32") and float64.is_stored(self.step):
            name = name if args[0].is_all(1) else "nearest_div"  # which itself takes reciprocals
        result = super()._applied(name, args, dtype)
        if dtype == "float32" and (limits := emulation.limits_after(name, args)):
            result.limits = limits
        return result

    def emit_elementwise(self, name: str, args: list[Value], shape: Shape, dtype: str) -> Value:
        if name == "ne":
            return ~self.apply("eq", *args)
        if name in _MIRRORED:
            return self.apply(_MIRRORED[name], *args[::-1])
        if len(shape) > MAX_RANK:
            flat = [self.reshape(self.broadcast(arg, shape), [math.prod(shape)]) for arg in args]
            return self.reshape(self.apply(name, *flat), shape)
        if args[-1].dtype in dtypes.INTEGERS:
            return emulation.integer_op(self, name, args, shape, dtype)
        return self.elementwise(name, args, shape, dtype)

    def elementwise(
        self, name: str, args: list[Value], shape: Shape, dtype: str, bounds: Bounds | None = None
    ) -> Value:
        """One op, with no thought of overflow."""
        operands = [self.reshape(arg, aligned(arg.shape, len(shape))) for arg in args]
        if name == "mul":
            operands.append(self.constant(0, "int8", (1,)))  # its shift
        if name == "neg":
            operands += [self.zero_point(args[0])] * 2
        attributes = "round = false" if name == "bare_shift_right" else ""
        return self.tosa(_ELEMENTWISE.get(name, name), operands, shape, dtype, attributes, bounds)

    def emit_convert(self, value: Value, dtype: str) -> Value:
        if "float64" in (value.dtype, dtype):
            return float64.convert(self, value, dtype)
        if value.rank > MAX_RANK:
            flat = self.convert(self.reshape(value, [value.numel]), dtype)
            return self.reshape(flat, value.shape)
        return emulation.convert(self, value, dtype)

    # Movement. Above the rank limit each op works on merged dims. The reshapes between two such
    # ops cancel, so a value of too high a rank is never needed.

    def _moved(
        self, name: str, values: list[Value], shape: Shape, *sizes: Shape, attributes: str = ""
    ) -> Value:
        operands = [*values, *map(self._shape, sizes)]
        bounds = emulation.hull(values) if values[0].dtype in dtypes.INTEGERS else None
        return self.tosa(name, operands, shape, values[0].dtype, attributes, bounds)

    def emit_reshape(self, value: Value, shape: Shape) -> Value:
        if value.dtype == "float64" and value.widened_from:
            return self.convert(self.reshape(value.widened_from, shape), "float64")
        return self._moved("reshape", [value], shape, shape)

    def emit_transpose(self, value: Value, dims: Shape, shape: Shape) -> Value:
        if value.transposed_from:
            source, first = value.transposed_from
            return self.transpose(source, [first[d] for d in dims])
        if value.rank <= MAX_RANK:
            order = f"perms = array<i32: {_numbers(dims)}>"
            result = self._moved("transpose", [value], shape, attributes=order)
            result.transposed_from = value, dims
            return result
        sizes, rest, placed = value.shape, list(range(value.rank)), 1
        for dim in dims:
            passed = math.prod(sizes[d] for d in rest if d < dim)
            after = math.prod(sizes[d] for d in rest if d > dim)
            value = self.reshape(value, (placed, passed, sizes[dim], after))
            value = self.transpose(value, (0, 2, 1, 3))
            rest.remove(dim)
            placed *= sizes[dim]
        return self.reshape(value, shape)

    def untransposed(self, value: Value, dims: Shape) -> Value:
        """What gives the value when it is transposed by `dims`."""
        return self.transpose(value, [dims.index(d) for d in range(len(dims))])

    def emit_broadcast(self, value: Value, shape: Shape) -> Value:
        if value.dtype == "float64" and value.widened_from:
            return self.convert(self.broadcast(value.widened_from, shape), "float64")
        sizes = aligned(value.shape, len(shape))
        if len(shape) <= MAX_RANK:
            repeats = tuple(n // size for n, size in zip(shape, sizes, strict=True))
            return self._moved("tile", [self.reshape(value, sizes)], shape, repeats)
        for dim, size in enumerate(shape):
            merged = self.reshape(value, around(sizes, dim, sizes[dim]))
            value = self.broadcast(merged, around(sizes, dim, size))
            sizes = replaced(sizes, dim, size)
        return self.reshape(value, shape)

    def emit_slice(self, value: Value, dim: int, start: int, count: int, step: int) -> Value:
        size, shape = value.shape[dim], replaced(value.shape, dim, count)
        if value.rank > MAX_RANK:
            merged = self.reshape(value, around(value.shape, dim, size))
            return self.reshape(self.slice(merged, 1, start, count, step), shape)
        if dims := _kept_order([value]):
            part = self.slice(self.untransposed(value, dims), dims[dim], start, count, step)
            return self.transpose(part, dims)
        if step == 1:
            return self._moved(
                "slice", [value], shape, replaced((0,) * len(shape), dim, start), shape
            )
        # TOSA has no stride, so this takes one column of rows that are `step` long.
        if count * step > size:
            last = self.slice(value, dim, start + (count - 1) * step, 1)
            return self.concat([self.slice(value, dim, start, count - 1, step), last], dim)
        first = min(start, size - count * step)
        rows = self.slice(value, dim, first, count * step)
        rows = self.reshape(rows, around(shape, dim, count, step))
        return self.reshape(self.slice(rows, 2, start - first, 1), shape)

    def emit_reverse(self, value: Value, dims: Shape) -> Value:
        shape = value.shape
        for dim in dims:
            if len(shape) > MAX_RANK:
                value, dim = self.reshape(value, around(shape, dim, shape[dim])), 1
            value = self._moved("reverse", [value], value.shape, attributes=f"axis = {dim} : i32")
        return self.reshape(value, shape)

    def emit_concat(self, values: list[Value], dim: int, shape: Shape) -> Value:
        if len(shape) > MAX_RANK:
            merged = [self.reshape(v, around(shape, dim, v.shape[dim])) for v in values]
            return self.reshape(self.concat(merged, 1), shape)
        if self.stored_dtype(values[0].dtype) == "int16":  # TOSA 1.0 can move it but not join it
            wide = self.concat([self.convert(value, "int32") for value in values], dim)
            return self.convert(wide, values[0].dtype)
        if len(values) > MAX_JOINED:
            starts = range(0, len(values), MAX_JOINED)
            return self.concat([self.concat(values[i : i + MAX_JOINED], dim) for i in starts], dim)
        dims = _kept_order(values) or tuple(range(len(shape)))
        parts = [self.untransposed(value, dims) for value in values]
        shape = replaced(parts[0].shape, dims[dim], shape[dim])
        joined = self._moved("concat", parts, shape, attributes=f"axis = {dims[dim]} : i32")
        return self.transpose(joined, dims)

    def emit_pad(self, value: Value, dim: int, low: int, high: int, step: int) -> Value:
        shape, count = value.shape, value.shape[dim]
        if step > 1:
            column = self.reshape(value, around(shape, dim, count, 1))
            rows = self.pad(column, 2, 0, step - 1)
            value = self.reshape(rows, replaced(shape, dim, count * step))
            return self.pad(value, dim, low, high - (step - 1))
        ends = [(low, high) if d == dim else (0, 0) for d in range(value.rank)]
        return self.surround(value, value.like(0), ends)

    def emit_surround(self, value: Value, fill: Value, ends: Ends, shape: Shape) -> Value:
        if value.rank > MAX_RANK:
            sizes = value.shape
            for dim, end in enumerate(ends):
                merged = self.reshape(value, around(sizes, dim, sizes[dim]))
                value = self.surround(merged, fill, [(0, 0), end, (0, 0)])
                sizes = replaced(sizes, dim, shape[dim])
            return self.reshape(value, shape)
        if dims := _kept_order([value]):
            ends = [ends[dims.index(d)] for d in range(value.rank)]
            return self.transpose(self.surround(self.untransposed(value, dims), fill, ends), dims)
        bounds = emulation.hull([value, fill]) if value.dtype in dtypes.INTEGERS else None
        operands = [value, self._shape([n for end in ends for n in end]), self.reshape(fill, (1,))]
        return self.tosa("pad", operands, shape, value.dtype, "", bounds)

    def pad_with_zeros(self, value: Value, ends: list[int]) -> Value:
        """`ends` has how many zeros go before and after each dim."""
        return self.surround(value, value.like(0), list(zip(ends[::2], ends[1::2], strict=True)))

    def emit_update(self, base: Value, piece: Value, starts: Shape) -> Value:
        dim = next((d for d, n in enumerate(piece.shape) if n != base.shape[d]), None)
        if dim is None:
            return piece
        start, count = starts[dim], piece.shape[dim]
        middle = self.emit_update(self.slice(base, dim, start, count), piece, starts)
        after = self.slice(base, dim, start + count, base.shape[dim] - start - count)
        return self.concat([self.slice(base, dim, 0, start), middle, after], dim)

    # Sums and picks

    def emit_reduce(self, reducer: str, value: Value, dims: Shape) -> Value:
        return functools.reduce(functools.partial(self._reduced, reducer), reversed(dims), value)

    def _reduced(self, reducer: str, value: Value, dim: int) -> Value:
        if value.rank > MAX_RANK:
            merged = self.reshape(value, around(value.shape, dim, value.shape[dim]))
            return self.reshape(self._reduced(reducer, merged, 1), replaced(value.shape, dim, 1))
        if value.dtype in dtypes.INTEGERS:
            return emulation.integer_reduction(self, reducer, value, dim)
        return self.reduction(reducer, value, dim)

    def reduction(
        self, reducer: str, value: Value, dim: int, bounds: Bounds | None = None
    ) -> Value:
        """One op, with no thought of overflow."""
        name = (_BOOL_REDUCERS if value.dtype == "bool" else _REDUCERS)[reducer]
        shape = replaced(value.shape, dim, 1)
        return self.tosa(
            f"reduce_{name}", [value], shape, value.dtype, f"axis = {dim} : i32", bounds
        )

    def emit_position_of(self, reducer: str, value: Value, dim: int) -> Value | None:
        if value.dtype not in ("int8", "float32"):
            return None
        if value.rank > MAX_RANK:
            value, dim = self.reshape(value, around(value.shape, dim, value.shape[dim])), 1
        if reducer == "min":
            value = value.apply("bit_not" if value.dtype == "int8" else "neg")
        shape, bounds = value.shape[:dim] + value.shape[dim + 1 :], (0, value.shape[dim] - 1)
        found = self.tosa("argmax", [value], shape, "int32", f"axis = {dim} : i32", bounds)
        return self.convert(found, "int64")

    def emit_pool(
        self, reducer: str, value: Value, slides: list[Sliding], shape: Shape
    ) -> Value | None:
        return native_pool(self, reducer, value, slides, shape)

    def emit_matmul(self, left: Value, right: Value) -> Value:
        dtype, shape = left.dtype, (*left.shape[:-1], right.shape[-1])
        (batch, rows, depth), columns = aligned(left.shape, 3), shape[-1]
        if dtype in dtypes.INTEGERS and dtype != "int8":  # tosa.matmul takes no other integers
            left = self.reshape(left, (batch, rows, depth, 1))
            right = self.reshape(right, (batch, 1, depth, columns))
            return self.reshape(reduce("sum", left * right, [2]), shape)
        factors = [self.reshape(factor, aligned(factor.shape, 3)) for factor in (left, right)]
        operands = factors + [self.zero_point(left)] * 2
        total = "int32" if dtype == "int8" else dtype
        product = self.tosa("matmul", operands, (batch, rows, columns), total)
        return self.reshape(self.convert(product, dtype), shape)

    def emit_gather(self, source: Value, index: Value) -> Value:
        if source.dtype == "bool":
            return self.convert(self.emit_gather(self.convert(source, "int8"), index), "bool")
        bounds = emulation.hull([source]) if source.dtype in dtypes.INTEGERS else None
        operands = [source, emulation.as_int32(self, index)]
        return self.tosa(
            "gather", operands, (*index.shape, source.shape[2]), source.dtype, "", bounds
        )

    def emit_scatter(self, reducer: str, table: Value, index: Value, updates: Value) -> Value:
        if reducer != "set":
            return scatter.combined(self, reducer, table, index, updates)
        if table.dtype == "bool":
            table, updates = self.convert(table, "int8"), self.convert(updates, "int8")
            return self.convert(self.emit_scatter(reducer, table, index, updates), "bool")
        bounds = emulation.hull([table, updates]) if table.dtype in dtypes.INTEGERS else None
        operands = [table, emulation.as_int32(self, index), updates]
        return self.tosa("scatter", operands, table.shape, table.dtype, "", bounds)

    def emit_ranking(self, rows: Value, k: int, largest: bool) -> Value:
        return ranking(rows, k, largest)

    def emit_convolution(
        self, image: Value, weight: Value, bias: Value | None, geometry: Geometry
    ) -> Value | None:
        return native_convolution(self, image, weight, bias, geometry)
