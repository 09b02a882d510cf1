"""Does a step once, where a program has it several times with the same arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opforge.core.graph import Graph, Step
from opforge.core.tensor import Tensor


def merge_repeats(program: Graph, is_worth: Callable[[Step], bool]) -> Graph:
    """A value with two readers joins neither, so cheap steps are better repeated."""
    written = program.written()
    first: dict[tuple[Any, ...], Step] = {}
    replacements: dict[Tensor, Tensor] = {}
    steps = []
    for original in program.steps:
        step = original
        if any(tensor in replacements for tensor in step.reads()):
            step = step.with_arguments(step.arguments_from(replacements))
        is_steady = written.isdisjoint([*original.reads(), *original.plan.outputs])
        kept = step
        if is_steady and step.plan.outputs and not step.is_random and is_worth(step):
            kept = first.setdefault((step.op, *map(_identity, step.arguments.values())), step)
        if kept is step:
            steps.append(step)
        for old, new in zip(original.plan.outputs, kept.plan.outputs, strict=True):
            if old is not new:
                replacements[old], new.name = new, new.name or old.name
    outputs = tuple(replacements.get(tensor, tensor) for tensor in program.outputs)
    return replace(program, steps=tuple(steps), outputs=outputs)


def _identity(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return value if isinstance(value, Tensor) else repr(value)  # as -0.0 equals 0, and 1 True
