"""Bitonic networks, for TOSA, which cannot sort."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opforge.core import dtypes

from ..ir.value import Value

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


def ranking(rows: Value, k: int, largest: bool) -> Value:
    """An entry is a key, and what breaks its ties."""
    builder, length = rows.builder, rows.shape[1]
    ties = builder.broadcast(builder.iota((1, length), 1, "int32"), rows.shape)
    if rows.dtype in dtypes.FLOATS:
        # A NaN becomes an infinity that wins or loses every tie.
        key = builder.convert(rows, "float32" if rows.dtype != "float64" else rows.dtype)
        is_number = key.equals(key)
        ties = is_number.choose(ties, ties + (-length if largest else length))
        key, worst = is_number.choose(key, math.inf), -math.inf if largest else math.inf
    else:
        key = rows if rows.dtype == "int64" else builder.convert(rows, "int32")
        worst = dtypes.integer_range("int32")[not largest]

    def order(one: Entries, other: Entries) -> tuple[Entries, Entries]:
        beats = one[0] > other[0] if largest else one[0] < other[0]
        stays = beats | (one[0].equals(other[0]) & (one[1] < other[1]))
        return list(map(stays.choose, one, other)), list(map(stays.choose, other, one))

    _, ties = Network((worst, 2 * length), order).best((key, ties), k)
    if rows.dtype in dtypes.FLOATS and largest:
        ties = (ties < 0).choose(ties + length, ties)
    elif rows.dtype in dtypes.FLOATS:
        ties = (ties < length).choose(ties, ties - length)
    return builder.convert(ties, "int64")
