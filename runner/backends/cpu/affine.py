"""Finds the epilogues that templates/c/host/engine/affine.h applies in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core import expr as f
from opforge.core.arrays import Array
from opforge.core.expr import Apply, Expr, Formula
from opforge.core.layout import Layout
from opforge.core.schedule import Affine, Product, Schedule
from opforge.core.sizes import is_at_least

LEAST_ROWS = 96  # of a product, whose tiles then all have the full height
_PITCH = 64  # no panel is wider


def finish_in_registers(schedule: Schedule, block_depth: Callable[[int], int]) -> None:
    for turn, node in enumerate(schedule.nodes):
        if not isinstance(node, Product) or node.epilogue is None or node.scaling:
            continue
        if {node.starts.dtype, node.out.dtype, node.weights.dtype.name} != {"float32"}:
            continue
        depth, found = len(node.runs) * node.run_length, _affine(node.epilogue)
        if found is None:
            continue
        if node.routine == "product":
            fits = is_at_least(node.starts.numel, LEAST_ROWS) and block_depth(depth) == depth
        else:
            fits = node.routine == "depthwise" and found.residual is None
        if fits:
            schedule.nodes[turn] = replace(node, epilogue=None, affine=found)


def _affine(formula: Formula) -> Affine | None:
    """Reads the formula from its result back to the sums."""
    sums, *others = formula.operands
    steps = {f.Local(step.name): step.value for step in formula.steps}
    layouts: dict[Expr, Layout] = {f.Load(x.name): x.tensor for x in others}
    numbers: dict[Expr, float] = {f.Uniform(name): value for name, value in formula.uniforms}
    columns, value = sums.tensor.shape[-1], formula.outputs[0].step.value

    def plain(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.name == f.ROUND_TO + "float32":
            return plain(node.args[0])
        return plain(steps[node]) if isinstance(node, f.Local) else node

    def number(node: Expr) -> float | None:
        found = node.value if isinstance(node, f.Number) else numbers.get(node)
        return found if found == found else None

    def by_column(node: Expr) -> Array | float | None:
        layout = layouts.get(node)
        if layout is None or not layout.is_constant or any(layout.strides[:-1]):
            return number(node)
        return layout.seen_as([columns], layout.strides[-1:]).array().astype(np.float32)

    def residual(node: Expr) -> Layout | None:
        layout = layouts.get(node)
        is_dense = layout and layout.dtype == "float32" and layout.strides[-1] == 1
        return layout if is_dense and by_column(node) is None else None

    def peeled(name: str, read: Callable[[Expr], object]) -> object:
        """What `read` makes of one operand, if `value` is that function. The other is next."""
        nonlocal value
        node = plain(value)
        if isinstance(node, Apply) and node.name == name:
            orders = [node.args] if name == "sub" else [node.args, node.args[::-1]]
            for inner, operand in orders:
                if (found := read(plain(operand))) is not None:
                    value = inner
                    return found
        return None

    high, low, added = peeled("min", number), peeled("max", number), peeled("add", residual)
    shift, scale = peeled("add", by_column), peeled("mul", by_column)
    mean, bias = peeled("sub", by_column), peeled("add", by_column)
    if plain(value) != f.Load(sums.name):
        return None
    pitch = -(-columns // _PITCH) * _PITCH
    table = np.zeros(3 * pitch + 2, np.float32)
    rows = table[:-2].reshape(3, pitch)[:, :columns]
    rows[0], rows[1], rows[2] = _or(bias, -0.0), _or(scale, 1), _or(shift, -0.0)
    table[-2:] = _or(low, -np.inf), _or(high, np.inf)
    with np.errstate(all="ignore"):
        rows[0] -= _or(mean, 0)
    assert added is None or isinstance(added, Layout)
    return Affine(table, added) if np.isfinite(rows).all() else None


def _or(found: object, otherwise: float) -> Array:
    return np.asarray(otherwise if found is None else found, np.float32)
