"""Makes the formula of the attention shader."""

from __future__ import annotations

import math

from opforge.core import dtypes
from opforge.core import expr as f
from opforge.core.expr import Apply, Expr, Formula
from opforge.core.layout import Layout
from opforge.core.plan import Plan
from opforge.core.schedule import Attention
from opforge.generator.targets.c_scores import RISING
from opforge.runner.backends.attention import operands_of
from opforge.runner.backends.execution import plan_of
from opforge.runner.passes.formulas import Builder

# With its other arguments fixed, each never rises or never falls.
_MONOTONE = {*RISING, "add", "sub", "mul", "neg", "max", "min"}
_DIVISIONS = ("div", "divide")


def attention_call(node: Attention) -> tuple[Plan, Formula]:
    """What launchers/attention.py takes, and the shader's formula."""
    compute = dtypes.compute_dtype(node.rounded_to)
    formula, is_bounded = _with_bound(node.scores, compute)
    given = operands_of(node) | {":is_bounded": is_bounded}
    return plan_of(formula, compute, given), formula


def _with_bound(scores: Formula, compute: str) -> tuple[Formula, bool]:
    """The formula with a second result, which is the highest score for any dot product up to the
    size of the first operand, or NaN. Also whether that may ever be a number."""
    builder, dots = Builder(compute), scores.operands[0].tensor
    (score,) = builder.inline_bound(scores, builder.load, scores.outputs)
    limit, unknown = builder.load(dots), builder.uniform(math.nan)
    ends = [_at_end(builder, scores, end, unknown) for end in (limit, builder.apply("neg", limit))]
    highest = Layout.new(dots.shape, dots.dtype)
    formula = builder.finish({dots: score, highest: builder.apply("max", *ends)}, first=dots)
    return formula, unknown not in ends


def _at_end(builder: Builder, scores: Formula, end: Expr, unknown: Expr) -> Expr:
    """The score at one end of the dot product's range. A step that could leave the range between
    its values at the ends gives NaN, which only a mask that chooses can hide."""
    dots, *others = scores.operands
    values: dict[Expr, Expr] = {f.Load(x.name): builder.load(x.tensor) for x in others}
    values |= {f.Uniform(name): builder.uniform(number) for name, number in scores.uniforms}
    values[f.Load(dots.name)] = end
    varying: set[Expr] = {f.Load(dots.name)}
    for step in scores.steps:
        parts = step.value.args if isinstance(step.value, Apply) else (step.value,)
        args = [values.get(part, part) for part in parts]
        moving = [k for k, part in enumerate(parts) if part in varying]
        name = step.value.name if isinstance(step.value, Apply) else None
        if name is None:
            value = args[0]
        elif not moving or (name == "select" and 0 not in moving):
            value = builder.apply(name, *args)
        elif len(moving) > 1 or unknown in args:
            value = unknown
        elif name == "mul" or (name in _DIVISIONS and moving == [0]):
            # An infinite factor gives NaN at 0, which neither end would show.
            value = builder.apply(name, *args)
            was_finite = builder.apply("not", builder.apply("isinf", args[moving[0]]))
            grew = builder.apply("and", was_finite, builder.apply("isinf", value))
            value = builder.apply("select", grew, unknown, value)
        else:
            value = builder.apply(name, *args) if name in _MONOTONE else unknown
        values[f.Local(step.name)] = value
        if moving:
            varying.add(f.Local(step.name))
    return values[f.Local(scores.outputs[0].step.name)]
