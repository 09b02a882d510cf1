"""Puts the steps of composed ops in their place, so that the other passes see through them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from opforge.core.composed import Lacks, runs_as_steps
from opforge.core.graph import Graph, Step
from opforge.core.paths import REGISTRY

from ..frontends.composed import steps_of
from .fold import fold


def inline(
    program: Graph, lacks_kernel: Lacks, *, folds: bool = False, is_checked: bool = False
) -> Graph:
    """The same object if it has no such step. `folds` then folds it again. `is_checked` says that
    the rules of its steps have been run on the data."""

    def expanded(steps: Iterable[Step], checks_data: bool) -> Iterator[Step]:
        for step in steps:
            if runs_as_steps(step.op, lacks_kernel):
                yield from expanded(steps_of(step, checks_data), True)
            else:
                yield step

    ops = dict.fromkeys(step.op for step in program.steps)
    if not any(runs_as_steps(op, lacks_kernel) for op in ops):
        return program
    # A user's op knows the built-in ones too.
    widest = next((op for op in ops if op.registry != REGISTRY), program.steps[0].op)
    program = replace(program, steps=tuple(expanded(program.steps, not is_checked)))
    if not folds:
        return program
    # A fold may turn a step into a call of a composed op.
    return inline(fold(program, widest.catalog)[0], lacks_kernel)
