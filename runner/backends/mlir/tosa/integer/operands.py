"""The forms of a step's operands, which are views that its rules made of the program's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.core.arrays import Array
from opforge.core.layout import Layout, followed
from opforge.core.tensor import Tensor

from ...ir.value import Made, Shape, Value
from ...ops.views import Views
from ..builder import MAX_RANK, Tosa
from .forms import Arranged, Form, Mapped, Sum, Weights
from .ops import LEVELS, as_signed, offset_of


class Operands:
    def __init__(self, tosa: Tosa, value_of: Callable[[Tensor], Value]) -> None:
        """`value_of` lowers a tensor in the ordinary way, if that has not been done."""
        self.tosa, self.value_of = tosa, value_of
        self.forms: dict[Tensor, Form] = {}
        self._integers: dict[Tensor, Mapped] = {}

    def constant(self, tensor: Tensor) -> Value | None:
        """Its known value, which broadcasts to its shape."""
        root = tensor.root
        if root.number is not None:
            return self.tosa.known(np.array(root.number), ())
        if root.is_positions or not isinstance(self.forms.get(root), Weights | None):
            return None
        if (whole := self.value_of(root)).known is None:
            return None
        value = Views(self.tosa, {root: whole}).read_compact(tensor)
        return None if value.known is None else value

    def form(self, tensor: Tensor) -> Form | None:
        """A constant has one too, and so has any int8 or uint8 tensor."""
        root = tensor.root
        form = self.forms.get(root)
        if form is None and (value := self.constant(tensor)):
            return Sum.known(value.known, tuple(tensor.shape))
        if form is None and root.dtype in ("int8", "uint8") and not root.is_positions:
            if root not in self._integers:
                values = (LEVELS.astype(int) + offset_of(root.dtype)).astype(root.dtype)
                self._integers[root] = Mapped(as_signed(self.value_of(root)), values)
            form = self._integers[root]
        if form is None or tensor is root:
            return form
        return self._viewed(form, tensor) if tensor.rank <= MAX_RANK else None

    def _viewed(self, form: Form, view: Tensor) -> Form | None:
        def read(levels: Value) -> Value:
            return Views(self.tosa, {view.root: levels}).read(view)

        if isinstance(form, Weights):
            return moved_weights(form, lambda layout: followed(view, {view.root: layout}))
        return moved(form, read, tuple(view.root.shape))


def moved_weights(weights: Weights, move: Callable[[Layout], Layout | None]) -> Weights | None:
    layouts = (move(Layout.of(x)) for x in (weights.levels, weights.zero, weights.scale))
    arrays = [layout.array() for layout in layouts if layout]
    return Weights(*arrays) if len(arrays) == 3 else None


def moved(form: Form, move: Callable[[Value], Value], shape: Shape) -> Form:
    """`move` rearranges an int8 value of the form's shape."""
    if isinstance(form, Mapped):
        return replace(form, levels=move(form.levels))
    if isinstance(form, Sum) and len(form.terms) == 1 and (same := _reshaped(form, move, shape)):
        return same
    return Arranged([form], lambda levels: move(levels[0]))


def _reshaped(total: Sum, move: Callable[[Value], Value], shape: Shape) -> Sum | None:
    """A sum stays one where only its leading dims change, as round a linear layer's matmul."""
    (term,), tosa = total.terms, total.terms[0].integers.builder
    blank = tosa.add(Made.INPUT, shape, "int8")
    result = move(blank)
    if term.integers.shape != shape or blank not in (result, result.reshaped_from):
        return None
    arrays: list[Array] = [term.scale, term.largest, total.constant]
    if result.shape[-1:] != shape[-1:] and any(array.size > 1 for array in arrays):
        return None
    if any(math.prod(array.shape[:-1]) > 1 for array in arrays):
        return None
    scale, largest, constant = (x.reshape(x.shape[-1:] if x.size > 1 else ()) for x in arrays)
    term = term.moved(lambda value: tosa.reshape(value, result.shape))
    return Sum(result.shape, (replace(term, scale=scale, largest=largest),), constant)
