"""Packs quantized levels with their scales, as templates/glsl/levels.glsl reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import Array

from .indexing import ceil_div


@dataclass(frozen=True)
class Format:
    run: int  # elements that share a scale, and so a record; at least 2
    width: int  # bits of a level: 4 or 8
    has_zeros: bool

    @property
    def origin(self) -> int:
        """OF_ORIGIN."""
        return 8 + (self.width == 4) + 2 * self.has_zeros

    @property
    def record_bytes(self) -> int:
        return 4 * (1 + self.has_zeros + ceil_div(self.run * self.width, 32))

    @property
    def divisor(self) -> tuple[int, int, int]:
        """The run, m and s, where at // run == at * m >> 32 + s for any offset below 2^31."""
        shift = (self.run - 1).bit_length() - 1
        return self.run, ceil_div(1 << 32 + shift, self.run), shift

    def bytes_of(self, first: int, count: int) -> tuple[int, int]:
        """The offset and size of the records for `count` elements, from the start of a run."""
        return first // self.run * self.record_bytes, ceil_div(count, self.run) * self.record_bytes


@dataclass(frozen=True, eq=False)
class Records:
    format: Format
    data: Array  # uint8, with a row for each record

    def values(self) -> Array:
        """What a shader makes of them, in float32."""
        form, data = self.format, self.data
        head = 4 * (1 + form.has_zeros)
        numbers, levels = data[:, :head].view("<f4"), data[:, head:].view(np.int8)
        if form.width == 4:
            levels = np.stack([levels << 4 >> 4, levels >> 4], axis=2).reshape(len(data), -1)
        zeros = numbers[:, 1:] if form.has_zeros else np.float32(0)
        values: Array = (levels[:, : form.run] - zeros) * numbers[:, :1]
        return values


def pack(levels: Array, zeros: Array, scales: Array) -> Records:
    """`levels` has a row of bytes for each run, and the others have one column. The values choose
    the format, as an archive holds an int4 level in an int8, and zero points that are all 0."""
    lows, highs = levels.min(axis=1, keepdims=True), levels.max(axis=1, keepdims=True)
    lowest, highest = int(lows.min()), int(highs.max())
    width = 4 if highest - lowest < 16 else 8
    half, zeros = 1 << width - 1, zeros.astype(np.float64)
    has_zeros = not np.all((zeros % 1 == 0) & (lows - zeros >= -half) & (highs - zeros < half))
    shift = 0 if -half <= lowest and highest < half else lowest + half
    form = Format(levels.shape[1], width, has_zeros)

    head = 4 * (1 + has_zeros)
    stored = np.zeros((len(levels), (form.record_bytes - head) * 8 // width), np.uint8)
    taken = np.array(shift if has_zeros else zeros).astype(np.int64).astype(np.uint8)
    stored[:, : form.run] = levels.view(np.uint8) - taken  # which wraps to two's complement
    if width == 4:
        stored = (stored[:, ::2] & 15 | stored[:, 1::2] << 4).astype(np.uint8, copy=False)
    numbers = np.hstack([scales, zeros - shift] if has_zeros else [scales]).astype("<f4", order="C")
    return Records(form, np.hstack([numbers.view(np.uint8), stored]))
