"""StableHLO's spellings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from opforge.core import dtypes

from ..ir import constants, maths
from ..ir.builder import Builder, aligned
from ..ir.geometry import Geometry, Sliding, with_bias
from ..ir.value import Ends, Shape, Value, replaced
from .bits import bitcast, bits_of
from .fft import fft
from .regions import REDUCERS, choosing, combiner, combining
from .sorting import ranking

_SAME_NAME = "add abs floor ceil sqrt rsqrt log tan tanh atan2 remainder and or xor not"
_ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "quotient": "divide",
    "fmod": "remainder",
    "neg": "negate",
    "min": "minimum",
    "max": "maximum",
    "round": "round_nearest_even",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "pow": "power",
    **{f"bit_{name}": name for name in ("and", "or", "xor", "not")},
    "bare_shift_left": "shift_left",
    "bare_shift_right": "shift_right_arithmetic",
    "bare_shift_right_logical": "shift_right_logical",
}
_CHOICE_WORK = 40  # the interpreter's, to choose between two elements with keys


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _window(slides: list[Sliding], rank: int) -> str:
    dims = [Sliding(1, 1, 1, 0, 0)] * (rank - len(slides)) + slides
    lists = {
        "dimensions": [slide.size for slide in dims],
        "strides": [slide.stride for slide in dims],
        "dilations": [slide.dilation for slide in dims],
    }
    attributes = [f"window_{key} = array<i64: {_list(ns)[1:-1]}>" for key, ns in lists.items()]
    padding = _list([slide.low, slide.high] for slide in dims)
    return ", ".join([*attributes, f"padding = dense<{padding}> : tensor<{rank}x2xi64>"])


def _taps(slides: list[Sliding], shape: Shape) -> int:
    """In all windows, with two more for each to begin and end it."""
    return math.prod(shape) * (2 + math.prod(slide.size for slide in slides))


class StableHlo(Builder):
    NAME = TITLE = "StableHLO"
    HAS_EMPTY_TENSORS = True
    HAS_IOTA = True
    HAS_LOOPS = True
    HAS_BITCAST = True
    SCATTERS_IN_TURN = True
    DECOMPOSED: ClassVar[Mapping[str, Callable[..., Value]]] = {"erf": maths.erf}

    def _op(
        self, text: str, operands: Sequence[Value], shape: Shape, dtype: str = "", work: int = 0
    ) -> Value:
        dtype = dtype or operands[0].dtype
        types = f"({', '.join(map(self.type_of, operands))}) -> {self.type(shape, dtype)}"
        return self.op(f"{text} : {types}", operands, shape, dtype, work=work)

    def constant_text(self, value: Value) -> str:
        literal = constants.literal(value.known) if value.numel else "dense<>"
        return f"stablehlo.constant {literal} : {self.type_of(value)}"

    def emit_iota(self, shape: Shape, dim: int, dtype: str) -> Value:
        return self.op(f"stablehlo.iota dim = {dim} : {self.type(shape, dtype)}", [], shape, dtype)

    def emit_elementwise(self, name: str, args: list[Value], shape: Shape, dtype: str) -> Value:
        spelling = _ELEMENTWISE.get(name)
        if spelling == "power" and _is_far_power_of_two(args[0]):
            # LLVM would make it exp2(n * x) and round that product, so the base is hidden.
            args = [args[1].apply("isnan").choose(args[1], args[0]), args[1]]
        args = [self.broadcast(arg, shape) for arg in args]
        if spelling == "log_plus_one" and dtype == "float64":
            # XLA's series for it loses two digits between -0.41 and -0.3.
            series = self._op("stablehlo.log_plus_one %s", args, shape, dtype)
            return (args[0] < -0.25).choose((args[0] + 1).apply("log"), series)
        if name == "select":
            return self._op("stablehlo.select %s, %s, %s", args, shape, dtype)
        if name not in _ELEMENTWISE:
            return self._op(f"stablehlo.compare {name.upper()}, %s, %s", args, shape, dtype)
        is_logical = name == "bare_shift_right" and dtype in dtypes.UNSIGNED
        spelling = "shift_right_logical" if is_logical else _ELEMENTWISE[name]
        text = f"stablehlo.{spelling} {', '.join(['%s'] * len(args))}"
        return self.op(f"{text} : {self.type(shape, dtype)}", args, shape, dtype)

    def emit_convert(self, value: Value, dtype: str) -> Value:
        if value.dtype == "bool" and dtype in dtypes.FLOATS:
            # XLA turns a product with a converted bool into a select, which loses NaN * 0.
            value = self._op("stablehlo.convert %s", [value], value.shape, "int8")
        if (row := dtypes.DTYPES[dtype]).saturates:  # StableHLO would make NaN of the rest
            value = value.apply("max", -row.largest).apply("min", row.largest)
        if not dtypes.is_float(value.dtype) or dtypes.is_float(dtype):
            return self._op("stablehlo.convert %s", [value], value.shape, dtype)
        # What does not fit is left undefined by StableHLO. Ours saturates to int64, then wraps.
        end = 2.0**63
        inside = (abs(value) < end).choose(value, 0)
        whole = self._op("stablehlo.convert %s", [inside], value.shape, "int64")
        whole = (value >= end).choose(2**63 - 1, (value <= -end).choose(-(2**63), whole))
        return self.convert(whole, dtype)

    def bitcast(self, value: Value, dtype: str, shape: Shape) -> Value:
        return bitcast(value, dtype, shape)

    def is_set(self, value: Value) -> Value:
        """By its bits, since XLA compares a denormal equal to zero."""
        if value.dtype not in dtypes.FLOATS or value.known is not None:
            return super().is_set(value)
        _, size = bits_of(value)
        return size.apply("ne", 0)

    def emit_reshape(self, value: Value, shape: Shape) -> Value:
        return self._op("stablehlo.reshape %s", [value], shape)

    def emit_transpose(self, value: Value, dims: Shape, shape: Shape) -> Value:
        return self._op(f"stablehlo.transpose %s, dims = {_list(dims)}", [value], shape)

    def emit_broadcast(self, value: Value, shape: Shape) -> Value:
        dims = list(range(len(shape) - value.rank, len(shape)))
        # This op inserts dims of size 1 by itself, so a reshape that did only that can go.
        long = [d for d, n in enumerate(aligned(value.shape, len(shape))) if n != 1]
        base = value.reshaped_from
        if base is not None and base.shape == tuple(shape[d] for d in long):
            value, dims = base, long
        return self._op(f"stablehlo.broadcast_in_dim %s, dims = {_list(dims)}", [value], shape)

    def emit_slice(self, value: Value, dim: int, start: int, count: int, step: int) -> Value:
        ranges = [f"0:{n}" for n in value.shape]
        ranges[dim] = f"{start}:{start + (count - 1) * step + 1}" + f":{step}" * (step > 1)
        shape = replaced(value.shape, dim, count)
        return self._op(f"stablehlo.slice %s {_list(ranges)}", [value], shape)

    def emit_reverse(self, value: Value, dims: Shape) -> Value:
        text = f"stablehlo.reverse %s, dims = {_list(dims)} : {self.type_of(value)}"
        return self.op(text, [value], value.shape, value.dtype)

    def emit_concat(self, values: list[Value], dim: int, shape: Shape) -> Value:
        return self._op(f"stablehlo.concatenate {'%s, ' * len(values)}dim = {dim}", values, shape)

    def emit_pad(self, value: Value, dim: int, low: int, high: int, step: int) -> Value:
        amounts = (
            f"{key} = {_list(replaced((0,) * value.rank, dim, amount))}"
            for key, amount in (("low", low), ("high", high), ("interior", step - 1))
        )
        shape = replaced(value.shape, dim, low + (value.shape[dim] - 1) * step + 1 + high)
        return self._op(
            f"stablehlo.pad %s, %s, {', '.join(amounts)}", [value, value.like(0)], shape
        )

    def emit_surround(self, value: Value, fill: Value, ends: Ends, shape: Shape) -> Value:
        low, high = map(_list, zip(*ends, strict=True))
        amounts = f"low = {low}, high = {high}, interior = {_list([0] * value.rank)}"
        return self._op(f"stablehlo.pad %s, %s, {amounts}", [value, fill], shape)

    def emit_update(self, base: Value, piece: Value, starts: Shape) -> Value:
        operands = [base, piece, *(self.constant(start, "int64") for start in starts)]
        text = f"stablehlo.dynamic_update_slice {', '.join(['%s'] * len(operands))}"
        return self._op(text, operands, base.shape)

    def emit_pool(
        self, reducer: str, value: Value, slides: list[Sliding], shape: Shape
    ) -> Value | None:
        if reducer not in REDUCERS:
            return None
        return self._op(
            f'"stablehlo.reduce_window"(%s, %s) <{{{_window(slides, value.rank)}}}> '
            + combining(reducer, value.dtype, self.type((), value.dtype)),
            [value, value.like(constants.identity(reducer, value.dtype))],
            shape,
            work=8 * _taps(slides, shape),
        )

    def emit_pooled_keys(
        self, reducer: str, value: Value, keys: Value, slides: list[Sliding], shape: Shape
    ) -> Value:
        window = _window(slides, value.rank)
        return self._best_key(
            "reduce_window", window, reducer, value, keys, shape, _taps(slides, shape)
        )

    def emit_position_of(self, reducer: str, value: Value, dim: int) -> Value:
        shape, keys = value.shape[:dim] + value.shape[dim + 1 :], self.iota(value.shape, dim)
        over = f"dimensions = array<i64: {dim}>"
        return self._best_key("reduce", over, reducer, value, keys, shape, value.numel)

    def _best_key(
        self,
        name: str,
        attributes: str,
        reducer: str,
        value: Value,
        keys: Value,
        shape: Shape,
        choices: int,
    ) -> Value:
        starts = (
            value.like(constants.identity(reducer, value.dtype)),
            keys.like(constants.identity("min", keys.dtype)),
        )
        operands = [value, keys, *starts]
        text = (
            f'"stablehlo.{name}"(%s, %s, %s, %s) <{{{attributes}}}> '
            f"{choosing(reducer, *map(self.type_of, starts))} : "
            f"({', '.join(map(self.type_of, operands))}) -> "
            f"({self.type(shape, value.dtype)}, {self.type(shape, keys.dtype)})"
        )
        result = self.op(text, operands, shape, keys.dtype, work=_CHOICE_WORK * choices)
        result.is_second_result = True
        return result

    def emit_reduce(self, reducer: str, value: Value, dims: Shape) -> Value:
        reduced = self._op(
            f"stablehlo.reduce(%s init: %s) applies stablehlo.{combiner(reducer, value.dtype)} "
            f"across dimensions = {_list(dims)}",
            [value, value.like(constants.identity(reducer, value.dtype))],
            tuple(n for d, n in enumerate(value.shape) if d not in dims),
            work=8 * value.numel,  # the interpreter runs a region for each element
        )
        return self.reshape(reduced, [1 if d in dims else n for d, n in enumerate(value.shape)])

    def emit_matmul(self, left: Value, right: Value) -> Value:
        dims = "contracting_dims = [1] x [0]"
        if left.rank == 3:
            dims = "batching_dims = [0] x [0], contracting_dims = [2] x [1]"
        return self._op(
            f"stablehlo.dot_general %s, %s, {dims}, precision = [HIGHEST, HIGHEST]",
            [left, right],
            (*left.shape[:-1], right.shape[-1]),
            work=2 * left.numel * right.shape[-1],
        )

    def emit_gather(self, source: Value, index: Value) -> Value:
        (batches, rows, width), count = source.shape, index.shape[1]
        batch, window = (batches,) * (batches > 1), (width,) * (width > 1)
        dim = len(batch)
        numbers = [
            *[f"offset_dims = [{dim + 1}]"] * len(window),
            f"collapsed_slice_dims = [{dim}]",
            *["operand_batching_dims = [0], start_indices_batching_dims = [0]"] * dim,
            f"start_index_map = [{dim}], index_vector_dim = {dim + 1}",
        ]
        sizes = ", ".join(map(str, (1,) * (dim + 1) + window))
        picked = self._op(
            f'"stablehlo.gather"(%s, %s) <{{dimension_numbers = '
            f"#stablehlo.gather<{', '.join(numbers)}>, slice_sizes = array<i64: {sizes}>}}>",
            [self.reshape(source, (*batch, rows, *window)), self.reshape(index, (*batch, count))],
            (*batch, count, *window),
            work=4 * batches * count * width,
        )
        return self.reshape(picked, (batches, count, width))

    def emit_scatter(self, reducer: str, table: Value, index: Value, updates: Value) -> Value:
        (batches, rows, width), count = table.shape, index.shape[1]
        batch, window = (batches,) * (batches > 1), (width,) * (width > 1)
        dim = len(batch)
        numbers = [
            *[f"update_window_dims = [{dim + 1}]"] * len(window),
            f"inserted_window_dims = [{dim}]",
            *["input_batching_dims = [0], scatter_indices_batching_dims = [0]"] * dim,
            f"scatter_dims_to_operand_dims = [{dim}], index_vector_dim = {dim + 1}",
        ]
        result = self._op(
            f'"stablehlo.scatter"(%s, %s, %s) <{{scatter_dimension_numbers = '
            f"#stablehlo.scatter<{', '.join(numbers)}>}}> "
            + combining(reducer, table.dtype, self.type((), table.dtype)),
            [
                self.reshape(table, (*batch, rows, *window)),
                self.reshape(index, (*batch, count)),
                self.reshape(updates, (*batch, count, *window)),
            ],
            (*batch, rows, *window),
            work=table.numel + 12 * updates.numel,
        )
        return self.reshape(result, table.shape)

    def emit_fft(self, rows: Value, is_inverse: bool) -> Value:
        return fft(rows, is_inverse)

    def emit_ranking(self, rows: Value, k: int, largest: bool) -> Value:
        return ranking(rows, k, largest)

    def emit_convolution(
        self, image: Value, weight: Value, bias: Value | None, geometry: Geometry
    ) -> Value | None:
        # `lhs_dilate` would multiply the weights by inserted zeros, and so spread an infinite
        # weight, as NaN, over results that it has no part in.
        if geometry.transposed:
            return None
        # XLA's float64 loops skip the padding, where an infinite weight must give NaN.
        if image.dtype == "float64" and any(geometry.padding):
            return None
        space = range(image.rank - 2)
        layout = _list(["b", "f", *space])
        result = self._op(
            f"stablehlo.convolution(%s, %s) dim_numbers = {layout}x{_list(['o', 'i', *space])}"
            f"->{layout}, window = {{stride = {_list(geometry.stride)}, "
            f"pad = {_list([p, p] for p in geometry.padding)}, "
            f"rhs_dilate = {_list(geometry.dilation)}}} "
            f"{{batch_group_count = 1 : i64, feature_group_count = {geometry.groups} : i64}}",
            [image, weight],
            geometry.shape,
            work=math.prod(geometry.shape) * (16 + 4 * math.prod(weight.shape[1:])),
        )
        return with_bias(result, bias)


def _is_far_power_of_two(value: Value) -> bool:
    """Whether it is a constant 2^n, where n is no power of two itself."""
    if value.known is None or value.known.size != 1 or value.dtype not in dtypes.FLOATS:
        return False
    fraction, exponent = math.frexp(float(value.known.item()))
    return fraction == 0.5 and abs(exponent - 1).bit_count() > 1
