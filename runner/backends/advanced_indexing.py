"""Where the dims of `self[indices]` come from, for the backends that plan in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.core.checks import ABSENT
from opforge.core.tensor import Tensor

LONG_SUM = 256  # a float32 sum of more terms, added in turn, may drift


def _is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


@dataclass(frozen=True)
class Entry:
    """One of the indices, and the dims that it picks from."""

    tensor: Tensor
    dims: range

    @property
    def is_mask(self) -> bool:
        return _is_mask(self.tensor)


@dataclass(frozen=True)
class Indexing:
    """The result has the dims `before`, then the picks' dims, then the dims `after`."""

    entries: list[Entry]
    before: list[int]
    picked: list[int]
    after: list[int]

    @staticmethod
    def of(rank: int, indices: Sequence[Tensor | None]) -> Indexing:
        entries, used = [], 0
        for index in indices:
            if index is None or index is ABSENT:
                used += 1
                continue
            entries.append(Entry(index, range(used, used + (index.rank if _is_mask(index) else 1))))
            used = entries[-1].dims.stop
        picked = [dim for entry in entries for dim in entry.dims]
        # Picks from dims that are not neighbours come first.
        first = picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0
        after = [dim for dim in range(first, rank) if dim not in picked]
        return Indexing(entries, list(range(first)), picked, after)

    @property
    def masks(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_mask]

    def pick_shape(self, counts: Sequence[int] = ()) -> list[int]:
        """What the indices broadcast to. A mask is 1-D, and as long as its number in `counts`;
        with none given, 1."""
        shapes = [[1] if entry.is_mask else entry.tensor.shape for entry in self.entries]
        shapes += [[count] for count in counts]
        shape = [1] * max(map(len, shapes), default=0)
        for sizes in shapes:
            for dim, size in enumerate(sizes, len(shape) - len(sizes)):
                shape[dim] = shape[dim] if size == 1 else size
        return shape

    @property
    def has_long_sums(self) -> bool:
        """Whether a place may be picked so often that a float32 sum there would drift."""
        return math.prod(e.tensor.numel for e in self.entries if not e.is_mask) > LONG_SUM

    def picks_in(self, result: Sequence[int]) -> list[int]:
        return list(result[len(self.before) : len(result) - len(self.after)])

    def result_shape(self, shape: Sequence[int], picks: Sequence[int]) -> list[int]:
        return [*(shape[d] for d in self.before), *picks, *(shape[d] for d in self.after)]
