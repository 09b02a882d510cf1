"""Finds out before a run that no step will refuse once an input has been written. The run then
needs no copy of that input, which for a cache would cost more than the step that fills it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opforge.core import dtypes
from opforge.core.arrays import Array
from opforge.core.binding import with_tensors
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.refusals import UnknownData
from opforge.core.sizes import Values, is_symbolic
from opforge.core.tensor import Tensor

from .backends import Backend

MOST_ELEMENTS = 4096  # of a value that is computed twice
LEAST_BYTES = 1 << 20  # copying fewer takes less time than checking


class Foresight:
    """It computes the program's few integers, such as positions, and shows them to the rules."""

    def __init__(self, program: Graph, backend: Backend) -> None:
        program = backend.inlined(program, folds=True)
        written = set(program.written_inputs())
        first = next(n for n, step in enumerate(program.steps) if written & {*step.writes()})
        early = _early_values(program)
        late = (step for step in program.steps[first + 1 :] if step.plan.left_out_rules)
        self._checked = list({_form(step, early): step for step in late}.values())
        shown = tuple({x: None for step in self._checked for x in step.reads() if x in early})
        needed, steps = set(shown), []
        for step in reversed(program.steps):
            if not needed.isdisjoint(step.plan.outputs):
                needed.update(step.reads())
                steps.append(step)
        self._integers = replace(
            program,
            inputs=tuple(x for x in program.inputs if x in needed),
            steps=tuple(reversed(steps)),
            outputs=shown,
            constants={x: array for x, array in program.constants.items() if x in needed},
        )
        self._compute = backend.prepare(self._integers) if shown else None
        self._is_blind = False

    def is_safe(self, inputs: Mapping[Tensor, Array], values: Callable[[Any], Any]) -> bool:
        """False if a step refuses, or if its rules read what only the run will show. `values` are
        those of the program's sizes."""
        if self._is_blind:
            return False
        try:
            given = [inputs[tensor] for tensor in self._integers.inputs]
            compute: Any = self._compute
            compute = compute.at(values) if compute and isinstance(values, Values) else compute
            arrays = compute(given, draw=0) if compute else []
            known = dict(zip(self._integers.outputs, arrays, strict=True))
            plans = (x.op.plan(_plain(x.arguments_from(known), values)) for x in self._checked)
            self._is_blind = any(plan.left_out_rules for plan in plans)
        except (UnknownData, Unsupported):
            self._is_blind = True
        except OpError:
            return False
        return not self._is_blind


def _plain(value: Any, values: Callable[[Any], Any]) -> Any:
    """With no symbolic size."""
    if isinstance(value, dict):
        return {name: _plain(each, values) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, values) for each in value]
    if isinstance(value, Tensor) and is_symbolic(*value.shape):
        return Tensor([*map(values, value.shape)], value.dtype, [*map(values, value.strides)])
    return values(value)


def _early_values(program: Graph) -> set[Tensor]:
    """The small integers and truths that follow from others alone, and never change."""
    changing = program.written()

    def fits(tensor: Tensor) -> bool:
        is_whole = tensor.dtype == "bool" or tensor.dtype in dtypes.INTEGERS
        return is_whole and tensor.numel <= MOST_ELEMENTS and tensor not in changing

    early = set(filter(fits, (*program.inputs, *program.constants)))
    for step in program.steps:
        if not step.is_random and early.issuperset(step.reads()):
            early.update(filter(fits, step.plan.outputs))
    return early


def _form(step: Step, early: set[Tensor]) -> tuple[object, ...]:
    """Equal for steps whose rules see the same, as those of a model's layers do."""

    def seen(param: object, place: object, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return ("value", id(value)) if value in early else (str(value), value.strides)

    schema = step.op.schema
    return schema.name, schema.family, repr(with_tensors(schema, step.arguments, seen))
