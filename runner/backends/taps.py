"""The windows of one axis as arrays, with only the taps that lie inside the input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opforge.core.arrays import Array
from opforge.core.checks import Window


def inside(start: int, count: int, step: int, length: int) -> range:
    """The taps of a window that lie inside an input of that length."""
    first = start if start >= 0 else start % step
    return range(first, min(start + count * step, length), step)


@dataclass(frozen=True)
class Taps:
    spans: Array  # for each window: its first tap, their count and their step; (0, 0, 0) for none
    numbers: Array  # for each window: its divisor, then its taps' weights if they have any

    @staticmethod
    def of(windows: Sequence[Window], length: int, is_weighted: bool) -> Taps:
        spans = []
        numbers = np.zeros((len(windows), 1 + is_weighted * windows[0].count))
        numbers[:, 0] = [window.divisor for window in windows]
        for i, window in enumerate(windows):
            taps = inside(window.start, window.count, window.step, length)
            count = len(taps)
            spans.append((taps.start if count else 0, count, taps.step if count > 1 else 0))
            if is_weighted and count:
                skipped = (taps.start - window.start) // window.step
                numbers[i, 1 : 1 + count] = window.weights[skipped : skipped + count]
        return Taps(np.array(spans, np.int64), numbers)

    @staticmethod
    def identity(length: int, is_weighted: bool) -> Taps:
        spans = np.zeros((length, 3), np.int64)
        spans[:, 0], spans[:, 1] = np.arange(length), 1
        return Taps(spans, np.ones((length, 1 + is_weighted)))

    def __len__(self) -> int:
        return len(self.spans)

    def part(self, windows: range) -> Taps:
        rows = slice(windows.start, windows.stop)
        return Taps(self.spans[rows], self.numbers[rows])

    @property
    def counts(self) -> Array:
        return self.spans[:, 1]

    @property
    def most(self) -> int:
        return int(self.counts.max())

    def places(self) -> Array:
        """[windows, taps]. A window with fewer taps than the others repeats its last."""
        first, count, step = self.spans.T[:, :, None]
        return np.asarray(first + np.minimum(np.arange(self.most), count - 1) * step)

    @property
    def longest_step(self) -> int:
        return int(self.spans[:, 2].max())

    @property
    def widest(self) -> int:
        """How far a window's last tap may be from its first."""
        return int(((self.spans[:, 1] - 1) * self.spans[:, 2]).max())

    @property
    def touched(self) -> range:
        first, count, step = self.spans[self.spans[:, 1] > 0].T
        if not first.size:
            return range(0)
        return range(int(first.min()), int((first + (count - 1) * step).max()) + 1)

    def in_two_steps(self, chunk: int) -> tuple[Taps, Taps]:
        """Windows of up to `chunk` taps, and those that combine their results into ours."""
        first, count, step = self.spans.T
        chunks = -(-count // chunk)
        starts = np.cumsum(chunks) - chunks
        owner = np.repeat(np.arange(len(self)), chunks)
        skipped = (np.arange(len(owner)) - starts[owner]) * chunk
        taken = np.minimum(count[owner] - skipped, chunk)
        early = np.stack([first[owner] + skipped * step[owner], taken, step[owner]], 1)
        late = np.stack([starts, chunks, chunks > 1], 1)

        weights = self.numbers.shape[1] - 1
        early_numbers = np.ones((len(owner), 1 + min(weights, chunk)))
        columns = np.minimum(skipped[:, None] + np.arange(min(weights, chunk)), weights - 1)
        early_numbers[:, 1:] = self.numbers[owner[:, None], 1 + columns]
        late_numbers = np.ones((len(self), 1 + -(-weights // chunk)))
        late_numbers[:, 0] = self.numbers[:, 0]
        return Taps(early, early_numbers), Taps(late, late_numbers)
