"""One attempt at a call: hints first, then each remaining argument from its type."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array
from opforge.core.binding import Arguments, bind
from opforge.core.op import OpDef
from opforge.core.schema import REQUIRED, Kind, Param, names_function

from ..tensors import extent, is_among, tensors_in
from .contents import (
    ROUND_FLOATS,
    ROUND_INTEGERS,
    SPECIAL_FLOATS,
    integers_with_ends,
    random_array,
    rounding_ties,
)
from .hints import HintError, Interpreter, Names, Retry, hint_of, is_solved
from .layouts import in_order
from .recipe import Scale
from .rng import THREADED_ELEMENTS, Rng
from .sample_function import sampled
from .sizes import solve_sizes

MOST_ELEMENTS = 4 * THREADED_ELEMENTS
_MOST_TUNED_ELEMENTS = 1 << 20
_MOST_WORK = 20_000_000
_GIVEN = object()  # among an argument's options: neither its default nor None
_FLOATS = (1e-5, 0.01, 0.5, 1.0, 2.5)
_INTEGER_EDGES = (127, 128, -129, 255, 256, 2**31 - 1, 2**31, -(2**63), 2**63 - 1)


class CallBuilder:
    def __init__(self, op: OpDef, rng: Rng, data: np.random.Generator | None) -> None:
        """Elements come from `data`, so that a builder without it has the same shapes, in zeros."""
        self._op, self._schema = op, op.schema
        self._hint = hint_of(op)
        self._params = {param.name: param for param in op.schema.params}
        self._rng = rng
        self._recipe = rng.recipe
        self._data = data
        self._plain = rng.scale is Scale.PLAIN
        self._broadcasts = bool(self._recipe.broadcast) or (not self._plain and rng.happens(0.5))
        self._values: dict[str, Any] = {}  # parameters and temporaries
        self._dims: dict[str, Any] = {}  # pattern names: an int, or a list for a starred one
        self._target: Param | None = None
        self.ranged: list[Array] = []  # tensors whose values a hint chose
        self.functions: Names = {
            "between": rng.between,
            "size": rng.size,
            "shape": rng.shape,
            "shrunk": rng.shrunk,
            "grown": rng.grown,
            "shuffled": rng.shuffled,
            "partition": rng.partition,
            "tensor": self._tensor,
            "from_list": self._from_list,
            "ints": self._ints,
            "rising": self._rising,
            "uniform": self._uniform,
            "ties": self._ties,
            "laid_out": self._laid_out,
            "repeated": self._repeated,
        }
        self._interpreter = Interpreter(self, op.defs)

    @functools.cached_property
    def _common_shape(self) -> list[int]:
        return self._rng.shape()

    def arguments(self) -> Arguments:
        if names_function(self._hint):
            for name, value in sampled(self._op, self._rng.numpy).items():
                self.ranged += tensors_in(value)
                self.assign(name, value)
        else:
            self._interpreter.run(self._hint)
        values = {param.name: self.read(param.name) for param in self._schema.params}
        arguments = bind(self._schema, (), values)
        if is_solved(self._op) and not self._hint:
            for name, new in solve_sizes(self._op, arguments, self._rng).items():
                old = arguments[name]
                is_tensor = isinstance(old, np.ndarray)
                arguments[name] = self._tensor(new, DTYPE_NAMES[old.dtype]) if is_tensor else new
        if self._schema.work and (steps := self._work(arguments)) > _MOST_WORK:
            raise Retry(f"the call takes about {steps} steps")
        return arguments

    def _work(self, arguments: Arguments) -> float:
        self._dims.clear()
        for name, value in arguments.items():
            self.assign(name, value)
        try:
            return float(self._interpreter.evaluate(str(self._schema.work)))
        except ArithmeticError:  # the rules have not yet seen the call
            return 0
        except (HintError, LookupError, TypeError, ValueError) as error:
            raise self._op.mistake("work", f"its `work` fails: {error}") from error

    # What the interpreter sees

    def choose(self, function: str, place: str, count: int) -> int:
        if function == "pick":
            return self._rng.option(place, range(count))
        tuned = self._recipe.tuned
        return 0 if tuned is None or count < 2 else 1 + tuned % (count - 1)

    def begin(self, name: str) -> None:
        self._target = self._params.get(name)

    def assign(self, name: str, value: Any) -> None:
        self._values[name] = value
        param = self._params.get(name)
        if param and param.pattern:
            for tensor in value if isinstance(value, list) else [value]:
                if isinstance(tensor, np.ndarray):
                    self._bind_dims(param.pattern, list(tensor.shape))

    def knows(self, name: str) -> bool:
        return name in self._values or bool(self._params.get(name) or self._owners(name))

    def read(self, name: str) -> Any:
        if name not in self._values:
            param = self._params.get(name)
            if param is None:
                return self._read_dim(name)
            self.assign(name, self._generate(param))
        return self._values[name]

    def _tensor(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        if not isinstance(shape, list) or not all(isinstance(n, int) for n in shape):
            raise HintError(f"a shape must be a list of integers, not {shape!r}")
        if dtype is not None and dtype not in NUMPY_DTYPES:
            raise HintError(f"{dtype!r} is not a dtype")
        most = MOST_ELEMENTS if self._recipe.tuned is None else _MOST_TUNED_ELEMENTS
        if min(shape, default=0) < 0 or extent(shape) > most:
            raise Retry(f"shape {shape} is negative or has over {most} elements")
        dtype = dtype or self._target_dtype(None)
        if self._data is None:
            return np.zeros(shape, NUMPY_DTYPES[dtype])
        return random_array(self._data, shape, dtype)

    def _from_list(self, items: list[Any], dtype: str | None = None) -> Array:
        values = np.array(items)
        if values.dtype.kind not in "biuf":
            raise HintError(f"from_list needs a list of numbers, or of such lists, not {items!r}")
        is_real = values.dtype.kind == "f" and values.size > 0
        suitable = dtypes.FLOATS if is_real else ("int32", "int64")
        tensor = self._tensor(list(values.shape), dtype or self._target_dtype(suitable))
        tensor[...] = values
        self.ranged.append(tensor)
        return tensor

    def _ints(self, shape: Sequence[int], low: int, high: int, dtype: str | None = None) -> Array:
        tensor = self._tensor(shape, dtype or self._target_dtype(("int32", "int64")))
        if tensor.size and low >= high:
            raise Retry(f"there is no integer from {low} up to {high}")
        if tensor.size and self._data is not None:
            tensor[...] = integers_with_ends(self._data, low, high, tensor.shape)
        self.ranged.append(tensor)
        return tensor

    def _rising(self, count: int, low: int, high: int) -> Array:
        tensor = self._ints([count], low, high)
        tensor.sort()
        if count:
            tensor[0] = low
        return tensor

    def _uniform(
        self, shape: Sequence[int], low: float, high: float, dtype: str | None = None
    ) -> Array:
        tensor = self._tensor(shape, dtype or self._target_dtype(dtypes.FLOATS))
        if self._data is not None:
            tensor[...] = self._data.uniform(low, high, tensor.shape)
        self.ranged.append(tensor)
        return tensor

    def _ties(self, shape: Sequence[int], narrow: str) -> Array:
        if narrow not in dtypes.NARROW_FLOATS + dtypes.FLOAT8:
            raise HintError(f"ties needs a float dtype of 8 or 16 bits, not {narrow!r}")
        tensor = self._tensor(shape, "float32")
        if self._data is not None:
            tensor[...] = rounding_ties(self._data, narrow, shape)
        self.ranged.append(tensor)
        return tensor

    def _laid_out(self, tensor: Array, order: list[int]) -> Array:
        return self._in_place_of(tensor, in_order(tensor, order))

    def _repeated(self, tensor: Array, shape: list[int]) -> Array:
        return self._in_place_of(tensor, np.broadcast_to(tensor, shape))

    def _in_place_of(self, tensor: Array, other: Array) -> Array:
        if is_among(tensor, self.ranged):
            self.ranged.append(other)
        return other

    # Dtypes and shapes

    def _target_dtype(self, suitable: tuple[str, ...] | None) -> str:
        allowed = (self._target and self._target.dtypes) or suitable or dtypes.ALL
        return self._dtype_among([name for name in allowed if name in (suitable or ())] or allowed)

    def _dtype_among(self, allowed: Sequence[str]) -> str:
        """The recipe's, where the type allows it, except in a mixed call."""
        recipe = self._recipe
        if recipe.dtype in allowed and not (recipe.mixed and self._rng.happens(0.5)):
            return recipe.dtype
        if self._plain:
            return next((name for name in ("float32", "int64") if name in allowed), allowed[0])
        if recipe.dtype not in allowed and len(allowed) <= 2:  # an index, which needs no build
            return self._rng.pick(*allowed)
        return self._rng.pick(*[name for name in allowed if name in recipe.dtypes] or allowed)

    def _owners(self, dim: str) -> list[Param]:
        return [p for p in self._schema.params if {dim, f"*{dim}"} & set(p.pattern or ())]

    def _read_dim(self, name: str) -> Any:
        for owner in self._owners(name):
            if name not in self._dims:
                self.read(owner.name)
        if name not in self._dims:
            raise Retry(f"no tensor gives {name}")
        return self._dims[name]

    def _bind_dims(self, pattern: tuple[str | int, ...], shape: list[int]) -> None:
        spare = len(shape) - len(pattern) + 1
        for item in pattern:
            starred = str(item).startswith("*")
            width = max(spare, 0) if starred else 1
            sizes, shape = shape[:width], shape[width:]
            if isinstance(item, str) and item.lstrip("*") != "_" and (starred or sizes):
                self._dims.setdefault(item.lstrip("*"), sizes if starred else sizes[0])

    def _has_operands(self) -> bool:
        """Whether several tensors take the common shape, so that one may be smaller."""
        free = [param for param in self._schema.params if param.pattern is None]
        return sum({Kind.TENSOR: 1, Kind.TENSORS: 2}.get(param.kind, 0) for param in free) > 1

    def _shape_for(self, param: Param) -> list[int]:
        rng = self._rng
        if param.pattern is None:
            if self._broadcasts and not param.mutable and self._has_operands():
                return rng.operand(self._common_shape)
            return self._common_shape
        if set(param.pattern) == {"_", "*_"} and len(self._common_shape) >= len(param.pattern):
            return self._common_shape
        shape: list[int] = []
        for item in param.pattern:
            if isinstance(item, int):
                shape.append(item)
                continue
            name = item.lstrip("*")
            sizes = rng.shape()[:4] if item.startswith("*") else rng.size()
            if name != "_":
                sizes = self._dims.setdefault(name, sizes)
            shape += sizes if isinstance(sizes, list) else [sizes]
        return shape

    # Arguments from their types

    def _generate(self, param: Param) -> Any:
        rng = self._rng
        if param.is_seed:  # left out, it would differ from run to run
            return self._generate_int(param)
        default = list(param.default) if isinstance(param.default, tuple) else param.default
        if self._plain:
            return self._generate_given(param) if default is REQUIRED else default
        if param.kind is Kind.SCALAR and self._recipe.number is not None:
            first = next(p for p in self._schema.params if p.kind is Kind.SCALAR)
            return self._recipe.number if param is first or default is REQUIRED else default
        named: Sequence[Any] = (False, True) if param.kind is Kind.BOOL else param.choices
        options = [*(named or [_GIVEN] * 2), *[None] * param.optional]
        if default is not REQUIRED and default not in options:
            options.append(default)
        option = rng.option(param.name, options)
        return self._generate_given(param) if option is _GIVEN else option

    def _generate_given(self, param: Param) -> Any:
        rng = self._rng
        match param.kind:
            case Kind.BOOL:
                return rng.happens(0.5)
            case Kind.INT:
                return self._generate_dim(param) if param.axis_of else self._generate_int(param)
            case Kind.FLOAT:
                return rng.pick(*_FLOATS)
            case Kind.SCALAR:
                return self._generate_scalar()
            case Kind.STR:
                return rng.pick(*param.choices or ("",))
            case Kind.DTYPE:
                others = [name for name in self._recipe.dtypes if name in param.allowed_dtypes]
                return NUMPY_DTYPES[rng.pick(self._recipe.dtype, rng.pick(*others or dtypes.ALL))]
            case Kind.INTS:
                return self._generate_ints(param)
            case Kind.TENSOR:
                return self._generate_tensor(param)
            case Kind.TENSORS:
                count = 2 if self._plain else rng.pick(0, 1, 2, 2, 3, 3, 5)
                holes = [param.holes and rng.happens(0.3) for _ in range(count)]
                return [None if hole else self._generate_tensor(param) for hole in holes]
            case Kind.FLOATS:
                count = self._length(param, rng.pick(1, 2, 3))
                return [rng.pick(*_FLOATS) for _ in range(count)]
            case _:
                assert_never(param.kind)

    def _length(self, param: Param, otherwise: int) -> int:
        return int(self._interpreter.evaluate(param.length)) if param.length else otherwise

    def _generate_tensor(self, param: Param) -> Array:
        return self._tensor(self._shape_for(param), self._dtype_among(param.dtypes or dtypes.ALL))

    def _generate_int(self, param: Param) -> int:
        rng = self._rng
        if param.truths:
            return rng.happens(0.6)
        if param.is_seed:
            return rng.pick(0, -1, rng.between(0, 99), rng.between(-(2**63), 2**63 - 2))
        if param.minimum is not None:
            if self._op.body.nest and not self._plain and rng.happens(0.4):  # it may be a size
                return max(param.minimum, rng.size())
            return param.minimum + rng.pick(0, 0, 0, 1, 1, 2, 4)
        if self._plain:
            return rng.between(0, 4)
        if rng.happens(0.08):
            return rng.pick(*_INTEGER_EDGES)
        return rng.pick(1, -1) * rng.pick(0, 1, rng.size(), rng.size())

    def _generate_scalar(self) -> bool | int | float:
        rng = self._rng
        if self._plain:
            return rng.pick(2, 3)
        # Elsewhere, a huge factor would magnify rounding past any tolerance.
        if self._schema.family in ("map", "copy") and rng.happens(0.2):
            return rng.pick(*SPECIAL_FLOATS, *_INTEGER_EDGES)
        if rng.happens(0.1):
            return rng.happens(0.5)
        return rng.pick(*rng.pick(ROUND_INTEGERS, ROUND_FLOATS))

    def _rank_for_dims(self, param: Param) -> int:
        """A 0-d tensor takes the dims of a 1-D one."""
        tensor = self.read(str(param.axis_of))
        if isinstance(tensor, list):
            tensor = tensor[0] if tensor else None
        return max(np.ndim(tensor), 1)

    def _generate_dim(self, param: Param) -> int:
        rank = self._rank_for_dims(param)
        return self._rng.between(-rank, rank - 1)

    def _generate_ints(self, param: Param) -> list[int]:
        rng = self._rng
        if param.axis_of:
            rank = self._rank_for_dims(param)
            count = rng.pick(1, rng.between(int(self._plain), rank))
            dims = rng.shuffled(range(rank))[:count]
            if rank > 2 and rng.happens(0.7 if rng.scale is Scale.BLOCKS else 0.1):
                dims = list(range(rank - rng.pick(1, 2, 2), -1, -2))  # no two can be merged
            return [rng.pick(d, d - rank) for d in dims]
        if param.length:
            short = not param.truths and rng.happens(0.25)
            length = 1 if short else self._length(param, 1)
            return [self._generate_int(param) for _ in range(length)]
        return list(self._common_shape if rng.happens(0.5) else rng.shape())
