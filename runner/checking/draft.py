"""One attempt at a call: hints first, then each remaining argument from its type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from ...generator import dtypes
from ...generator.schema import REQUIRED, Kind, Param
from ..arrays import NUMPY_DTYPES, Array
from ..binding import Arguments, bind
from ..op import Op
from .chance import THREADED_ELEMENTS, Chance, Scale
from .contents import ROUND_FLOATS, ROUND_INTEGERS, SPECIAL_FLOATS, random_array
from .hints import HintError, Interpreter, Names, Redraw

MOST_ELEMENTS = 4 * THREADED_ELEMENTS
_INTEGER_EDGES = (127, 128, -129, 255, 256, 2**31 - 1, 2**31, -(2**63), 2**63 - 1)


class Draft:
    def __init__(self, op: Op, chance: Chance, dtype: str) -> None:
        """Tensors take `dtype` where their type allows it, except in the odd mixed call."""
        self._schema = op.schema
        self._chance = chance
        self._plain = chance.scale is Scale.PLAIN
        self._dtype = dtype
        self._mixed = not self._plain and chance.happens(0.2)
        self._broadcasts = not self._plain and chance.happens(0.5)
        self._common_shape = chance.shape()
        self._values: dict[str, Any] = {}  # parameters and temporaries
        self._dims: dict[str, Any] = {}  # pattern names: an int, or a list for a starred one
        self._target: Param | None = None
        self.ranged: list[Array] = []  # tensors whose values a hint chose
        self.functions: Names = {
            "pick": chance.pick,
            "size": chance.size,
            "shape": chance.shape,
            "shrunk": chance.shrunk,
            "grown": chance.grown,
            "shuffled": chance.shuffled,
            "partition": chance.partition,
            "tensor": self._tensor,
            "ints": self._ints,
            "uniform": self._uniform,
        }
        self._interpreter = Interpreter(self, op.defs)

    def arguments(self) -> Arguments:
        self._interpreter.run(self._schema.sample or "")
        values = {param.name: self.read(param.name) for param in self._schema.params}
        return bind(self._schema, (), values)

    # What the interpreter sees

    def begin(self, name: str) -> None:
        self._target = self._schema.param(name)

    def assign(self, name: str, value: Any) -> None:
        self._values[name] = value
        param = self._schema.param(name)
        if param and param.pattern:
            for tensor in value if isinstance(value, list) else [value]:
                if isinstance(tensor, np.ndarray):
                    self._bind_dims(param.pattern, list(tensor.shape))

    def knows(self, name: str) -> bool:
        return name in self._values or bool(self._schema.param(name) or self._owners(name))

    def read(self, name: str) -> Any:
        if name not in self._values:
            param = self._schema.param(name)
            if param is None:
                return self._read_dim(name)
            self.assign(name, self._draw(param))
        return self._values[name]

    def _tensor(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        if not isinstance(shape, list) or not all(isinstance(n, int) for n in shape):
            raise HintError(f"a shape must be a list of integers, not {shape!r}")
        if dtype is not None and dtype not in dtypes.ALL:
            raise HintError(f"{dtype!r} is not a dtype")
        if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > MOST_ELEMENTS:
            raise Redraw(f"shape {shape} is negative or has over {MOST_ELEMENTS} elements")
        return random_array(self._chance.rng, shape, dtype or self._target_dtype(dtypes.ALL))

    def _ints(self, shape: Sequence[int], low: int, high: int, dtype: str | None = None) -> Array:
        tensor = self._tensor(shape, dtype or self._target_dtype(("int32", "int64")))
        if tensor.size:
            if low >= high:
                raise Redraw(f"there is no integer from {low} up to {high}")
            tensor[...] = self._chance.rng.integers(low, high, tensor.shape)
        self.ranged.append(tensor)
        return tensor

    def _uniform(
        self, shape: Sequence[int], low: float, high: float, dtype: str | None = None
    ) -> Array:
        tensor = self._tensor(shape, dtype or self._target_dtype(dtypes.FLOATS))
        tensor[...] = self._chance.rng.uniform(low, high, tensor.shape)
        self.ranged.append(tensor)
        return tensor

    # Dtypes and shapes

    def _target_dtype(self, suitable: tuple[str, ...]) -> str:
        allowed = (self._target and self._target.dtypes) or suitable
        return self._dtype_among([name for name in allowed if name in suitable] or allowed)

    def _dtype_among(self, allowed: Sequence[str]) -> str:
        if self._dtype in allowed and not (self._mixed and self._chance.happens(0.5)):
            return self._dtype
        if self._plain:
            return next((name for name in ("float32", "int64") if name in allowed), allowed[0])
        return self._chance.pick(*allowed)

    def _owners(self, dim: str) -> list[Param]:
        return [p for p in self._schema.params if {dim, f"*{dim}"} & set(p.pattern or ())]

    def _read_dim(self, name: str) -> Any:
        for owner in self._owners(name):
            if name not in self._dims:
                self.read(owner.name)
        if name not in self._dims:
            raise Redraw(f"no tensor gives {name}")
        return self._dims[name]

    def _bind_dims(self, pattern: tuple[str | int, ...], shape: list[int]) -> None:
        spare = len(shape) - len(pattern) + 1
        for item in pattern:
            starred = str(item).startswith("*")
            width = max(spare, 0) if starred else 1
            sizes, shape = shape[:width], shape[width:]
            if isinstance(item, str) and item.lstrip("*") != "_" and (starred or sizes):
                self._dims.setdefault(item.lstrip("*"), sizes if starred else sizes[0])

    def _shape_for(self, param: Param) -> list[int]:
        chance = self._chance
        if param.pattern is None:
            if self._broadcasts and not param.mutable and chance.happens(0.6):
                return chance.shrunk(self._common_shape)
            return self._common_shape
        if set(param.pattern) == {"_", "*_"} and len(self._common_shape) >= len(param.pattern):
            return self._common_shape
        shape: list[int] = []
        for item in param.pattern:
            if isinstance(item, int):
                shape.append(item)
                continue
            name = item.lstrip("*")
            sizes = chance.shape()[:4] if item.startswith("*") else chance.size()
            if name != "_":
                sizes = self._dims.setdefault(name, sizes)
            shape += sizes if isinstance(sizes, list) else [sizes]
        return shape

    # Arguments from their types

    def _draw(self, param: Param) -> Any:
        chance = self._chance
        if param.default is not REQUIRED and (self._plain or chance.happens(0.35)):
            return list(param.default) if isinstance(param.default, tuple) else param.default
        if param.optional and not self._plain and chance.happens(0.2):
            return None
        match param.kind:
            case Kind.BOOL:
                return chance.happens(0.5)
            case Kind.INT:
                return self._draw_dim(param) if param.axis_of else self._draw_int(param)
            case Kind.FLOAT:
                return chance.pick(1e-5, 0.01, 0.5, 1.0, 2.5)
            case Kind.SCALAR:
                return self._draw_scalar()
            case Kind.STR:
                return chance.pick(*param.choices or ("",))
            case Kind.DTYPE:
                return NUMPY_DTYPES[chance.pick(self._dtype, chance.pick(*dtypes.ALL))]
            case Kind.INTS:
                return self._draw_ints(param)
            case Kind.TENSOR:
                return self._draw_tensor(param)
            case Kind.TENSORS:
                count = 2 if self._plain else chance.pick(0, 1, 2, 2, 3, 3, 5)
                return [self._draw_tensor(param) for _ in range(count)]
            case _:
                assert_never(param.kind)

    def _draw_tensor(self, param: Param) -> Array:
        return self._tensor(self._shape_for(param), self._dtype_among(param.dtypes or dtypes.ALL))

    def _draw_int(self, param: Param) -> int:
        chance = self._chance
        if param.minimum is not None:
            return param.minimum + chance.pick(0, 0, 0, 1, 1, 2, 4)
        if self._plain:
            return chance.between(0, 4)
        if chance.happens(0.08):
            return chance.pick(*_INTEGER_EDGES)
        return chance.pick(1, -1) * chance.pick(0, 1, chance.size(), chance.size())

    def _draw_scalar(self) -> bool | int | float:
        chance = self._chance
        if self._plain:
            return chance.pick(2, 3)
        # Elsewhere, a huge factor would magnify rounding past any tolerance.
        if self._schema.family == "map" and chance.happens(0.15):
            return chance.pick(*SPECIAL_FLOATS, *_INTEGER_EDGES)
        if chance.happens(0.1):
            return chance.happens(0.5)
        return chance.pick(*chance.pick(ROUND_INTEGERS, ROUND_FLOATS))

    def _rank_for_dims(self, param: Param) -> int:
        """A 0-d tensor takes the dims of a 1-D one."""
        tensor = self.read(str(param.axis_of))
        if isinstance(tensor, list):
            tensor = tensor[0] if tensor else None
        return max(np.ndim(tensor), 1)

    def _draw_dim(self, param: Param) -> int:
        rank = self._rank_for_dims(param)
        return self._chance.between(-rank, rank - 1)

    def _draw_ints(self, param: Param) -> list[int]:
        chance = self._chance
        if param.axis_of:
            rank = self._rank_for_dims(param)
            count = chance.pick(1, chance.between(int(self._plain), rank))
            return [chance.pick(d, d - rank) for d in chance.shuffled(range(rank))[:count]]
        if param.length:
            length = chance.pick(1, *[self._interpreter.evaluate(param.length)] * 3)
            return [self._draw_int(param) for _ in range(length)]
        return list(chance.pick(self._common_shape, chance.shape()))
