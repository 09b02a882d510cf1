"""Lowers a straight-line program, under the bounds on its inputs that its dialect needs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from opforge.core.errors import Unsupported
from opforge.core.graph import Graph
from opforge.core.spelling import option
from opforge.core.system.collector import collector_paused
from opforge.core.tensor import Tensor

from .ir.value import Bounds
from .lowered import Lowered
from .module import Module
from .tosa.asserted import asserted_ranges
from .tosa.narrowing import widest_bounds


@dataclass(frozen=True)
class Ranges:
    """What is known of the integer inputs, for a dialect that must prove that int32 will do."""

    given: Mapping[Tensor, Bounds] = field(default_factory=dict)  # by the user
    # Of a run's own inputs. Such a module is theirs, and must get as far as a failing assertion.
    seen: Mapping[Tensor, Bounds] | None = None
    may_ask: bool = False  # whether the module may choose bounds for the other inputs


@collector_paused()
def lower_program(
    program: Graph,
    dialect: str,
    checked_late: Collection[int] = (),
    weights_apart: bool = False,
    integer_io: bool = False,
    ranges: Ranges = Ranges(),
) -> Lowered:
    """The steps at the positions `checked_late` have their rules checked after the run. What those
    read becomes further results, and indices are made harmless meanwhile."""
    checked, given = _index_bounds(program, checked_late), dict(ranges.given)
    weights_apart = weights_apart and bool(program.constants)

    def built(asked: dict[Tensor, Bounds]) -> Module:
        asked = {tensor: bounds for tensor, bounds in asked.items() if tensor not in checked}
        module = Module(program, dialect, checked, asked | given, integer_io)
        for position, step in enumerate(program.steps):
            module.lower(step, position if position in checked_late else None)
        return module

    module = built({})
    try:
        return module.finish(weights_apart)
    except Unsupported as error:
        if not (unbounded := module.unbounded_inputs()):
            raise
        refusal = error
    if ranges.seen is None and (asserted := asserted_ranges(program)):
        given = {tensor: asserted[tensor] for tensor in unbounded if tensor in asserted} | given
        if (unbounded := (module := built({})).unbounded_inputs()) is None:
            return module.finish(weights_apart)
    if ranges.may_ask or any(step.op.body.nest for step in program.steps):
        found = widest_bounds(lambda a: built(a).unbounded_inputs(), unbounded, ranges.seen or {})
        if found:
            return built(found).finish(weights_apart)
    if ranges.seen is not None or not unbounded:
        raise refusal
    names = [tensor.name for tensor in program.inputs if tensor in unbounded]
    example = option(f"ranges={{{names[0]!r}: (0, 1000)}}", f"--range {names[0]}=0:1000")
    advice = f"int32 will do if the range of {', '.join(names)} is small enough, as in {example}"
    raise Unsupported(f"{refusal}; {advice}")


def _index_bounds(program: Graph, checked_late: Collection[int]) -> dict[Tensor, Bounds]:
    """The range of each input that a gather takes whole as its indices, and so has checked."""
    steady = set(program.inputs) - set(program.written_inputs())
    bounds = {}
    for position, step in enumerate(program.steps):
        given = step.plan.operands
        if step.op.schema.family == "gather" and position not in checked_late and given["to"].numel:
            index = given["index"]
            if index.root in steady and index.numel == index.root.numel:
                bounds[index.root] = 0, max(given["from"].shape[given["dim"]] - 1, 0)
    return bounds
