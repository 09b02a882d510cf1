"""The forms of what the copy and window families make."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import converted
from opforge.core.graph import Step
from opforge.core.layout import Layout, as_views, followed, lasting_copies
from opforge.core.tensor import Tensor
from opforge.runner.backends.taps import Taps

from ...ir.value import Value
from ...ops.pooling import Pooling
from ...ops.views import Views
from . import layers
from .forms import Arranged, Form, Mapped, Sum, Weights, may_hold_nan
from .operands import Operands, moved, moved_weights
from .quantizing import as_levels


def copied(operands: Operands, step: Step, out: Tensor) -> Form | None:
    copies = [copy for copy in lasting_copies(step.plan) if copy[1].root is out]
    roots = list(dict.fromkeys(source.root for source, _ in copies if source.root is not out))
    parts = list(filter(None, map(operands.form, roots)))
    if not parts or len(parts) < len(roots):
        return None
    if out.dtype not in dtypes.FLOATS and (roots[0] not in operands.forms or step.plan.outputs[1:]):
        return None

    @functools.cache
    def as_int8(tensor: Tensor) -> Tensor:
        if tensor.root is not out:
            return tensor
        view = tensor.view and replace(tensor.view, base=as_int8(tensor.view.base))
        return replace(tensor, dtype="int8", view=view)

    def arrange(levels: list[Value]) -> Value:
        views = Views(operands.tosa, dict(zip(roots, levels, strict=True)))
        for source, target in copies:
            views.write(as_int8(target), views.read(as_int8(source)))
        return views.finish()[as_int8(out)]

    def viewed(layout: Layout) -> Layout | None:
        layouts = as_views(step, {roots[0]: layout})
        return layouts[step.plan.outputs.index(out)] if layouts else None

    is_one = len(copies) == 1 and copies[0][1].numel == out.numel
    if is_one and isinstance(part := parts[0], Mapped):
        grid = part.grid if out.dtype == "float32" else None
        return Mapped(arrange([part.levels]), converted(part.values, out.dtype), grid)
    floats = all(root.dtype == "float32" or root.number is not None for root in (*roots, out))
    if not floats or all(isinstance(part, Sum) and not part.terms for part in parts):
        return None
    if is_one and isinstance(parts[0], Weights):
        return moved_weights(parts[0], viewed)
    if is_one:
        return moved(parts[0], lambda levels: arrange([levels]), tuple(roots[0].shape))
    if all(isinstance(part, Weights) for part in parts):
        return None
    # An element that no copy writes would be level 0, and not the float 0.
    return Arranged(parts, arrange) if _covers(copies, out) else None


def _covers(copies: list[tuple[Tensor, Tensor]], out: Tensor) -> bool:
    if any(target.numel == out.numel for _, target in copies):
        return True
    written = np.zeros(out.numel, bool)
    whole = {out: Layout.of(np.arange(out.numel).reshape(out.shape))}
    for places in filter(None, (followed(target, whole) for _, target in copies)):
        written[places.array()] = True
    return bool(written.all())


def pooled(operands: Operands, step: Step) -> Form | None:
    given, windows = step.plan.operands, step.plan.windows()
    source, reducer = given["from"], given["reducer"]
    form = operands.form(source) if source.root in operands.forms else None
    if form is None or source.dtype != "float32" or given["to"].view or given["weighted"]:
        return None
    lengths = source.shape[-len(windows) :]
    if not all(Taps.of(*axis, False).counts.all() for axis in zip(windows, lengths, strict=True)):
        return None
    if reducer == "sum":
        levels = as_levels(operands.tosa, form)
        return levels and layers.window_sums(levels, windows)

    def pool(levels: Value) -> Value:
        pooling = Pooling(levels, windows, False)
        return pooling.picked() if reducer == "pick" else pooling.extreme(reducer)[0]

    if isinstance(form, Mapped) and (reducer == "pick" or (np.diff(form.values) >= 0).all()):
        return replace(form, levels=pool(form.levels))
    return None if may_hold_nan(form) else Arranged([form], lambda levels: pool(levels[0]))
