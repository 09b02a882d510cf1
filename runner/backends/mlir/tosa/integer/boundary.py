"""Which inputs of a program can cross a module's signature as levels."""

from __future__ import annotations

from opforge.core.graph import Graph, Step
from opforge.core.tensor import Tensor
from opforge.runner.passes.quantizers import quantizer

from .forms import Grid
from .ops import offset_of


def input_grids(program: Graph) -> dict[Tensor, Grid]:
    """Those that are only moved and then quantized, all with one scale and zero point."""
    # For each tensor, the grids of its uses. None stands for a use of the floats themselves.
    uses: dict[Tensor, set[Grid | None]] = {tensor: {None} for tensor in program.outputs}
    for step in reversed(program.steps):
        wanted = _wanted_by(step, uses)
        for tensor in step.reads():
            uses.setdefault(tensor, set()).update(wanted)
    found = {tensor: uses.get(tensor, set()) for tensor in program.inputs if tensor.numel}
    return {
        tensor: grid
        for tensor, grids in found.items()
        if tensor.dtype == "float32" and len(grids) == 1
        for grid in grids
        if grid
    }


def _wanted_by(step: Step, uses: dict[Tensor, set[Grid | None]]) -> set[Grid | None]:
    made = step.plan.outputs
    if found := quantizer(step):
        return {Grid(found.scale, found.zero - offset_of(found.out.dtype))}
    if step.op.schema.family != "copy" or step.writes() or any(t.dtype != "float32" for t in made):
        return {None}
    return {grid for tensor in made for grid in uses.get(tensor, ())}
