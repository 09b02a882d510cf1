"""What the dialects share: a graph of values in which nothing idle is ever built.

The public methods fold constants, skip whatever changes nothing and keep empty tensors away from
every op. A dialect fills in the `emit_` methods, which see only what is left.
"""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, Array, converted
from opforge.core.expr import TESTS

from . import constants, maths
from .geometry import Geometry, Sliding
from .value import Bounds, Ends, Made, Shape, Value, replaced

if TYPE_CHECKING:
    from opforge.core.graph import Step

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor", "ne": "xor"}
_ON_BOOLS |= {f"bit_{name}": name for name in ("and", "or", "xor", "not")}
_LOGIC = ("and", "or", "xor", "not", "select")
# The operand that leaves the other as it is, and whether it may stand on the left too.
_NEUTRAL = {"mul": (1, True), "and": (1, True), "or": (0, True), "xor": (0, True)}
_NEUTRAL |= {"add": (0, True), "sub": (0, False), "div": (1, False)}


class Builder(ABC):
    NAME: ClassVar[str]
    TITLE: ClassVar[str]  # with its version
    HAS_EMPTY_TENSORS: ClassVar[bool]
    HAS_IOTA: ClassVar[bool]
    HAS_LOOPS: ClassVar[bool] = False  # and slices whose starts are computed
    HAS_BITCAST: ClassVar[bool] = False
    SCATTERS_IN_TURN: ClassVar[bool]  # rather than adding in blocks, so long sums need float64
    SUMS_IN_TURN: ClassVar[bool] = False  # reductions add term by term, so they are kept short
    # Functions of floats for which the dialect has no op, or none that is right everywhere.
    DECOMPOSED: ClassVar[Mapping[str, Callable[..., Value]]]

    def __init__(self) -> None:
        self.values: list[Value] = []  # each after its operands
        self.step: Step | None = None  # the one being lowered
        self._built: dict[Any, Value] = {}

    # What a dialect says

    def stored_shape(self, shape: Shape) -> Shape:
        """The shape under which a tensor crosses the signature."""
        return shape

    def stored_dtype(self, dtype: str) -> str:
        return dtype

    @property
    def has_int64(self) -> bool:
        return self.stored_dtype("int64") == "int64"

    def obstacle(self, value: Value) -> str | None:
        """Why the value cannot be in a module."""
        return value.text if value.made is Made.IMPOSSIBLE else None

    def result_obstacle(self, value: Value) -> str | None:
        return None

    def as_result(self, value: Value) -> Value:
        """The same numbers, in a dtype that can cross the signature if there is one."""
        return value

    def bounds_of(self, value: Value) -> Bounds:
        """Of an integer's elements."""
        return dtypes.integer_range(value.dtype)

    def clamp_index(self, index: Value, low: int, high: int) -> Value:
        """An index that no gather can trip over, whatever it held. Where the rules keep it in that
        range, this shows so to a dialect that needs bounds proved."""
        return index

    def emit_position_of(self, reducer: str, value: Value, dim: int) -> Value | None:
        """The int64 index of the first "max" or "min", if one op finds it."""
        return None

    def emit_fft(self, rows: Value, is_inverse: bool) -> Value | None:
        """The unscaled transform of each of [R, N, 2], if one op makes it."""
        return None

    def bitcast(self, value: Value, dtype: str, shape: Shape) -> Value:
        """Between two widths, the narrower side has a last dim for the parts of one element."""
        return self.impossible(
            f"{self.TITLE} has no op that reinterprets bits", shape, dtype, value
        )

    def is_set(self, value: Value) -> Value:
        """Whether it is not zero, where a count that the host made must agree."""
        return self.convert(value, "bool")

    def emit_pooled_keys(
        self, reducer: str, value: Value, keys: Value, slides: list[Sliding], shape: Shape
    ) -> Value | None:
        """The lowest key among each window's "max" or "min" elements, if one op finds it."""
        return None

    @abstractmethod
    def constant_text(self, value: Value) -> str: ...
    @abstractmethod
    def emit_iota(self, shape: Shape, dim: int, dtype: str) -> Value: ...
    @abstractmethod
    def emit_elementwise(self, name: str, args: list[Value], shape: Shape, dtype: str) -> Value: ...
    @abstractmethod
    def emit_convert(self, value: Value, dtype: str) -> Value: ...
    @abstractmethod
    def emit_reshape(self, value: Value, shape: Shape) -> Value: ...
    @abstractmethod
    def emit_transpose(self, value: Value, dims: Shape, shape: Shape) -> Value: ...
    @abstractmethod
    def emit_broadcast(self, value: Value, shape: Shape) -> Value: ...
    @abstractmethod
    def emit_slice(self, value: Value, dim: int, start: int, count: int, step: int) -> Value: ...
    @abstractmethod
    def emit_reverse(self, value: Value, dims: Shape) -> Value: ...
    @abstractmethod
    def emit_concat(self, values: list[Value], dim: int, shape: Shape) -> Value: ...
    @abstractmethod
    def emit_pad(self, value: Value, dim: int, low: int, high: int, step: int) -> Value: ...
    @abstractmethod
    def emit_surround(self, value: Value, fill: Value, ends: Ends, shape: Shape) -> Value: ...
    @abstractmethod
    def emit_update(self, base: Value, piece: Value, starts: Shape) -> Value: ...
    @abstractmethod
    def emit_pool(
        self, reducer: str, value: Value, slides: list[Sliding], shape: Shape
    ) -> Value | None:
        """Over the last dims, or None when no op of the dialect has this form. Besides "sum", "max"
        and "min" there are "mean", of the taps inside, and "padded_mean", of them all."""

    @abstractmethod
    def emit_reduce(self, reducer: str, value: Value, dims: Shape) -> Value:
        """The reduced dims stay, with size 1."""

    @abstractmethod
    def emit_matmul(self, left: Value, right: Value) -> Value:
        """[M, K] by [K, N], with or without a leading batch dim."""

    @abstractmethod
    def emit_gather(self, source: Value, index: Value) -> Value:
        """From [N, K, C] by [N, W], giving [N, W, C]."""

    @abstractmethod
    def emit_scatter(self, reducer: str, table: Value, index: Value, updates: Value) -> Value:
        """Into [N, K, C] by [N, W] from [N, W, C]. It reduces as `emit_reduce` does, or the
        reducer is "set", and no index comes twice."""

    @abstractmethod
    def emit_ranking(self, rows: Value, k: int, largest: bool) -> Value:
        """The indices [R, k] of the best of each of [R, N], best first. NaN is the largest, and
        ties go to the lower index."""

    @abstractmethod
    def emit_convolution(
        self, image: Value, weight: Value, bias: Value | None, geometry: Geometry
    ) -> Value | None:
        """None when no op of the dialect has this form."""

    # Making values

    def type_of(self, value: Value) -> str:
        return _tensor_type(value.shape, self.stored_dtype(value.dtype))

    def type(self, shape: Shape, dtype: str) -> str:
        return _tensor_type(shape, self.stored_dtype(dtype))

    def add(self, made: Made, shape: Shape, dtype: str, **fields: Any) -> Value:
        self.values.append(Value(self, made, shape, dtype, step=self.step, **fields))
        return self.values[-1]

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[Value]]:
        """What is built meanwhile ends up in that list instead, and nothing later reuses it."""
        outer, self.values, self._built = (self.values, self._built), [], dict(self._built)
        try:
            yield self.values
        finally:
            self.values, self._built = outer

    def op(
        self,
        text: str,
        operands: Sequence[Value],
        shape: Shape,
        dtype: str,
        bounds: Bounds | None = None,
        work: int = 0,
    ) -> Value:
        """The same op of the same operands is built once."""
        key = (text, dtype, *operands)
        if key not in self._built:
            self._built[key] = self.add(
                Made.OP, shape, dtype, text=text, operands=tuple(operands), bounds=bounds, work=work
            )
        return self._built[key]

    def impossible(self, why: str, shape: Shape, dtype: str, *operands: Value) -> Value:
        """`operands` are named so that a reason found earlier in the program comes first."""
        return self.add(Made.IMPOSSIBLE, shape, dtype, text=why, operands=operands)

    def constant(self, number: float, dtype: str, shape: Shape = ()) -> Value:
        key = (repr(number), dtype, shape)
        if key not in self._built:
            self._built[key] = self.known(converted(np.array(number), dtype), shape)
        return self._built[key]

    def either_zero(self, dtype: str) -> Value:
        """A zero that need not be added: only -0.0 would show the difference."""
        zero = self.constant(0, dtype)
        return self.add(Made.CONSTANT, (), dtype, known=zero.known, is_either_zero=True)

    def known(self, array: Array, shape: Shape, name: str = "") -> Value:
        """`name` lets a weight keep its own through whatever is folded into it."""
        dtype = DTYPE_NAMES[array.dtype]
        if array.size > 1:
            return self.add(Made.CONSTANT, shape, dtype, known=array.reshape(shape), name=name)
        key = (array.tobytes(), dtype, shape)
        if key not in self._built:
            self._built[key] = self.add(Made.CONSTANT, shape, dtype, known=array.reshape(()))
        return self._built[key]

    def iota(self, shape: Sequence[int], dim: int, dtype: str = "int64") -> Value:
        """Each element's index along `dim`. Sizes of 1 elsewhere keep it small, and broadcast."""
        shape = tuple(shape)
        if 0 in shape or shape[dim] == 1:
            return self.constant(0, dtype, shape)
        return self.emit_iota(shape, dim, dtype)

    def positions(self, count: int) -> Value:
        return self.iota((count,), 0)

    # Elements

    def apply(self, name: str, *given: Value | float) -> Value:
        """A primitive of formulas. Operands have one dtype, and broadcast."""
        typed = given[1:] if name == "select" else given
        dtype = next(a.dtype for a in typed if isinstance(a, Value))
        args = [a if isinstance(a, Value) else self.constant(a, dtype) for a in given]
        shape = _joint_shape(*[a.shape for a in args])
        if 0 in shape:
            return self.constant(0, "bool" if name in TESTS else dtype, shape)
        args = [self.known(a.known, ()) if a.shape and a.is_splat else a for a in args]
        return self.broadcast(self._applied(name, args, dtype), shape)

    def _applied(self, name: str, args: list[Value], dtype: str) -> Value:
        result_dtype = "bool" if name in TESTS else dtype
        if (simpler := _simplified(name, args)) is not None:
            return simpler
        if dtype == "bool" and name not in _LOGIC:
            if name in _ON_BOOLS:
                return self.apply(_ON_BOOLS[name], *args)
            if name in ("shift_left", "shift_right"):  # bool is one bit wide
                return args[0] & ~args[1]
            return self.convert(self.apply(name, *(self.convert(a, "int32") for a in args)), dtype)
        if dtype in dtypes.INTEGERS and name in maths.NEEDLESS_FOR_INTEGERS:
            return self.constant(0, "bool") if name in TESTS else args[0]
        if dtype in dtypes.INTEGERS and name in maths.OF_INTEGERS:
            return maths.OF_INTEGERS[name](*args)
        shape = _joint_shape(*[a.shape for a in args])
        is_foldable = name in constants.FOLDS and all(a.known is not None for a in args)
        if is_foldable and math.prod(shape) <= max(a.numel for a in args):  # or it would grow
            array = constants.folded(name, [a.known for a in args], result_dtype)
            return self.known(array, array.shape)
        if dtype in dtypes.FLOATS and (
            rule := self.DECOMPOSED.get(name, maths.OF_FLOATS.get(name))
        ):
            return rule(*args)
        return self.emit_elementwise(name, args, shape, result_dtype)

    def convert(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        if value.widened_from is not None:
            return self.convert(value.widened_from, dtype)
        if value.known is not None:
            return self.known(converted(value.known, dtype), value.shape, value.name)
        if value.numel == 0:
            return self.constant(0, dtype, value.shape)
        source = value
        ends = {value.dtype, dtype}
        if ends & {*dtypes.NARROW_FLOATS, *dtypes.FLOAT8} and "float32" not in ends:
            source = self.convert(value, "float32")
        result = source.apply("ne", 0) if dtype == "bool" else self.emit_convert(source, dtype)
        if constants.is_lossless(value.dtype, dtype):
            result.widened_from = value
        return result

    # Movement

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if value.shape == shape:
            return value
        if value.reshaped_from is not None:
            return self.reshape(value.reshaped_from, shape)
        if value.known is not None:
            key = ("reshape", value, shape)  # so that what is made from it is built once
            if key not in self._built:
                self._built[key] = self.known(value.known, shape, value.name)
            return self._built[key]
        if 0 in shape:
            return self.constant(0, value.dtype, shape)
        result = self.emit_reshape(value, shape)
        result.reshaped_from = value
        return result

    def transpose(self, value: Value, dims: Sequence[int]) -> Value:
        shape = tuple(value.shape[d] for d in dims)
        long = [d for d in dims if value.shape[d] > 1]
        if value.is_splat or 0 in shape or long == sorted(long):
            return self.reshape(value, shape)
        if value.known is not None:
            return self.known(value.known.transpose(dims), shape, value.name)
        return self.emit_transpose(value, tuple(dims), shape)

    def broadcast(self, value: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if value.shape == shape:
            return value
        if 0 in shape:
            return self.constant(0, value.dtype, shape)
        if value.is_splat or value.numel == math.prod(shape):
            return self.reshape(value, shape)
        return self.emit_broadcast(value, shape)

    def slice(self, value: Value, dim: int, start: int, count: int, step: int = 1) -> Value:
        shape = replaced(value.shape, dim, count)
        if shape == value.shape:
            return value
        if 0 in shape:
            return self.constant(0, value.dtype, shape)
        if value.is_splat:
            return self.known(value.known, shape)
        if value.known is not None:
            part = value.known.take(start + step * np.arange(count), dim)
            return self.known(part, shape, value.name)
        return self.emit_slice(value, dim, start, count, step if count > 1 else 1)

    def reverse(self, value: Value, dims: Sequence[int]) -> Value:
        long = tuple(sorted(d for d in dims if value.shape[d] > 1))
        if not long or value.is_splat or value.numel == 0:
            return value
        if value.known is not None:
            return self.known(np.flip(value.known, long), value.shape)
        return self.emit_reverse(value, long)

    def concat(self, values: Sequence[Value], dim: int) -> Value:
        first = values[0]
        shape = replaced(first.shape, dim, sum(value.shape[dim] for value in values))
        if 0 in shape:
            return self.constant(0, first.dtype, shape)
        parts = [value for value in values if value.shape[dim]]
        return parts[0] if len(parts) == 1 else self.emit_concat(parts, dim, shape)

    def surround(self, value: Value, fill: Value, ends: Ends) -> Value:
        """Adds so many of the 0-d constant `fill` before and after each dim."""
        shape = tuple(n + low + high for n, (low, high) in zip(value.shape, ends, strict=True))
        if shape == value.shape:
            return value
        if value.numel == 0:
            return self.broadcast(fill, shape)
        result = self.emit_surround(value, fill, ends, shape)
        result.padded_from = value, fill, ends
        return result

    def pad(self, value: Value, dim: int, low: int, high: int, step: int = 1) -> Value:
        """Sets the elements `step` apart and adds to each end, with zeros. Negative ends crop."""
        count = value.shape[dim]
        size = low + (count - 1) * step + 1 + high
        first, last = max(-(low // step), 0), min((size - 1 - low) // step, count - 1)
        if first > last or value.numel == 0:
            return self.constant(0, value.dtype, replaced(value.shape, dim, size))
        value = self.slice(value, dim, first, last - first + 1)
        if value.shape[dim] == size:
            return value
        low, high = low + first * step, size - 1 - low - last * step
        return self.emit_pad(value, dim, low, high, step if last > first else 1)


@functools.lru_cache(4096)
def _tensor_type(shape: Shape, dtype: str) -> str:
    return f"tensor<{''.join(f'{n}x' for n in shape)}{dtypes.DTYPES[dtype].mlir_type}>"


@functools.lru_cache(4096)
def _joint_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*(aligned(shape, rank) for shape in shapes), strict=True)
    return tuple(max(sizes) if min(sizes) else 0 for sizes in columns)


def aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _simplified(name: str, args: list[Value]) -> Value | None:
    first = args[0]
    if name == "select" and (first.is_splat or args[1] is args[2]):
        return args[2] if first.is_all(0) else args[1]
    if name in ("gt", "ne") and args[1].is_all(0) and (narrow := first.widened_from):
        return narrow if narrow.dtype == "bool" else None
    if name not in _NEUTRAL:
        return None
    neutral, commutes = _NEUTRAL[name]
    for kept, other in [args, args[::-1]][: 1 + commutes]:
        if other.is_all(neutral) and (name not in ("add", "sub") or _adds_nothing(name, other)):
            return kept
        if name in ("and", "or") and other.is_all(1 - neutral):
            return other
    return None


def _adds_nothing(name: str, zero: Value) -> bool:
    """-0.0 + 0.0 is 0.0, so for floats only adding -0.0 and subtracting 0.0 change nothing."""
    if zero.is_either_zero or zero.dtype not in dtypes.FLOATS:
        return True
    return (math.copysign(1, float(zero.known)) < 0) == (name == "add")
