"""Puts the steps of composed ops in their place, so that the other passes see through them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opforge.core.graph import Graph, Step
from opforge.core.op import Ops
from opforge.core.paths import REGISTRY

from ..frontends.composed import steps_of
from .fold import fold


def catalog_of(program: Graph) -> Ops:
    """One that has all of its ops: a user's op knows the built-in ones too."""
    ops = (step.op for step in program.steps)
    return next((op for op in ops if op.registry != REGISTRY), program.steps[0].op).catalog


def inline(
    program: Graph,
    is_chosen: Callable[[Step], bool],
    *,
    folds: bool = False,
    is_checked: bool = False,
) -> Graph:
    """The same object if no step is chosen. `folds` folds what results. `is_checked` says that the
    chosen ops' own rules have been run on the data."""

    def expanded(steps: Iterable[Step], checks_data: bool) -> Iterator[Step]:
        for step in steps:
            if is_chosen(step):
                yield from expanded(steps_of(step, checks_data), True)
            else:
                yield step

    if not any(map(is_chosen, program.steps)):
        return program
    catalog = catalog_of(program)
    program = replace(program, steps=tuple(expanded(program.steps, not is_checked)))
    # A fold may turn a step into a call of a composed op.
    return inline(fold(program, catalog)[0], is_chosen) if folds else program
