"""Programs as MLIR. Lowering needs no tool; running a module does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dialects import DIALECTS as DIALECTS
from .dialects import tool_status as tool_status
from .lowered import Lowered as Lowered

if TYPE_CHECKING:
    from opforge.core.graph import Graph


def lower(
    program: Graph, dialect: str, *, weights_apart: bool = False, integer_io: bool = False
) -> Lowered:
    """The program as a module with one function, `main`. Raises Unsupported, with the step and
    the reason, for what the dialect cannot express.

    With `weights_apart`, a model's larger constants are parameters rather than part of the text.
    With `integer_io`, a float input that is only quantized, and a result that was just dequantized,
    are int8 levels in TOSA's signature."""
    from opforge.core.composed import runs_as_steps
    from opforge.runner.passes.inline import inline

    from .module import lacks, lower_program

    program = inline(
        program, lambda step: runs_as_steps(step.op, lambda op: lacks(op, DIALECTS[0]))
    )
    return lower_program(program, dialect, weights_apart=weights_apart, integer_io=integer_io)
