"""What a nest's arrays hold, as its stores replace one value with another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opforge.core import dtypes
from opforge.core.expr import Apply, Expr, Number, parts_of
from opforge.core.integer_bounds import BIT, INT64, Bounds
from opforge.core.nest import TO_BITS, Nest, evaluated_by, stores_of
from opforge.core.tensor import Tensor

from ..ir.builder import aligned
from ..ir.value import Shape, Value
from ..ops.boxes import Box, assembled
from ..ops.views import Views, zeros
from ..steps import StepLowering

# A temporary's name, or the tensor that one or more arrays look into.
Storage = str | Tensor
ROUNDINGS = ("floor", "ceil", "trunc", "round")


def _is_rounding(node: Expr) -> bool:
    return isinstance(node, Apply) and node.name.startswith((*ROUNDINGS, "int", TO_BITS))


class Arrays:
    def __init__(self, step: StepLowering, nest: Nest) -> None:
        self.builder = step.builder
        self.operands = step.plan.operands
        self.compute = str(step.plan.compute)
        self._step, self._arrays = step, nest.by_name
        stores = stores_of((*nest.validation, *nest.statements))
        self._written = {store.target.name for store in stores}
        # Whether the last bit of a real can decide a whole number, as in quantization.
        nodes = (
            part for store in stores for each in evaluated_by(store) for part in parts_of(each)
        )
        self.shows_last_bits = any(map(_is_rounding, nodes))
        self._values: dict[Storage, Value] = {}
        # Boxes written into one array, which are put together when it is next needed.
        self._boxes: dict[Storage, tuple[str, list[Box]]] = {}

    def shape(self, name: str) -> Shape:
        sizes = self._arrays[name].shape
        return tuple(
            int(n.value if isinstance(n, Number) else self.operands[n.name]) for n in sizes
        )

    def is_empty(self, name: str) -> bool:
        """As is an optional tensor that was not given."""
        tensor = self._tensor(name)
        return 0 in self.shape(name) or (tensor is not None and tensor.numel == 0)

    def dtype(self, name: str) -> str:
        if tensor := self._tensor(name):
            return tensor.dtype
        return "int64" if self._arrays[name].is_integer else self.compute

    def bounds(self, name: str) -> Bounds:
        dtype = self.dtype(name)
        if dtype in dtypes.INTEGERS:
            return dtypes.integer_range(dtype)
        return BIT if dtype == "bool" else INT64

    def read(self, name: str) -> Value:
        """A dim along which it is only repeated may have size 1."""
        tensor = self._tensor(name)
        if tensor is None:
            return self._current(name)
        if name in self._written:
            value = Views(self.builder, {tensor.root: self._current(name)}).read(tensor)
        else:
            value = self._step.read_compact(tensor)
        return self.builder.reshape(value, aligned(value.shape, tensor.rank))

    def write(self, name: str, value: Value) -> None:
        if tensor := self._tensor(name):
            views = Views(self.builder, {tensor.root: self._current(name)})
            views.write(tensor, value)
            value = views.finish()[tensor.root]
        self._values[self._storage(name)] = value

    def place(self, name: str, box: Box) -> None:
        storage = self._storage(name)
        if storage not in self._boxes or self._boxes[storage][0] != name:
            self._current(name)
            self._boxes[storage] = name, []
        self._boxes[storage][1].append(box)

    def carried(self, names: Iterable[str]) -> list[str]:
        """One name for each value that a loop must carry, if it writes those arrays."""
        return list({self._storage(n): n for n in names if not self.is_empty(n)}.values())

    def save(self, names: Sequence[str]) -> list[Value]:
        return [self._current(name) for name in names]

    def restore(self, names: Sequence[str], values: Sequence[Value]) -> None:
        self._values.update(zip(map(self._storage, names), values, strict=True))

    def finish(self) -> None:
        for name in self.carried(sorted(self._written)):
            if tensor := self._tensor(name):
                self._step.write(tensor.root, self._current(name))

    def _tensor(self, name: str) -> Tensor | None:
        return None if self._arrays[name].tensor is None else self.operands[name]

    def _storage(self, name: str) -> Storage:
        tensor = self._tensor(name)
        return tensor.root if tensor else name

    def _current(self, name: str) -> Value:
        """Of the array's storage."""
        storage = self._storage(name)
        if storage in self._boxes:
            target, boxes = self._boxes.pop(storage)
            self.write(target, assembled(self.read(target), boxes))
        if storage not in self._values:
            if isinstance(storage, str):
                value = self.builder.constant(0, self.dtype(name), self.shape(name))
            else:
                is_new = storage in self._step.plan.outputs
                value = zeros(self.builder, storage) if is_new else self._step.read(storage)
            self._values[storage] = value
        return self._values[storage]
