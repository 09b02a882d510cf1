"""Strided reads and writes, as ops on whole values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opforge.core import dtypes
from opforge.core.tensor import Tensor

from ..ir.builder import Builder
from ..ir.value import Shape, Value
from .boxes import Box, assembled
from .gather import take_along
from .virtual_tensors import made_up, offsets


def held_as(tensor: Tensor) -> tuple[Shape, str]:
    """The shape and dtype of a tensor's value. A complex number is a last dim of its two parts."""
    if tensor.dtype in dtypes.COMPLEX:
        return (*tensor.shape, 2), dtypes.PART_OF[tensor.dtype]
    return tuple(tensor.shape), tensor.dtype


def zeros(builder: Builder, tensor: Tensor) -> Value:
    shape, dtype = held_as(tensor)
    return builder.constant(0, dtype, shape)


class Views:
    """One step's access to the program's values. Writes stay here until `finish`."""

    def __init__(self, builder: Builder, values: dict[Tensor, Value]) -> None:
        self._builder = builder
        self._before = values
        self._written: dict[Tensor, Value] = {}
        # Boxes written into one tensor, which are put together when all are known.
        self._target: Tensor | None = None
        self._boxes: list[Box] = []

    def read(self, tensor: Tensor) -> Value:
        """An argument reads as it was before the step, even if the step also writes it."""
        return self._builder.broadcast(self.read_compact(tensor), held_as(tensor)[0])

    def read_compact(self, tensor: Tensor) -> Value:
        """A value that only broadcasts to the tensor's shape."""
        if tensor.is_positions:
            return made_up(self._builder, tensor)
        if tensor.view is not None and tensor.view.kind == "expand":
            return self.read_compact(tensor.view.base)
        if tensor.root in self._before:
            return self._viewed(tensor, self._before[tensor.root])
        return self._current(tensor)

    def write(self, tensor: Tensor, value: Value) -> None:
        builder, view = self._builder, tensor.view
        if tensor.numel == 0:
            return
        shape, dtype = held_as(tensor)
        value = builder.broadcast(builder.convert(value, dtype), shape)
        if view is None:
            self._flush()
            self._written[tensor] = value
        elif view.kind in ("reshape", "parts"):
            self.write(view.base, builder.reshape(value, held_as(view.base)[0]))
        elif view.kind == "permute":
            back = sorted(range(tensor.rank), key=view.args.__getitem__)
            self.write(
                view.base, builder.transpose(value, [*back, *range(tensor.rank, value.rank)])
            )
        elif view.kind == "flip":
            self.write(view.base, builder.reverse(value, view.args))
        else:
            self._write_box(tensor, value)

    def finish(self) -> dict[Tensor, Value]:
        self._flush()
        return self._written

    def _write_box(self, tensor: Tensor, value: Value) -> None:
        starts, steps = [0] * value.rank, [1] * value.rank
        assert tensor.view is not None and tensor.view.kind == "slice"
        while tensor.view is not None and tensor.view.kind == "slice":
            dim, start, _, step = tensor.view.args
            starts[dim] = start + starts[dim] * step
            steps[dim] *= step if value.shape[dim] > 1 else 1
            tensor = tensor.view.base
        if self._target is not tensor:
            self._flush()
        self._target = tensor
        self._boxes.append(Box(value, tuple(starts), tuple(steps)))

    def _flush(self) -> None:
        # Writing the target leaves another box when it is a view of a slice.
        while self._target is not None:
            target, boxes = self._target, self._boxes
            self._target, self._boxes = None, []
            self.write(target, assembled(self._current(target), boxes))

    def _current(self, tensor: Tensor) -> Value:
        builder, root = self._builder, tensor.root
        if root.number is not None:
            return self._viewed(tensor, builder.known(np.array(root.number), ()))
        if self._target is not None and self._target.root is root:
            self._flush()
        value = self._written.get(root) or self._before.get(root)
        return self._viewed(tensor, value or zeros(builder, root))

    def _viewed(self, tensor: Tensor, root: Value) -> Value:
        builder, view = self._builder, tensor.view
        if view is None:
            return root
        base, shape = self._viewed(view.base, root), held_as(tensor)[0]
        match view.kind:
            case "reshape" | "flat" | "parts":
                return builder.reshape(base, shape)
            case "permute":
                return builder.transpose(base, [*view.args, *range(tensor.rank, base.rank)])
            case "flip":
                return builder.reverse(base, view.args)
            case "expand":
                return builder.broadcast(base, shape)
            case "strided":
                return _strided(base, shape, view.args[0], view.args[1:])
        return builder.slice(base, *view.args)


def _strided(line: Value, shape: Shape, offset: int, strides: Sequence[int]) -> Value:
    """Slices where each dim's elements lie between two of the next wider dim's; else a gather."""
    builder = line.builder
    if 0 in shape:
        return builder.constant(0, line.dtype, shape)
    sizes = tuple(n if stride else 1 for n, stride in zip(shape, strides, strict=True))
    dims = sorted((d for d, n in enumerate(sizes) if n > 1), key=lambda d: -strides[d])
    spans = [1 + sum((sizes[d] - 1) * strides[d] for d in dims[i:]) for i in range(len(dims) + 1)]
    if any(strides[d] < span for d, span in zip(dims, spans[1:], strict=True)):
        index = builder.reshape(offsets(builder, sizes, strides) + offset, [math.prod(sizes)])
        return builder.broadcast(builder.reshape(take_along(line, 0, index), sizes), shape)
    value = line
    for axis, d in enumerate(dims[:-1]):
        length = sizes[d] * strides[d]
        value = builder.pad(value, axis, -offset, offset + length - value.shape[axis])
        value, offset = builder.reshape(value, (*value.shape[:axis], sizes[d], strides[d])), 0
    count, step = (sizes[dims[-1]], strides[dims[-1]]) if dims else (1, 1)
    value = builder.slice(value, value.rank - 1, offset, count, step)
    if dims:
        value = builder.transpose(value, [dims.index(d) for d in sorted(dims)])
    return builder.broadcast(builder.reshape(value, sizes), shape)
