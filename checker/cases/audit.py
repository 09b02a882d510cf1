"""A walk along the edge of an op's domain, in search of a call on which its rules disagree.

No kernel runs, so this tries ten times as many calls as the rest of a check.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opforge.core.binding import Arguments, bind
from opforge.core.errors import OpError
from opforge.core.op import OpDef

from ..tensors import tensors_in
from .changes import ways_to_change, ways_to_edges
from .disputes import disagreement, has_vast_dim, objection
from .hints import Retry
from .recipe import Recipe, Scale
from .rng import Rng
from .valid import main_dtypes, rng_for_changes, unvalidated_call

_STEPS_PER_WAY, _MOST_STEPS = 60, 2500
_STEPS_PER_START = 20
_MOST_ELEMENTS = 5000  # of a call that the walk goes on from
_MOST_COPIES = 1200  # planning takes a step for each, and padding has up to 27


@dataclass(frozen=True)
class Disputed:
    arguments: Arguments
    refusal: str | None  # the words of the rules


def audit(op: OpDef, np_rng: np.random.Generator) -> Disputed | None:
    """The domain steers and the rules do not, so a call is tried even if they refuse all like it.

    Each step changes the last call that was inside, which leads to corners that need several.
    """
    rng = rng_for_changes(op, np_rng)
    ways = ways_to_change(op, vast=True) + ways_to_edges(op)
    inside: Arguments | None = None
    steps, copies = min(_STEPS_PER_WAY * len(ways), _MOST_STEPS), 0
    for step in range(steps):
        if step % _STEPS_PER_START == 0:
            inside = None
        try:
            call = rng.pick(*ways)(rng, inside) if inside else _start(op, rng)
            call = bind(op.schema, (), call)
        except (OpError, Retry):
            continue
        if has_vast_dim(call):
            continue
        outside, refusal = objection(op, call), None
        if not outside and _is_modest(call):
            inside = call
        if not outside and copies * steps > _MOST_COPIES * step:
            continue
        try:
            copies += len(op.plan(call).copies)
        except OpError as error:
            refusal = str(error)
        if disagreement(op, outside, refusal):
            return Disputed(call, refusal)
    return None


def _start(op: OpDef, rng: Rng) -> Arguments:
    scale = rng.pick(Scale.PLAIN, Scale.SMALL, Scale.SMALL)
    recipe = Recipe(scale, rng.pick(*main_dtypes(op)), mixed=rng.happens(0.2))
    return unvalidated_call(op, Rng(rng.numpy, recipe))


def _is_modest(call: Arguments) -> bool:
    return all(t.size <= _MOST_ELEMENTS for t in tensors_in(call))
