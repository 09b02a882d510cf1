"""Where a tensor's elements lie in its image: the host's side of texel packing in indexing.glsl."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from opforge.core.arrays import Array

from ..buffers.indexing import ceil_div
from ..host.errors import past_limit
from ..host.memory import Extent

LANES = 4
_MAX_TEXELS = 1 << 30  # so that the offset of every lane fits 32 bits
_FORMATS = {1: "rgba8ui", 2: "rgba16ui", 4: "rgba32ui", 8: "rgba32ui"}


class Placement(IntEnum):
    """How `of_fold` turns an unfolded position into one in the image."""

    DIRECT = 0
    FLAT = 1
    REFOLDED = 2


def packed_dim(rank: int) -> int:
    return 1 if rank > 1 else 0


@dataclass(frozen=True)
class Layout:
    outer: int  # the tensor as [outer, channels, inner]
    channels: int
    inner: int
    item_size: int
    unfolded: Extent
    extents: Extent  # these count a 64-bit tensor's pair of texels as one

    @staticmethod
    def of(shape: Sequence[int], item_size: int, image_extent: int) -> Layout:
        """Of a tensor that is not empty."""
        outer, channels, *rest = [1] * (2 - len(shape)) + list(shape)
        width, height = (rest[-1], math.prod(rest[:-1])) if rest else (1, 1)
        texels = ceil_div(channels, LANES)
        unfolded = width, height, outer * texels
        # GPUs tile an image in x and y, so a side of 1 there wastes memory and cache.
        if width == height == 1:
            extents = texels, outer, 1
        else:
            extents = (width, outer * texels, 1) if height == 1 else unfolded
        widest = image_extent // 2 if item_size == 8 else image_extent
        count = math.prod(extents)
        need = f"a tensor of shape {list(shape)} needs {count} texels"
        if count > _MAX_TEXELS:
            raise past_limit(need, "limit for 32-bit indices", _MAX_TEXELS)
        if count > widest * image_extent**2:
            raise past_limit(need, "image extent limit (maxImageDimension3D)", image_extent)
        if extents[0] > widest or max(extents) > image_extent:
            depth = ceil_div(count, widest * image_extent)
            rows = ceil_div(count, widest * depth)
            extents = ceil_div(count, rows * depth), rows, depth
        return Layout(outer, channels, width * height, item_size, unfolded, extents)

    @property
    def count(self) -> int:
        """Of the texels in use. A refolded image may have a few more."""
        return math.prod(self.unfolded)

    @property
    def placement(self) -> Placement:
        x, y, z = self.unfolded
        if self.extents == (x, y, z):
            return Placement.DIRECT
        return Placement.FLAT if y == 1 and self.extents == (x, z, 1) else Placement.REFOLDED

    @property
    def format(self) -> str:
        return _FORMATS[self.item_size]

    @property
    def image_extent(self) -> Extent:
        x, y, z = self.extents
        return 2 * x if self.item_size == 8 else x, y, z

    def new_texels(self) -> Array:
        return np.zeros(math.prod(self.extents) * LANES, f"u{self.item_size}")

    def as_texels(self, array: Array) -> Array | None:
        """The array itself in the image's order, if the image has no lane or texel to spare."""
        if self.channels % LANES or math.prod(self.extents) > self.count:
            return None
        return self._in_fours(self._as_bits(array))

    def pack(self, array: Array) -> Array:
        if (texels := self.as_texels(array)) is None:
            texels = self.new_texels()
            for elements, lanes in self._pairs(array, texels):
                lanes[...] = elements
        return texels

    def unpack(self, texels: Array, into: Array) -> None:
        for elements, lanes in self._pairs(into, texels):
            elements[...] = lanes

    def _as_bits(self, array: Array) -> Array:
        bits = array.view(f"u{self.item_size}")
        return bits if bits.ndim > 1 else bits.reshape(1, -1)

    @staticmethod
    def _in_fours(bits: Array) -> Array:
        """Cutting one dim in two never copies, whatever the strides."""
        outer, channels, *rest = bits.shape
        cut = bits.reshape(outer, channels // LANES, LANES, *rest)
        return cut.transpose(0, 1, *range(3, cut.ndim), 2)

    def _pairs(self, array: Array, texels: Array) -> list[tuple[Array, Array]]:
        """Matching views of the two: for the full texels, and for each lane of the last ones."""
        bits, (full, spare) = self._as_bits(array), divmod(self.channels, LANES)
        lanes = texels[: self.count * LANES].reshape(self.outer, -1, *bits.shape[2:], LANES)
        pairs = [(bits[:, full * LANES + i], lanes[:, full, ..., i]) for i in range(spare)]
        return [(self._in_fours(bits[:, : full * LANES]), lanes[:, :full]), *pairs]
