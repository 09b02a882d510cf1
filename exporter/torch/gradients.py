"""The gradients that an export registers with autograd. Each is one more exported op."""

from __future__ import annotations

from dataclasses import replace

from opforge.core.dtypes import FLOATS
from opforge.core.paths import REGISTRY
from opforge.runner.catalog import Gradient

from .. import Note
from ..selection import Selection


def with_gradients(selection: Selection, note: Note) -> Selection:
    """A built-in op has one only if it was named, or the whole catalogue would double."""
    ops = [op for op in selection.ops if op.registry != REGISTRY or op in selection.named]
    derived = selection.catalog.gradients(ops) if selection.catalog and ops else {}
    gradients: dict[str, Gradient | str] = {
        op.schema.name: "it was not exported by its own name" for op in selection.ops
    }
    added, narrowed = [], dict(selection.narrowed)
    for op, gradient in derived.items():
        if isinstance(gradient, Gradient) and not set(FLOATS) & set(selection.dtypes_of(op)):
            gradient = "it was exported for no dtype of floats"
        gradients[op.schema.name] = gradient
        if isinstance(gradient, str):
            if any(set(FLOATS) & set(param.dtypes) for param in op.schema.params):
                note(f"{op.schema.short_name} has no gradient: {gradient}")
        elif gradient.op.schema.name not in gradients:
            added.append(gradient.op)
            narrowed[gradient.op.schema.name] = selection.dtypes_of(op)
    return replace(selection, ops=(*selection.ops, *added), narrowed=narrowed, gradients=gradients)
