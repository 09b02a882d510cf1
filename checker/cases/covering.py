"""Chooses among attempts at a round's small calls, so that each option meets each rank relation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from opforge.core.binding import Arguments
from opforge.core.errors import OpError
from opforge.core.op import OpDef

from ..tensors import tensors_in
from .candidate import results_from_shapes
from .features import Pair, option_pairs
from .hints import Retry
from .recipe import Recipe
from .valid import first_attempt

_ATTEMPTS = 24  # of each call


def covering_attempts(
    op: OpDef, recipes: Mapping[int, Recipe], generator: Callable[[int, int], np.random.Generator]
) -> dict[int, int]:
    """For a call's number, which attempt to take. `generator` takes the same two numbers.

    The rarest pairs count most, since the round's other calls meet the common ones.
    """
    attempts: dict[tuple[int, int], tuple[Arguments, set[Pair]]] = {}
    for index, recipe in recipes.items():
        for attempt in range(_ATTEMPTS):
            try:
                arguments = first_attempt(op, recipe, generator(index, attempt))
            except (OpError, Retry):
                continue
            # An empty call would run no kernel with the pair.
            if all(tensor.size for tensor in tensors_in(arguments)):
                attempts[index, attempt] = arguments, option_pairs(op, arguments)
    counts = Counter(pair for _, pairs in attempts.values() for pair in pairs)
    # Whole numbers, whose sum does not depend on the order of a set.
    worth = {pair: 10**6 // count for pair, count in counts.items()}
    chosen: dict[int, int] = {}
    while attempts:
        scores = {key: sum(worth[pair] for pair in pairs) for key, (_, pairs) in attempts.items()}
        for index, attempt in sorted(scores, key=scores.__getitem__, reverse=True):
            arguments, pairs = attempts.pop((index, attempt))
            if _is_valid(op, arguments):
                chosen[index] = attempt
                worth.update(dict.fromkeys(pairs, 0))
                attempts = {key: other for key, other in attempts.items() if key[0] != index}
                break
    return chosen


def _is_valid(op: OpDef, arguments: Arguments) -> bool:
    try:
        results_from_shapes(op, arguments)
    except (OpError, Retry):
        return False
    return True
