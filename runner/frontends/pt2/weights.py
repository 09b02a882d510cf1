"""A model's weights as the values of one program."""

from __future__ import annotations

import collections

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.tensor import Tensor

from .exported import Exported
from .graph import Form


class Weights:
    """Tied weights are one value. The arrays here have any strides, and are not yet verified."""

    def __init__(self) -> None:
        self.constants: dict[Tensor, Array] = {}
        self.state: dict[Tensor, Array] = {}  # the buffers that the model changes
        self._homes: dict[Tensor, tuple[Exported, str]] = {}
        self._by_member: dict[tuple[Exported, tuple[str, ...]], dict[Form | None, Tensor]]
        self._by_member = collections.defaultdict(dict)

    def add(self, owner: Exported, name: str, changes: bool) -> Tensor:
        array, weight = owner.array(name), owner.weights[name]
        neighbours = self._by_member[owner, weight.place]
        unsteady = (each for each in neighbours.values() if changes or each in self.state)
        arrays = (self.state.get(each, self.constants.get(each)) for each in unsteady)
        if any(np.shares_memory(array, other) for other in arrays):
            cause = "shares its memory with another weight, and one of them changes"
            advice = "give it a copy of its own, with clone()"
            raise Unsupported(f"{owner.archive.name}: {weight.title} {cause}; {advice}")
        if weight.form not in neighbours:
            tensor = neighbours[weight.form] = Tensor.dense(list(array.shape), array.dtype.name)
            tensor.name = name
            (self.state if changes else self.constants)[tensor] = array
            self._homes[tensor] = owner, name
        return neighbours[weight.form]

    def loaded(self, tensor: Tensor) -> Array:
        owner, name = self._homes[tensor]
        return owner.loaded(name)
