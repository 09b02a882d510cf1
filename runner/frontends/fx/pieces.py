"""Some nodes of an FX graph as a source of programs, one for each layout of their inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.graph import Graph
from opforge.core.tensor import Tensor, dense_strides

from ..pt2.arithmetic import Unknown, size_of
from ..pt2.graph import Form
from ..pt2.sizes import Sizes
from ..pt2.torch_calls import torch
from ..pt2.translation import Translation
from .nodes import FxNode, example_of, exported, form_of, is_tensor

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog


class Strided(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]

    @property
    def order(self) -> list[int]:
        """The dims, from outermost to innermost. A tensor with repeats counts as row-major."""
        dims = [dim for dim, size in enumerate(self.shape) if size != 1]
        if all(self.strides[dim] for dim in dims):
            moved = iter(sorted(dims, key=lambda dim: -self.strides[dim]))
            return [dim if size == 1 else next(moved) for dim, size in enumerate(self.shape)]
        return list(range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        dims = zip(self.shape, self.strides, dense_strides(self.shape, self.order), strict=True)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in dims)

    @property
    def in_order(self) -> Strided:
        order = self.order
        return Strided([self.shape[d] for d in order], [self.strides[d] for d in order])


@dataclass(frozen=True)
class Specialised:
    """The program takes and gives each tensor with its dims in the order that they have in memory,
    so that a transposed or channels-last one needs no copy."""

    program: Graph
    taken: tuple[int, ...]  # for each of its inputs, the position among the piece's
    results: tuple[Strided, ...]  # as PyTorch expects them


class Piece:
    def __init__(
        self, nodes: Sequence[FxNode], outputs: Sequence[FxNode], catalog: Catalog
    ) -> None:
        """Raises Unsupported for a value that no program can hold."""
        own = set(nodes)
        read = (each for node in nodes for each in node.all_input_nodes if each not in own)
        self.inputs: list[FxNode] = list(dict.fromkeys(read))
        self.nodes, self.outputs, self._catalog = nodes, outputs, catalog
        self._graph = exported(self.inputs, nodes, outputs)
        values = {node.name: node.meta.get("val") for node in self.inputs}
        sized = torch.Tensor | torch.SymInt
        self._sizes = Sizes({n: form_of(x) for n, x in values.items() if isinstance(x, sized)}, [])

    def examples(self) -> list[Any]:
        """The inputs that it was traced with, as `specialised` takes them."""
        return [
            _traced(node.meta["val"]) if is_tensor(node) else example_of(node.meta.get("val"))
            for node in self.inputs
        ]

    def specialised(self, given: Sequence[Any], constants: Mapping[int, Array]) -> Specialised:
        """`given` has a Strided or a number for each input. `constants` has the values of some,
        by position and with their dims in memory order. Raises Unsupported or OpError."""
        named = {node.name: each for node, each in zip(self.inputs, given, strict=True)}
        shapes = {name: getattr(named[name], "shape", [named[name]]) for name in self._sizes.forms}
        symbols = self._sizes.symbols(shapes)
        values = {name: self._value(name, each) for name, each in named.items()}
        translation = Translation(self._graph, self._catalog, values, {}, symbols, 0)
        stored: dict[int, Tensor] = {}
        for place, (name, each) in enumerate(named.items()):
            if isinstance(each, Strided):
                stored[place], order = values[name], each.order
                if order != sorted(order):
                    stored[place] = self._value(name, each.in_order)
                    back = [order.index(dim) for dim in range(len(order))]
                    values[name] = translation.call("permute_copy", stored[place], back)
        translation.run()
        for gap in translation.gaps:
            raise Unsupported(f"{gap.op}: {gap.why}")
        outputs, results = [], []
        for node, ref in zip(self.outputs, self._graph.outputs, strict=True):
            if isinstance(made := values.get(ref.name), Tensor) and is_tensor(node):
                results.append(_expected(node, self._graph.forms[ref.name], made.shape, symbols))
                order = results[-1].order
                is_turned = order != sorted(order)
                outputs.append(translation.call("permute_copy", made, order) if is_turned else made)
        taken = tuple(place for place in stored if place not in constants)
        program = Graph(
            "torch.compile",
            tuple(stored[place] for place in taken),
            tuple(translation.steps),
            tuple(outputs),
            {stored[place]: array for place, array in constants.items()},
        )
        return Specialised(program, taken, tuple(results))

    def _value(self, name: str, given: Any) -> Any:
        if not isinstance(given, Strided):
            return given
        tensor = Tensor.dense(list(given.shape), self._graph.forms[name].dtype)
        tensor.name = name
        return tensor


def is_dense(fake: Any) -> bool:
    """Whether a program's result could stand for this one."""
    return example_of(fake.storage_offset()) == 0 and _traced(fake).is_dense


def _traced(fake: Any) -> Strided:
    return Strided([*map(example_of, fake.shape)], [*map(example_of, fake.stride())])


def _expected(node: FxNode, form: Form, shape: list[int], symbols: Mapping[str, int]) -> Strided:
    """Later views depend on the strides that were traced."""
    with contextlib.suppress(Unknown):
        if (exact := Strided(shape, [size_of(step, symbols) for step in form.strides])).is_dense:
            return exact
    return Strided(shape, dense_strides(shape, _traced(node.meta["val"]).order))
