"""Finds attention in a program, by the same pass as `cpu`, and makes the formula of its shader."""

from __future__ import annotations

import math
from dataclasses import replace

from opforge.core import dtypes
from opforge.core import expr as f
from opforge.core.arrays import number_as
from opforge.core.expr import Apply, Expr, Formula
from opforge.core.graph import Graph
from opforge.core.layout import Buffer, Layout, followed, lasting_copies
from opforge.core.plan import Plan
from opforge.core.schedule import Attention, Call, Copy, Fused, Node, Schedule
from opforge.generator.targets.c_scores import RISING
from opforge.runner.backends.execution import plan_of
from opforge.runner.passes.attention import find_attention, may_attend
from opforge.runner.passes.formulas import Builder

from .weights import packed_in

# With its other arguments fixed, each never rises or never falls.
_MONOTONE = {*RISING, "add", "sub", "mul", "neg", "max", "min"}
_DIVISIONS = ("div", "divide")


def fuse_attention(schedule: Schedule, program: Graph, least: int) -> None:
    """The pass reads through copies and looks at constants. A schedule of declared layouts shows
    neither, so the pass gets nodes that do, and those that it leaves are changed back."""
    if not may_attend(program):
        return
    known = {}
    for tensor, array in program.constants.items():
        declared, given = schedule.layouts[tensor], Layout.of(array)
        if given.strides == declared.strides:
            known[declared.buffer] = replace(given.buffer, value=tensor)
    originals = {_as_traced(node, known): node for node in schedule.nodes}
    traced, packed = replace(schedule, nodes=list(originals)), packed_in(program)
    find_attention(traced, least, lambda n: not any(x.buffer.value in packed for x in n.reads()))
    schedule.nodes = [originals.get(node, node) for node in traced.nodes]


def _as_traced(node: Node, known: dict[Buffer, Buffer]) -> Node:
    def seen(layout: Layout) -> Layout:
        return replace(layout, buffer=known.get(layout.buffer, layout.buffer))

    if isinstance(node, Fused):
        operands = tuple(replace(x, tensor=seen(x.tensor)) for x in node.formula.operands)
        return replace(node, formula=replace(node.formula, operands=operands))
    assert isinstance(node, Call)
    step, copies = node.steps[0], lasting_copies(node.steps[0].plan)
    arguments = {tensor: seen(layout) for tensor, layout in node.arguments.items()}
    if len(copies) == len(node.results) == 1 and not (step.writes() or step.plan.left_out_rules):
        ((read, written),), (result,) = copies, node.results
        source = followed(read, arguments)
        if read.number is not None:
            source = Layout.of(number_as(read.number, result.dtype))
        if source and (target := followed(written, {step.plan.outputs[0]: result})):
            return Copy([step], source, target)
    return replace(node, arguments=arguments)


def attention_call(node: Attention) -> tuple[Plan, Formula]:
    """What launchers/attention.py takes, and the shader's formula."""
    compute = dtypes.compute_dtype(node.rounded_to)
    formula, is_bounded = _with_bound(node.scores, compute)
    given = {
        ":out": node.out,
        ":queries": node.queries,
        ":keys": node.keys,
        ":values": node.values,
        ":factors": node.factors,
        ":is_guarded": node.is_guarded,
        ":is_bounded": is_bounded,
    }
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
