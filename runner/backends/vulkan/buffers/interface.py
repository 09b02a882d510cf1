"""What the host must give a shader. The names are keys of `Plan.operands`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from opforge.core.body import Body
from opforge.core.checks import Plan
from opforge.core.expr import FLOAT_FUNCTIONS, Apply, Expr, Formula, parts_in
from opforge.core.op import OpDef
from opforge.runner.backends.operands import Conversions

from .indexing import Row
from .tensors import as_words, bits_of

if TYPE_CHECKING:
    from opforge.generator.nests.stages import Stages

# The loops of of_fmod, of_far_angle and the integer of_pow in 64 bits, if a driver unrolls none.
_LOOP_STEPS = {
    **dict.fromkeys(("fmod", "mod", "floor_div"), 193),
    **dict.fromkeys(("sin", "cos", "tan"), 16),
    "pow": 65,
}

_NOT_EMULATED = {*FLOAT_FUNCTIONS, "pow", "fmod", "mod", "floor_div"}  # by maths/doubles.glsl


def needs_doubles(nodes: Iterable[Expr]) -> bool:
    """Whether, in float64, they need the device's own."""
    return any(isinstance(n, Apply) and not n.is_integer and n.name in _NOT_EMULATED for n in nodes)


def loop_steps_of(nodes: Iterable[Expr]) -> int:
    """The most that their functions can loop."""
    calls = (node for node in nodes if isinstance(node, Apply))
    return sum(_LOOP_STEPS.get(c.name, 0) for c in calls if c.name == "pow" or not c.is_integer)


class ShaderInterface:
    def __init__(self, family: str, body: Body) -> None:
        self.launcher = body.routine or ("nest" if body.nest else family)
        self.arguments = body.arguments
        formula = body.formula or Formula((), (), (), (), ())
        steps = formula.steps
        self.outputs = [output.step.name for output in formula.outputs]
        self.row_outputs = [output.step.name for output in formula.outputs if output.step.per_row]
        self.operands = [operand.name for operand in formula.operands]
        self.uniforms = [name for name, _ in formula.uniforms]
        self.flags = [name for name, _ in formula.flags]
        self.conversions = Conversions(formula)
        self.integers = self.conversions.integers
        self.reduces_integers = any(step.is_integer and step.reducer for step in steps)
        self.reducers = sum(step.reducer is not None for step in steps)
        self.searches = sum(step.is_position for step in steps)
        self.reducing_passes = max((step.stage for step in steps), default=0)
        self.loop_steps = loop_steps_of(parts_in(steps))  # for one element
        self.needs_doubles = needs_doubles(parts_in(steps))
        self._nest = body.nest

    @functools.cached_property
    def stages(self) -> Stages | None:
        from opforge.generator.nests.stages import Stages  # which most calls never need

        return Stages(self._nest) if self._nest else None

    def uniform_rows(self, plan: Plan) -> list[Row]:
        bits = (bits_of(plan.operands[n], *self.conversions(plan, n)) for n in self.uniforms)
        return [*map(as_words, bits), *((int(plan.operands[name]),) for name in self.flags)]


@functools.lru_cache(maxsize=1024)
def interface_of(op: OpDef) -> ShaderInterface:
    return ShaderInterface(op.schema.family, op.body)
