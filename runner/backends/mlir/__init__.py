"""Programs as MLIR. Lowering needs no tool; running a module does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .dialects import DIALECTS as DIALECTS
from .dialects import tool_status as tool_status
from .lowered import Lowered as Lowered

if TYPE_CHECKING:
    from collections.abc import Mapping

    from opforge.core.flow import Flow
    from opforge.core.graph import Graph
    from opforge.core.tensor import Tensor


def lower(
    program: Graph | Flow,
    dialect: str,
    *,
    weights_apart: bool = False,
    integer_io: bool = False,
    ranges: Mapping[Tensor, tuple[int, int]] | None = None,
    is_model: bool = False,
    folds: bool = False,
) -> Lowered:
    """The program as a module with one function, `main`. Raises Unsupported, with the step and
    the reason, for what the dialect cannot express.

    With `weights_apart`, a model's larger constants are parameters rather than part of the text.
    With `integer_io`, a float input that is only quantized, and a result that was just dequantized,
    are int8 levels in TOSA's signature. `ranges` are those of integer inputs, and a model's module
    may ask for more. With `folds`, the parts of a flow are folded first."""
    from opforge.core.composed import runs_as_steps
    from opforge.core.errors import BadInput, did_you_mean
    from opforge.core.graph import Graph
    from opforge.runner.passes.fold import fold
    from opforge.runner.passes.inline import catalog_of, inline

    from .flows import lower_flow
    from .module import lacks
    from .programs import Ranges, lower_program

    if dialect not in DIALECTS:
        hint = did_you_mean(str(dialect), DIALECTS) or f"; the dialects are {', '.join(DIALECTS)}"
        raise BadInput(f"there is no dialect '{dialect}'{hint}")

    def ready(graph: Graph) -> Graph:
        graph = fold(graph, catalog_of(graph))[0] if folds else graph
        return inline(graph, lambda step: runs_as_steps(step.op, lambda op: lacks(op, DIALECTS[0])))

    if not isinstance(program, Graph):
        return lower_flow(program, dialect, ready, weights_apart)
    known = Ranges(ranges or {}, may_ask=is_model)
    return lower_program(
        ready(program), dialect, ranges=known, weights_apart=weights_apart, integer_io=integer_io
    )
