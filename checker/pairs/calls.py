"""One call of both functions, as plain data that can be sent to a worker."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array, describe, dim_order
from opforge.core.tensor import dense_strides, is_row_major

from ..cases import layouts
from ..cases.rng import Rng

TORCH_LAYOUTS = ("transposed", "sliced", "repeated", "shifted")
NUMPY_LAYOUTS = ("transposed", "sliced", "repeated", "reversed")


@dataclass(frozen=True)
class Held:
    """A tensor's values, and how they lie in memory."""

    values: Array
    strides: tuple[int, ...]  # in elements
    offset: int = 0  # of the first element in its storage
    layout: str | None = None  # None: the example's own

    @staticmethod
    def of(array: Array, offset: int = 0, layout: str | None = None) -> Held:
        strides = [step // array.itemsize for step in array.strides]
        if not array.size or any(step % array.itemsize for step in array.strides):
            strides = dense_strides(array.shape)
        return Held(array, tuple(strides), offset, layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def is_dense(self) -> bool:
        return is_row_major(self.shape, self.strides) and not self.offset

    def like(self, values: Array, layout: str | None) -> Held:
        """Other values. With no layout, the dims keep their order in memory."""
        values = np.array(values, order="C")
        if layout == "shifted":  # contiguous, but not at the start of its storage
            return Held.of(values, 1, layout)
        if layout and values.size:
            rng = Rng(np.random.default_rng(values.shape))
            return Held.of(layouts.LAYOUTS[layout](rng, values), int(layout == "sliced"), layout)
        if self.is_dense or 0 in self.strides or values.ndim != len(self.strides):
            return Held(values, tuple(dense_strides(values.shape)))
        order = dim_order([abs(step) for step in self.strides])
        return Held(values, tuple(dense_strides(values.shape, order)))

    def with_values(self, values: Array) -> Held:
        """Of the same shape, in the same places."""
        return replace(self, values=replace(self, values=values).strided())

    def strided(self) -> Array:
        """A new array with these strides."""
        values = self.values
        spans = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        if not values.size:
            return np.empty(self.shape, values.dtype)
        memory = np.empty(sum(map(abs, spans)) + 1, values.dtype)
        start = -sum(span for span in spans if span < 0) * values.itemsize
        strides = [step * values.itemsize for step in self.strides]
        array: Array = np.ndarray(self.shape, values.dtype, memory, start, strides)
        array[...] = values
        return array

    def __str__(self) -> str:
        if self.is_dense:
            return describe(self.values)
        offset = f" from {self.offset}" * bool(self.offset)
        return f"{describe(self.values)} with strides {list(self.strides)}{offset}"


@dataclass(frozen=True)
class Call:
    example: int  # whose form it has
    tensors: dict[str, Held]
    numbers: dict[str, Any]
    sizes: tuple[int, ...] | None = None  # of each axis; None: the example's
    gradients: bool = False
    repeats: bool = False  # the kernel runs twice, and must give the same bits
    # The kernel first runs in the same memory, with other values in these tensors.
    primed: tuple[str, ...] = ()
    earlier: Call | None = None  # the kernel first runs on this, in other memory
    parameters: dict[str, Array] = field(default_factory=dict)  # of modules, in place of their own
    may_refuse: bool = False  # the kernel may raise: the call is empty, or equal sizes were parted
    # A size has become 1, so that `contiguous` and its like may give back their argument.
    is_degenerate: bool = False

    @property
    def elements(self) -> int:
        return sum(held.values.size for held in self.tensors.values())

    def primer(self) -> Call:
        """The other values are valid wherever a mixture of the call's own would be."""

        def other(held: Held) -> Held:
            values = np.roll(held.values, 1)
            if values.dtype.kind not in "biu":
                values = np.asarray(values * values.dtype.type(0.5), values.dtype)
                if values.size > 4:  # a cache's key may be a sample of the values
                    values.flat[[0, -1]] = held.values.flat[[0, -1]]
            return held.with_values(values)

        changed = {name: other(self.tensors[name]) for name in self.primed}
        return replace(self, tensors=self.tensors | changed, primed=())

    def __str__(self) -> str:
        tensors = [f"{name}={held}" for name, held in self.tensors.items()]
        return ", ".join(tensors + [f"{name}={value!r}" for name, value in self.numbers.items()])
