"""Times both functions on one call, in turns."""

from __future__ import annotations

import time
from typing import Any

from opforge.core.system.collector import collector_paused

from .calls import Call
from .sides import Pair

_SECONDS_A_TURN = 0.1
_FEWEST_RUNS = 2


def turn_of(pair: Pair, function: Any, call: Call, written: frozenset[str]) -> float:
    """The fastest of the runs that fit in a turn. One more goes first, to warm the caches."""
    kind = pair.kind
    placed = {name: kind.placed(held.strided()) for name, held in call.tensors.items()}
    args, kwargs = pair.forms[call.example].filled(
        {n: x.tensor for n, x in placed.items()}, call.numbers
    )

    def once() -> float:
        for name in written:
            placed[name].write(call.tensors[name].values)
        kind.wait()
        start = time.perf_counter()
        function(*args, **kwargs)
        kind.wait()
        return time.perf_counter() - start

    with kind.calling(), collector_paused():
        once()
        times, deadline = list[float](), time.perf_counter() + _SECONDS_A_TURN
        while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
            times.append(once())
    return min(times)
