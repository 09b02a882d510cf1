"""Where a value's elements lie in memory, and which steps only change that."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from . import dtypes, views
from .arrays import Array
from .checks import Plan
from .graph import Step
from .refusals import Refusal
from .strided import Strided
from .tensor import Tensor, dense_strides

# For each dim that is cut, the part that is kept. The ends of a slice may be symbolic.
Box = Mapping[int, range | slice]


@dataclass(eq=False)
class Buffer:
    """Memory for `numel` elements. A constant's is its array's, which may have any strides."""

    dtype: str
    numel: int
    constant: Array | None = None
    value: Tensor | None = None  # that it holds, if in that value's own layout

    @property
    def nbytes(self) -> int:
        return self.numel * dtypes.ITEM_SIZE[self.dtype]


@dataclass(frozen=True)
class Layout(Strided):
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for a dim of size 1, so that equal layouts compare so
    offset: int = 0

    @staticmethod
    def new(shape: Sequence[int], dtype: str, dim_order: Sequence[int] = ()) -> Layout:
        strides = dense_strides(shape, dim_order)
        return Layout(Buffer(dtype, math.prod(shape)), (), ()).seen_as(shape, strides)

    @staticmethod
    def declared(tensor: Tensor) -> Layout:
        """New memory, in the format that the tensor's op gives it."""
        whole = Layout(Buffer(tensor.dtype, tensor.numel, value=tensor), (), ())
        return whole.seen_as(tensor.shape, tensor.strides)

    @staticmethod
    def of(array: Array) -> Layout:
        if not array.flags.aligned or not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        whole = Layout(Buffer(array.dtype.name, array.size, array), (), ())
        return whole.seen_as(array.shape, [step // array.itemsize for step in array.strides])

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def owner(self) -> Tensor:
        """The value whose buffer it lies in, where each has its declared layout."""
        assert self.buffer.value is not None
        return self.buffer.value

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None

    @property
    def is_number(self) -> bool:
        """Whether every element is the same constant one."""
        return self.is_constant and not any(self.strides)

    @property
    def is_broadcast(self) -> bool:
        return any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def distinct(self) -> Layout:
        """With a size of 1 in the dims that it is broadcast along."""
        shape = [n if step else 1 for n, step in zip(self.shape, self.strides, strict=True)]
        return self.seen_as(shape, self.strides)

    @property
    def dim_order(self) -> list[int]:
        """From outermost to innermost. Dims of size 1 come first."""
        return sorted(range(len(self.shape)), key=lambda d: -abs(self.strides[d] or math.inf))

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of a buffer that is no constant, once."""
        dense = self.seen_as(self.shape, dense_strides(self.shape, self.dim_order))
        covers = self.numel == self.buffer.numel and self.offset == 0
        return covers and self == dense and not self.is_constant

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Layout:
        steps = tuple(step if n != 1 else 0 for n, step in zip(shape, strides, strict=True))
        return Layout(self.buffer, tuple(shape), steps, self.offset + skip)

    def array(self) -> Array:
        """A constant's elements, where they lie."""
        whole = self.buffer.constant
        assert whole is not None
        strided, size = np.lib.stride_tricks.as_strided, whole.itemsize
        # as_strided knows no bfloat16.
        first = strided(whole.view(f"V{size}"), (2,), (self.offset * size,))[1:]
        steps = [step * size for step in self.strides]
        return strided(first, self.shape, steps, writeable=False).view(whole.dtype)

    def boxed(self, box: Box) -> Layout:
        layout = self
        for dim, part in box.items():
            layout = layout.sliced(dim, part.start, part.stop - part.start)
        return layout

    def reshaped(self, shape: Sequence[int]) -> Layout | None:
        """None if that would merge dims that do not continue each other."""
        try:
            tensor = Tensor(list(self.shape), self.dtype, list(self.strides))
            return self.seen_as(shape, views.reshape(tensor, list(shape)).strides)
        except Refusal:
            return None


def followed(tensor: Tensor, layouts: Mapping[Tensor, Layout]) -> Layout | None:
    """The layout of a view that rules made of a value, if strides can describe it."""
    view = tensor.view
    if view is None:
        return layouts.get(tensor)
    base = followed(view.base, layouts)
    if base is None or not tensor.numel:
        return None
    if view.kind in ("reshape", "flat"):
        return base.reshaped(tensor.shape)
    return base.viewed_like(tensor)


def _undone(target: Tensor, layout: Layout | None) -> Layout | None:
    """The layout of a result, given that of a view which covers it."""
    while layout is not None and (view := target.view) is not None:
        target = view.base
        if view.kind == "permute":
            layout = layout.permuted([view.args.index(d) for d in range(target.rank)])
        elif view.kind == "flip":
            layout = layout.flipped(view.args)
        else:
            layout = layout.reshaped(target.shape) if layout.numel == target.numel else None
    return layout


def lasting_copies(plan: Plan) -> list[tuple[Tensor, Tensor]]:
    """Without those that a later one writes over, such as the fill of a padding of nothing."""
    covered, lasting = set(), []
    for source, target in reversed(plan.copies):
        if target.root not in covered:
            lasting.append((source, target))
        if target.numel == target.root.numel:
            covered.add(target.root)
    return lasting[::-1]


def as_views(step: Step, layouts: Mapping[Tensor, Layout]) -> list[Layout] | None:
    """The step's results as views of what it reads, if all that it does is move elements so."""
    plan, copies = step.plan, lasting_copies(step.plan)
    if plan.left_out_rules or not plan.outputs or len(copies) != len(plan.outputs):
        return None
    found = {}
    for source, target in copies:
        layout = followed(source, layouts) if source.dtype == target.root.dtype else None
        if layout is None or (layout := _undone(target, layout.expanded(target.shape))) is None:
            return None
        found[target.root] = layout
    return [found[t] for t in plan.outputs] if len(found) == len(plan.outputs) else None


def reindexed(layout: Layout, whole: Layout, wanted: Layout) -> Layout | None:
    """`layout` walked as `wanted` walks the buffer of `whole`, which has the shape of `layout`.

    Each element of the result is the one that `layout` has where `whole` has that of `wanted`.
    None if strides cannot describe that."""
    # An offset into the buffer is a number in mixed radix. These are its places, lowest first.
    sizes: list[int] = []
    steps: list[int] = []
    for d in reversed(whole.dim_order):
        if sizes and layout.strides[d] == steps[-1] * sizes[-1]:
            sizes[-1] *= whole.shape[d]
        elif whole.shape[d] > 1:
            sizes.append(whole.shape[d])
            steps.append(layout.strides[d])
    highest = [0] * len(sizes)
    moved = []
    for offset, times in [(wanted.offset, 2), *zip(wanted.strides, wanted.shape, strict=True)]:
        moved.append(0)
        for place, size in enumerate(sizes):
            offset, digit = divmod(offset, size)
            highest[place] += digit * (times - 1)
            moved[-1] += digit * steps[place]
        if offset:
            return None
    if any(digit >= size for digit, size in zip(highest, sizes, strict=True)):
        return None  # a digit would carry
    return replace(layout, offset=layout.offset + moved[0]).seen_as(wanted.shape, moved[1:])
