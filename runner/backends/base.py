"""What every backend does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, Result, flatten
from opforge.core.binding import Arguments
from opforge.core.composed import ComposedOp, runs_as_steps
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph, program_of_call
from opforge.core.op import OpDef
from opforge.core.overlap import separated
from opforge.core.schema import HAS_NO_BODY, NO_BODY, RULES_ALONE
from opforge.core.seeds import redrawn

# Takes a call's args and kwargs as they came. Returns NotImplemented when they need binding.
Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]
# For each result, its dims from the outermost in memory, or None for the order that it has.
Orders = Sequence[Sequence[int] | None]
# `run_program` for one program.
Prepared = Callable[[Sequence[Array]], list[Array]]


class Redrawable(Protocol):
    """A `Prepared` that also takes the draw, which picks the seeds of the random steps."""

    def __call__(self, inputs: Sequence[Array], *, draw: int = 0) -> list[Array]: ...


def redrawable(run: Callable[[Graph, Sequence[Array]], list[Array]], program: Graph) -> Redrawable:
    return lambda inputs, *, draw=0: run(redrawn(program, draw), inputs)


def as_result(op: OpDef, arguments: Arguments, outputs: list[Array]) -> Result:
    """What a call returns, given its new tensors in order."""
    schema = op.schema
    if schema.returned_argument:
        written: Result = arguments[schema.returned_argument]
        return written
    if schema.returns_list:
        return outputs
    return outputs[0] if len(schema.results) == 1 else tuple(outputs)


def check_inputs(program: Graph, inputs: Sequence[Array]) -> None:
    """Runs the rules that read data, where all that they could read is an input.

    For a backend that cannot run the program: that its inputs are invalid matters more.
    """
    unchanged = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
    for step in program.steps:
        if all(tensor in unchanged or dtypes.is_float(tensor.dtype) for tensor in step.reads()):
            with step.blamed():
                step.op.plan(step.arguments_from(unchanged))
        for tensor in step.writes():
            unchanged.pop(tensor, None)


class Backend:
    checks_in_python = False  # whether every call is refused by `op.plan`, and by nothing else
    has_fixed_point = False  # whether `slack` may be above 0
    # Whether `prepare` takes sizes that are symbolic. What it gives then has a method `at`.
    takes_symbols = False

    def __init__(self, name: str) -> None:
        self.name = name

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        """Raises OpError before anything is written, or Unsupported for a valid call."""
        raise NotImplementedError

    def run_program(self, program: Graph, inputs: Sequence[Array]) -> list[Array]:
        """The program's outputs, which share no memory with an input or with each other.

        `inputs` match the program's, and those that it writes overlap no other. The caller keeps
        them safe from a refusal in a late step.
        """
        arrays = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
        for step, finished in zip(program.steps, program.last_uses(), strict=True):
            with step.blamed():
                result = self.run(step.op, step.arguments_from(arrays))
            if step.plan.outputs:
                arrays.update(zip(step.plan.outputs, flatten(result), strict=True))
            for tensor in finished:
                del arrays[tensor]
        taken, outputs = {*program.inputs, *program.constants}, []
        for tensor in program.outputs:
            order: Literal["C", "K"] = "C" if tensor.is_row_major else "K"
            outputs.append(arrays[tensor].copy(order) if tensor in taken else arrays[tensor])
            taken.add(tensor)
        return outputs

    def prepare(self, program: Graph) -> Redrawable:
        """Does once whatever the runs of a program can share."""
        return redrawable(self.run_program, program)

    def explain(self, program: Graph) -> list[str]:
        """What `prepare` does to the program, a line for each change."""
        return []

    def slack(self, program: Graph) -> list[Array]:
        """For each output that a step quantizes: how far from that step's operand the number which
        is rounded may be, where fixed point stands in for float steps. It broadcasts."""
        return [np.zeros(()) for _ in program.outputs]

    def lacks(self, op: OpDef) -> str | None:
        """Why no call of the op can run here, whatever is installed. Needs no tool or device."""
        if op.schema.family in (NO_BODY, RULES_ALONE):
            return HAS_NO_BODY if op.schema.family == NO_BODY else None
        if not isinstance(op, ComposedOp) or not self.runs_as_steps(op):
            return self.lacks_kernel(op)
        lacking = ((callee, self.lacks(callee)) for callee in op.callees)
        return next(
            (f"for its step {o.schema.short_name}, {why}" for o, why in lacking if why), None
        )

    def lacks_kernel(self, op: OpDef) -> str | None:
        """Likewise, for an op of a family or with a routine of its own."""
        return None

    def runs_as_steps(self, op: OpDef) -> bool:
        return runs_as_steps(op, self.lacks_kernel)

    def inlined(self, program: Graph, folds: bool = False, is_checked: bool = False) -> Graph:
        """With steps in place of each composed op that has no kernel here."""
        from ..passes.inline import inline

        return inline(
            program, lambda step: self.runs_as_steps(step.op), folds=folds, is_checked=is_checked
        )

    def run_as_steps(self, op: OpDef, arguments: Arguments) -> Result:
        """`run`, for such an op."""
        apart = separated(op.schema, arguments)
        op.plan(apart)
        self.require(op)
        program, inputs = program_of_call(op, apart)
        for tensor, array in zip(program.inputs, inputs, strict=True):
            tensor.data = array if op.schema.shapes_read_data else None  # to plan the steps
        program = self.inlined(program, folds=True, is_checked=True)
        for tensor in program.inputs:
            tensor.data = None
        return as_result(op, arguments, self.prepare(program)(inputs))

    def require(self, op: OpDef) -> None:
        if reason := self.lacks(op):
            raise Unsupported(f"{op.schema.short_name} cannot run on {self.name}: {reason}")

    def shortcut(self, op: OpDef) -> Shortcut | None:
        """A quicker way to make later calls, for an op that has run."""
        return None

    def note_orders(
        self, op: OpDef, args: tuple[Any, ...], kwargs: dict[str, Any], orders: Orders
    ) -> None:
        """Tells the shortcut how to lay out the torch tensors of calls like this one. There are no
        `orders` for a call with `out`, which may have any layout."""
        return
