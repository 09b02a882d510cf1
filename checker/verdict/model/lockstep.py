"""Several evaluations of one program, a step at a time, sharing the values they agree on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core.arrays import Array, Result, flatten
from opforge.core.binding import Arguments
from opforge.core.graph import Graph, Step
from opforge.core.op import OpDef
from opforge.core.tensor import Tensor
from opforge.runner.backends import Backend, get_backend
from opforge.runner.backends.reference import has_reference

from ..compare import same_bits

Operands = Mapping[Tensor, Array]


class ReferenceOrKernel(Backend):
    """The reference. Our own kernel stands in for an op that has none."""

    def __init__(self) -> None:
        super().__init__("reference")

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        return get_backend("reference" if has_reference(op) else "cpu").run(op, arguments)


def made_by(step: Step) -> list[Tensor]:
    return [*step.plan.outputs, *step.writes()]


def compared_tensors(program: Graph) -> list[Tensor]:
    return [*program.outputs, *program.written_inputs()]


def evaluate(step: Step, operands: Operands) -> list[Array]:
    """An array for each tensor that is `made_by` the step. The operands stay as they are."""
    arguments = step.arguments_from({**operands, **{t: operands[t].copy() for t in step.writes()}})
    with step.blamed():
        result = ReferenceOrKernel().run(step.op, arguments)
    written: list[Any] = replace(step, arguments=arguments).writes()
    return [*(flatten(result) if step.plan.outputs else []), *written]


def widened(x: Array) -> Array:
    return x.astype(np.float64, copy=False) if x.dtype.kind in "fV" else x


def same_values(a: Array, b: Array) -> bool:
    return a is b or same_bits(widened(a), widened(b))


class Lockstep:
    """Each value has one array for every run, or a single one that they share."""

    def __init__(self, program: Graph, inputs: Sequence[Array]) -> None:
        self.program = program
        given = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
        self.values = {tensor: [array] for tensor, array in given.items()}

    def steps(self) -> Iterator[Step]:
        """The caller stores each step's results before it takes the next."""
        for step, finished in zip(self.program.steps, self.program.last_uses(), strict=True):
            yield step
            for tensor in finished:
                del self.values[tensor]

    def differs(self, tensor: Tensor) -> bool:
        return len(self.values[tensor]) > 1

    def operands(self, step: Step, run: int) -> dict[Tensor, Array]:
        return {t: self.values[t][run if self.differs(t) else 0] for t in step.reads()}

    def store(self, step: Step, runs: Sequence[Sequence[Array]]) -> None:
        for tensor, arrays in zip(made_by(step), zip(*runs, strict=True), strict=True):
            agree = all(same_values(array, arrays[-1]) for array in arrays[:-1])
            self.values[tensor] = [arrays[-1]] if agree else [*arrays]
