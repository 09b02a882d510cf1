"""Bitonic networks, for TOSA, which cannot sort."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .value import Value

Entries = Sequence[Value]  # each [rows, length]: keys, and whatever moves with them


@dataclass(frozen=True)
class Network:
    worst: Sequence[float]  # an entry that beats none, for padding
    # From two sets of entries to the better and the worse of each pair.
    order: Callable[[Entries, Entries], tuple[Entries, Entries]]

    def best(self, entries: Entries, k: int) -> Entries:
        """The best `k` of each row, in order. It sorts blocks of about k, and then keeps the better
        half of each two blocks until one is left."""
        block = 1 << (k - 1).bit_length()
        entries, run = self._padded(entries, block), 1
        while run < block:
            entries = self._cleaned(self._exchanged(entries, run, mirrors=True), run)
            run *= 2
        while entries[0].shape[1] > block:
            entries = self._padded(entries, 2 * block)
            entries = self._cleaned(self._exchanged(entries, block, True, keeps_worse=False), block)
        return [part.builder.slice(part, 1, 0, k) for part in entries]

    def _padded(self, entries: Entries, multiple: int) -> Entries:
        ends = [(0, 0), (0, -entries[0].shape[1] % multiple)]
        pairs = zip(entries, self.worst, strict=True)
        return [part.builder.surround(part, part.like(worst), ends) for part, worst in pairs]

    def _cleaned(self, entries: Entries, run: int) -> Entries:
        """Sorts runs that are bitonic."""
        while run := run // 2:
            entries = self._exchanged(entries, run, mirrors=False)
        return entries

    def _exchanged(
        self, entries: Entries, run: int, mirrors: bool, keeps_worse: bool = True
    ) -> Entries:
        """Of each two runs, the first takes the better of each pair of entries."""
        builder, (rows, length) = entries[0].builder, entries[0].shape
        pairs = [builder.reshape(part, (rows * length // (2 * run), 2 * run)) for part in entries]
        ones = [builder.slice(pair, 1, 0, run) for pair in pairs]
        others = [builder.slice(pair, 1, run, run) for pair in pairs]
        if mirrors:
            others = [builder.reverse(part, [1]) for part in others]
        kept = self.order(ones, others)[: 1 + keeps_worse]
        shape = rows, length // 2 * len(kept)
        return [builder.reshape(builder.concat(part, 1), shape) for part in zip(*kept, strict=True)]
