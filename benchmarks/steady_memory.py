"""Makes a million mixed calls, and fails if memory grows once the plans and the pool have filled.

python benchmarks/steady_memory.py [CALLS]
"""

from __future__ import annotations

import gc
import random
import resource
import sys
from collections.abc import Callable, Iterator

import numpy as np

from opforge import OpError, call
from opforge.core.arrays import Array

ROUNDS, WARM_UP_ROUNDS = 10, 2
MOST_MORE_OBJECTS = 500  # one for each call of any one kind would be 47,000
MOST_MORE_KILOBYTES = 1024

_VALID: list[Callable[[Array], object]] = [
    lambda x: call("add", x, x[0], alpha=2.5),
    lambda x: call("aten.add.Tensor", x.T, 1000.5),
    lambda x: call("add", x, x, out=np.empty_like(x)),
    lambda x: call("add", x, x, out=x.copy()[::-1]),
    lambda x: call("sum", x, [1], dtype="float32"),
    lambda x: call("mm", x, x.T),
    lambda x: call("cat", [x, x], dim=1),
    lambda x: call("split_with_sizes_copy", x, [1, len(x) - 1]),
    lambda x: call("split_with_sizes_copy", x, [1, len(x) - 1], out=[x.copy(), x[1:].copy()]),
    lambda x: call("index_select", x, 0, np.arange(len(x))),
    lambda x: call("nonzero", x),
    lambda x: call("add", x.astype(">f4"), x),
    lambda x: call("neg", x, backend="reference"),
]
_REFUSED: list[Callable[[Array], object]] = [
    lambda x: call("mm", x, x.T[1:]),
    lambda x: call("index_select", x, 0, np.array([len(x)])),
    lambda x: call("add", x, x, out=x[1:].copy()),
    lambda x: call("cat", [x, "no tensor"]),
]


def readings(calls: int) -> Iterator[tuple[int, int]]:
    """After each round: Python's live objects, and the peak of resident memory in kilobytes."""
    rng = random.Random(0)
    small, large = np.ones((40, 40), np.float32), np.ones((700, 700), np.float32)
    kinds = _VALID + _REFUSED
    for _ in range(ROUNDS):
        for number in range(calls // ROUNDS):
            if number % 500:
                kind, x = (
                    rng.choice(kinds),
                    small[rng.randrange(40) :, rng.randrange(40) :],
                )
            else:  # large enough for the threads and the pool
                kind, x = rng.choice(_VALID[:2]), large[rng.choice([0, 300]) :]
            try:
                kind(x)
                assert kind in _VALID
            except OpError:
                assert kind in _REFUSED
        gc.collect()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        yield sys.getallocatedblocks(), peak // 1024 if sys.platform == "darwin" else peak


def main() -> int:
    calls = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    taken = []
    for objects, kilobytes in readings(calls):
        taken.append((objects, kilobytes))
        print(f"{len(taken) * calls // ROUNDS:>9,} calls: {objects:,} objects, {kilobytes:,} KB")
    objects, kilobytes = np.subtract(taken[-1], taken[WARM_UP_ROUNDS - 1])
    print(f"growth after the warm-up: {objects} objects, {kilobytes} KB")
    return int(objects > MOST_MORE_OBJECTS or kilobytes > MOST_MORE_KILOBYTES)


if __name__ == "__main__":
    raise SystemExit(main())
