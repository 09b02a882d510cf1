"""Fresh random numbers at each call of a program.

A call has a number, its draw. A random step's seed in that call follows from the draw and from the
seed that the step was read with, which is the seed of draw 0.
"""

from __future__ import annotations

import itertools
import os
from dataclasses import replace

from .errors import Unsupported
from .graph import Graph, Step
from .op import OpDef
from .plan import Replan

_BITS = 2**64 - 1


class Draws:
    """0, 1, 2 and so on if there is a seed. Otherwise the system's, so that a forked child does
    not repeat its parent."""

    def __init__(self, is_seeded: bool) -> None:
        self._count = itertools.count() if is_seeded else None

    def __next__(self) -> int:
        return int.from_bytes(os.urandom(8)) if self._count is None else next(self._count)


def takes_seed(op: OpDef) -> bool:
    return any(param.is_seed for param in op.schema.params)


def seed_in(draw: int, step: Step) -> int:
    """By SplitMix64, so that no step's stream is another's in a later call."""
    seed: int = step.arguments["seed"]
    if draw == 0:
        return seed
    mixed = (seed + draw * 0x9E3779B97F4A7C15) & _BITS
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = ((mixed ^ mixed >> shift) * factor) & _BITS
    return (mixed ^ mixed >> 31) >> 1


def redrawn(program: Graph, draw: int) -> Graph:
    """With the seeds of that call. Its values are the same objects."""
    if draw == 0:
        return program
    steps = (_reseeded(step, draw) if step.is_random else step for step in program.steps)
    return replace(program, steps=tuple(steps))


def _reseeded(step: Step, draw: int) -> Step:
    arguments = step.arguments | {"seed": seed_in(draw, step)}
    with step.blamed():
        plan = step.op.run_rules(Replan(step.plan.outputs), step.op.described(arguments))
        if plan.outputs != step.plan.outputs:
            cause = "its results' shapes depend on the seed"
            raise Unsupported(f"{step.op.schema.short_name}: {cause}")
    return replace(step, arguments=arguments, plan=plan)
