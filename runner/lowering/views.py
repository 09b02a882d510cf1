"""Strided reads and writes, as ops on whole values."""

from __future__ import annotations

import numpy as np

from ...generator.tensor import Tensor
from .builder import Builder
from .value import Shape, Value, around, replaced


def placed(base: Value, piece: Value, starts: Shape) -> Value:
    """`base`, with the box that begins at `starts` replaced by `piece`."""
    builder = base.builder
    dim = next((d for d, n in enumerate(piece.shape) if n != base.shape[d]), None)
    if dim is None:
        return piece
    start, count = starts[dim], piece.shape[dim]
    middle = placed(builder.slice(base, dim, start, count), piece, starts)
    after = builder.slice(base, dim, start + count, base.shape[dim] - start - count)
    return builder.concat([builder.slice(base, dim, 0, start), middle, after], dim)


class Views:
    """One step's access to the program's values. Writes stay here until `finish`."""

    def __init__(self, builder: Builder, values: dict[Tensor, Value]) -> None:
        self._builder = builder
        self._before = values
        self._written: dict[Tensor, Value] = {}
        # Slices written one after another along a dim, which will be one concatenation.
        self._run: tuple[Tensor, int] | None = None
        self._pieces: list[tuple[int, Value]] = []

    def read(self, tensor: Tensor) -> Value:
        """An argument reads as it was before the step, even if the step also writes it."""
        if tensor.root in self._before:
            return self._viewed(tensor, self._before[tensor.root])
        return self._current(tensor)

    def write(self, tensor: Tensor, value: Value) -> None:
        builder, view = self._builder, tensor.view
        if tensor.numel == 0:
            return
        value = builder.broadcast(builder.convert(value, tensor.dtype), tensor.shape)
        if view is None:
            self._end_run()
            self._written[tensor] = value
        elif view.kind == "reshape":
            self.write(view.base, builder.reshape(value, view.base.shape))
        elif view.kind == "permute":
            back = sorted(range(tensor.rank), key=view.args.__getitem__)
            self.write(view.base, builder.transpose(value, back))
        else:
            dim, start, _, step = view.args
            if step > 1:
                value = self._interleaved(view.base, dim, start, step, value)
            if self._run != (view.base, dim) or start < self._end_of_run(dim):
                self._end_run()
            self._run = view.base, dim
            self._pieces.append((start, value))

    def finish(self) -> dict[Tensor, Value]:
        self._end_run()
        return self._written

    def _current(self, tensor: Tensor) -> Value:
        builder, root = self._builder, tensor.root
        if root.number is not None:
            return self._viewed(tensor, builder.known(np.array(root.number), ()))
        if root.is_positions and root.numel:
            return self._viewed(tensor, builder.reshape(builder.positions(root.numel), root.shape))
        if self._run and self._run[0].root is root:
            self._end_run()
        value = self._written.get(root) or self._before.get(root)
        return self._viewed(tensor, value or builder.constant(0, root.dtype, tuple(root.shape)))

    def _viewed(self, tensor: Tensor, root: Value) -> Value:
        view = tensor.view
        if view is None:
            return root
        base = self._viewed(view.base, root)
        if view.kind == "reshape":
            return self._builder.reshape(base, tensor.shape)
        if view.kind == "permute":
            return self._builder.transpose(base, view.args)
        return self._builder.slice(base, *view.args)

    def _end_of_run(self, dim: int) -> int:
        start, last = self._pieces[-1]
        return start + last.shape[dim]

    def _end_run(self) -> None:
        # Writing a run into its base starts another when that base is itself a slice.
        while self._run is not None:
            builder, (base, dim), pieces = self._builder, self._run, self._pieces
            self._run, self._pieces = None, []
            old, parts, end = self._current(base), [], 0
            for start, piece in pieces:
                parts += [builder.slice(old, dim, end, start - end), piece]
                end = start + piece.shape[dim]
            parts.append(builder.slice(old, dim, end, base.shape[dim] - end))
            self.write(base, builder.concat(parts, dim))

    def _interleaved(self, base: Tensor, dim: int, start: int, step: int, value: Value) -> Value:
        """The stretch of `base` from the first element written to the last."""
        builder, gaps = self._builder, value.shape[dim] - 1
        old = builder.slice(self._current(base), dim, start, gaps * step)
        old = builder.reshape(old, around(value.shape, dim, gaps, step))
        new = builder.reshape(builder.slice(value, dim, 0, gaps), around(value.shape, dim, gaps, 1))
        woven = builder.concat([new, builder.slice(old, 2, 1, step - 1)], 2)
        woven = builder.reshape(woven, replaced(value.shape, dim, gaps * step))
        return builder.concat([woven, builder.slice(value, dim, gaps, 1)], dim)
