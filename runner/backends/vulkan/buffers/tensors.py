"""Tensors on the device, and the numbers that shaders are given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.tensor import Noise, Threshold, View, is_row_major, reach

from ..host import Buffer


@dataclass(frozen=True)
class DeviceTensor:
    """A view of a buffer, which lives as long as any view of it. Only `Call.view` gives negative
    strides, and only `Kernels.copy` and `for_each_element` take them."""

    buffer: Buffer | None  # None when each element is made from its offset
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in elements, as is the offset
    offset: int = 0
    made_from: Threshold | Noise | None = None  # or else an element is the offset itself

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def item_size(self) -> int:
        return dtypes.ITEM_SIZE[self.dtype]

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last."""
        return reach(self.shape, self.strides) + 1 if self.numel else 0

    @property
    def is_row_major(self) -> bool:
        return is_row_major(self.shape, self.strides)

    def strides_in(self, rank: int) -> list[int]:
        """Its strides once it is broadcast to `rank` dims."""
        own = [step if n != 1 else 0 for n, step in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own)) + own


def skipped_by(view: View, strides: Sequence[int]) -> int:
    """How far a view's first element is from that of its base, which has those strides."""
    match view.kind, view.args:
        case "slice", (dim, start, _, _):
            return start * strides[dim]
        case "strided", (start, *_):
            return start * strides[0]
        case "flip", dims:
            return sum(max(view.base.shape[dim] - 1, 0) * strides[dim] for dim in dims)
    return 0


def bits_of(number: Array) -> int:
    return int(number.view(f"u{number.itemsize}"))
