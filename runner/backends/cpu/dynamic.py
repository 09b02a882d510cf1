"""Makes formulas of the steps that quantize with scales which the program has just chosen.

Their rules read those scales, so they are calls of their ops' kernels, which store levels slowly.
Such a call is left to check its rules, and a formula does its work."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from opforge.core import expr as f
from opforge.core.arrays import number_as
from opforge.core.expr import Expr
from opforge.core.graph import Graph
from opforge.core.layout import Buffer, Layout, followed
from opforge.core.schedule import Call, Fused, Node, Schedule
from opforge.core.sizes import is_at_least
from opforge.runner.passes.formulas import FLOATS, LEVELS, Builder, Unfit, results_of

_ROUNDING = f.ROUND_TO + "float32"
_ARITHMETIC = ("add", "sub", "mul", "div")
_EXACT = ("round", "max", "min", *(f.ROUND_TO + dtype for dtype in LEVELS))


def quantize_by_formulas(schedule: Schedule, program: Graph, least: int) -> None:
    written = program.written()
    singles: set[Buffer] = set()  # whose values were computed in float32
    nodes: list[Node] = []
    for node in schedule.nodes:
        nodes.append(node)
        if not node.steps:
            continue
        step, made = node.steps[-1], node.writes()
        if step.op.schema.family == "reduce" and step.plan.compute == "float32":
            singles.update(layout.buffer for layout in made)
        if not isinstance(node, Call) or step.op.schema.family != "map" or step.is_random:
            continue
        is_large = len(made) == 1 and is_at_least(made[0].numel, max(least, 1))
        is_fit = is_large and made[0].dtype in LEVELS
        if is_fit and step.plan.left_out_rules and written.isdisjoint(step.reads()):
            with contextlib.suppress(Unfit):
                nodes[-1:] = replace(node, only_checks=True), _as_formula(node, singles)
    schedule.nodes = nodes


def _as_formula(call: Call, singles: set[Buffer]) -> Fused:
    step, formula = call.steps[0], call.steps[0].op.body.formula
    if formula is None or step.plan.compute not in ("float32", "float64"):
        raise Unfit
    out = followed(
        step.plan.operands[formula.outputs[0].tensor], {step.plan.outputs[0]: call.results[0]}
    )
    if out is None:
        raise Unfit
    narrower = _InFloat32(singles) if step.plan.compute == "float64" else None
    builder, ((_, value, _),) = results_of(step, call.arguments, out.shape, None, True, narrower)
    return Fused([step], out.shape, (), "float32", builder.finish({out: value}))


class _InFloat32(Builder):
    """Takes a float64 formula whose operands are float32 values, and which rounds each inexact
    step to float32. Rounding twice is harmless for those steps, so no bit changes."""

    def __init__(self, singles: set[Buffer]) -> None:
        super().__init__("float32")
        self._singles = singles
        self._unrounded: set[Expr] = set()

    def load(self, layout: Layout) -> Expr:
        value = super().load(layout)
        if layout.dtype not in (*FLOATS, *LEVELS) and layout.buffer not in self._singles:
            self._unrounded.add(value)
        return value

    def uniform(self, number: float, *through: str) -> Expr:
        if number_as(number, "float32").item() != number:
            raise Unfit
        return super().uniform(number, *through)

    def apply(self, name: str, *args: Expr) -> Expr:
        if name != _ROUNDING:
            if name not in (*_ARITHMETIC, *_EXACT) or not self._unrounded.isdisjoint(args):
                raise Unfit
            args = tuple(self.uniform(x.value) if isinstance(x, f.Number) else x for x in args)
        value = super().apply(name, *args)
        if name in _ARITHMETIC and value not in args:
            self._unrounded.add(value)
        return value
