"""Tensors on the device, and the numbers that shaders are given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core import dtypes
from opforge.core.arrays import number_as
from opforge.core.strided import Strided
from opforge.core.tensor import Noise, Threshold, reach

from ..host import Buffer
from .levels import Format


@dataclass(frozen=True)
class DeviceTensor(Strided):
    """A view of a buffer, which lives as long as any view of it. Only `Call.view` gives negative
    strides, and only `Kernels.copy` and `for_each_element` take them."""

    buffer: Buffer | None  # None when each element is made from its offset
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in elements, as is the offset
    offset: int = 0
    made_from: Threshold | Noise | None = None  # or else an element is the offset itself
    levels: Format | None = None  # if the buffer holds it quantized; it is then only read

    @property
    def item_size(self) -> int:
        return dtypes.ITEM_SIZE[self.dtype]

    @property
    def span(self) -> int:
        """How many elements lie from its first to its last."""
        return reach(self.shape, self.strides) + 1 if self.numel else 0

    def seen_as(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> DeviceTensor:
        offset = self.offset + skip
        return DeviceTensor(
            self.buffer, self.dtype, shape, strides, offset, self.made_from, self.levels
        )

    def narrowed(self, ranges: Sequence[range]) -> DeviceTensor:
        skip = sum(part.start * step for part, step in zip(ranges, self.strides, strict=True))
        return self.seen_as([len(part) for part in ranges], self.strides, skip)

    def moved_last(self, dim: int) -> DeviceTensor:
        return self.permuted([*(d for d in range(len(self.shape)) if d != dim), dim])


def bits_of(number: float, *steps: str) -> int:
    """Once it is converted to each dtype in turn."""
    array = number_as(number, *steps)
    return int(array.view(f"u{array.itemsize}"))


def as_words(bits: int) -> tuple[int, int]:
    """As a shader finds 64 bits in a row of its parameters."""
    return bits % 2**32, bits >> 32
