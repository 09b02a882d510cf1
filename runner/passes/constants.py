"""Evaluates, once, the steps of a program that read nothing but constants."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from opforge.core.arrays import Array, Result, flatten
from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.layout import Layout, as_views
from opforge.core.op import OpDef
from opforge.core.sizes import NotGeneral, is_symbolic, must_stay_symbolic
from opforge.core.tensor import Tensor

# A step may make this many elements, such as a mask's, however few it reads.
MOST_MADE_UP = 1 << 18
# A larger mask that follows from sizes alone is worth a plan of its own, which need not store it.
MOST_SIZED = 1 << 22


class Evaluator(Protocol):
    """A backend."""

    def run(self, op: OpDef, arguments: Arguments) -> Result: ...


def constant_steps(program: Graph, keeps: Callable[[Step], bool] | None = None) -> list[Step]:
    """Those to evaluate. One that grows its constants much, as a broadcast does, is left out, and
    so is one that the backend `keeps`."""
    written = program.written()
    known, steps = set(program.constants), []
    sized: set[Tensor] = set()  # constant but for symbolic sizes
    for step in program.steps:
        reads, made = step.reads(), step.plan.outputs
        if not made or not written.isdisjoint(made):
            continue
        if not all(tensor in known or tensor in sized for tensor in reads):
            continue
        if not sized.isdisjoint(reads) or is_symbolic(*_numbers_in(step)):
            sized.update(made)
            if any(_is_large_mask(tensor.numel) for tensor in made):
                raise NotGeneral(str(step))
            continue
        if keeps and keeps(step):
            continue
        grows = sum(t.numel for t in made) > max(sum(t.numel for t in reads), MOST_MADE_UP)
        if step.op.schema.writes_values and not grows and not step.is_random:
            known.update(made)
            steps.append(step)
    return steps


def _is_large_mask(count: int) -> bool:
    return is_symbolic(count) and not must_stay_symbolic(count) and count > MOST_SIZED


def _numbers_in(step: Step) -> Iterator[object]:
    for value in step.arguments.values():
        yield from value if isinstance(value, list) else [value]


def fold_constants(
    program: Graph, evaluator: Evaluator, keeps: Callable[[Step], bool] | None = None
) -> tuple[Graph, list[str]]:
    """Views share the memory of their constants, so the new ones may have any strides. A step
    that `evaluator` refuses stays, to be refused in its turn."""
    constants, chosen = dict(program.constants), set(map(id, constant_steps(program, keeps)))
    kept, notes, needed = [], [], set(program.outputs)
    for step, finished in zip(program.steps, program.last_uses(), strict=True):
        results = None
        if id(step) in chosen and all(tensor in constants for tensor in step.reads()):
            with contextlib.suppress(OpError, Unsupported):
                results = _evaluated(step, constants, evaluator)
        if results is None:
            kept.append(step)
            needed.update(step.reads())
        else:
            constants.update(zip(step.plan.outputs, results, strict=True))
            notes.append(f"{step} is constant")
        for tensor in set(finished) - needed:
            constants.pop(tensor, None)
    constants = {tensor: array for tensor, array in constants.items() if tensor in needed}
    return replace(program, steps=tuple(kept), constants=constants), notes


def _evaluated(step: Step, constants: dict[Tensor, Array], evaluator: Evaluator) -> list[Array]:
    if views := as_views(step, {tensor: Layout.of(constants[tensor]) for tensor in step.reads()}):
        return [view.array() for view in views]
    results = flatten(evaluator.run(step.op, step.arguments_from(constants)))
    for result in results:
        result.flags.writeable = False
    return results
