"""The windows of one axis as tables, and whether they are those of a pooling op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import Array
from opforge.core.checks import Window


@dataclass(frozen=True)
class Sliding:
    """Window i has `size` taps, `dilation` apart, from i * stride - low. The last one ends `high`
    past the input, or before its end when that is negative."""

    size: int
    stride: int
    dilation: int
    low: int
    high: int


class Taps:
    def __init__(self, windows: Sequence[Window], length: int) -> None:
        self.windows = windows
        self.length = length
        self.inside = [_inside(w.start, w.count, w.step, length) for w in windows]
        self.counts = np.array([len(taps) for taps in self.inside])
        self.divisors = np.array([w.divisor for w in windows], np.float64)

    def places(self) -> Array:
        """[windows, taps]. A window with fewer taps than the others repeats its last."""
        firsts = np.array([taps[0] if taps else 0 for taps in self.inside])
        steps = np.array([taps.step if len(taps) > 1 else 0 for taps in self.inside])
        ranks = np.minimum(np.arange(self.counts.max()), self.counts[:, None] - 1)
        return np.asarray(firsts[:, None] + ranks * steps[:, None], np.int64)

    def weights(self, is_weighted: bool) -> Array:
        """Laid out as `places`, with 0 for each repeat."""
        table = (np.arange(self.counts.max()) < self.counts[:, None]).astype(np.float64)
        for row, window, taps in zip(table, self.windows, self.inside, strict=True):
            if is_weighted and taps:
                skipped = (taps[0] - window.start) // window.step
                row[: len(taps)] = window.weights[skipped : skipped + len(taps)]
        return table

    def sliding(self) -> Sliding | None:
        first, count = self.windows[0], len(self.windows)
        size = max(window.count for window in self.windows)
        stride = self.windows[1].start - first.start if count > 1 else 1
        dilation = first.step if size > 1 else 1
        high = first.start + (count - 1) * stride + (size - 1) * dilation + 1 - self.length
        # Padding takes time, and perhaps memory, so it may not dwarf the input.
        is_modest = max(-first.start, high) <= self.length + 16
        if stride < 1 or first.start > 0 or not is_modest or not self.counts.all():
            return None
        for i, taps in enumerate(self.inside):
            if taps != _inside(first.start + i * stride, size, dilation, self.length):
                return None
        return Sliding(size, stride, dilation, -first.start, high)


def _inside(start: int, count: int, step: int, length: int) -> range:
    first = start if start >= 0 else start % step
    return range(first, min(start + count * step, length), step)
