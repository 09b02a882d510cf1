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
from ..pt2.model import Specialised
from ..pt2.sizes import Shapes, Sizes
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


class Piece:
    def __init__(
        self, nodes: Sequence[FxNode], outputs: Sequence[FxNode], catalog: Catalog
    ) -> None:
        """Raises Unsupported for a value that no program can hold."""
        own = set(nodes)
        read = (each for node in nodes for each in node.all_input_nodes if each not in own)
        self.inputs: list[FxNode] = list(dict.fromkeys(read))
        self.nodes, self.outputs, self.catalog = nodes, outputs, catalog
        self.graph = exported(self.inputs, nodes, outputs)
        values = {node.name: node.meta.get("val") for node in self.inputs}
        sized = torch.Tensor | torch.SymInt
        forms = {name: form_of(x) for name, x in values.items() if isinstance(x, sized)}
        # Of the inputs with dynamic dims. Dynamo guards the others' shapes.
        self.sizes = Sizes({n: form for n, form in forms.items() if form.shape != form.traced}, [])

    def traced_program(self) -> Graph:
        """For the inputs that it was traced with. Raises Unsupported or OpError."""
        fakes = {node.name: node.meta.get("val") for node in self.inputs}
        orders = {n.name: _traced(fakes[n.name]).order for n in self.inputs if is_tensor(n)}
        numbers = {name: example_of(x) for name, x in fakes.items() if name not in orders}
        return Variant(self, orders, numbers, {}).program(self.sizes.traced).program


@dataclass(frozen=True)
class Variant:
    """A piece for all that is fixed besides its shapes. Its programs take and give each tensor with
    the dims in the order that they have in memory, so a transposed one needs no copy."""

    piece: Piece
    orders: Mapping[str, Sequence[int]]  # of each tensor's dims
    numbers: Mapping[str, Any]  # the inputs that are neither tensors nor symbolic integers
    constants: Mapping[str, Array]

    @property
    def sizes(self) -> Sizes:
        return self.piece.sizes

    def program(self, shapes: Shapes) -> Specialised:
        """It takes the tensors that are not constants. `returned` has each result's shape and then
        its strides, as PyTorch expects them. Raises Unsupported or OpError."""
        piece, symbols = self.piece, self.sizes.symbols(shapes)
        stored = {
            name: self._tensor(name, shapes.get(name) or piece.graph.forms[name].shape)
            for name in self.orders
        }
        integers = {name: shape[0] for name, shape in shapes.items() if name not in stored}
        values = {**self.numbers, **integers, **stored}
        translation = Translation(piece.graph, piece.catalog, values, {}, symbols, 0)

        def turned(tensor: Tensor, dims: Sequence[int]) -> Any:
            is_same = [*dims] == sorted(dims)
            return tensor if is_same else translation.call("permute_copy", tensor, dims)

        for name, order in self.orders.items():
            values[name] = turned(stored[name], [order.index(dim) for dim in range(len(order))])
        translation.run()
        for gap in translation.gaps:
            raise Unsupported(f"{gap.op}: {gap.why}")
        outputs, layouts = [], list[int]()
        for node, ref in zip(piece.outputs, piece.graph.outputs, strict=True):
            if is_tensor(node):
                if not isinstance(made := values.get(ref.name), Tensor):
                    raise Unsupported(f"{node.name} is no plain tensor here")
                order = _traced(node.meta["val"]).order
                layouts += [
                    *made.shape,
                    *_strides(piece.graph.forms[ref.name], made, order, symbols),
                ]
                outputs.append(turned(made, order))
        program = Graph(
            "torch.compile",
            tuple(tensor for name, tensor in stored.items() if name not in self.constants),
            tuple(translation.steps),
            tuple(outputs),
            {stored[name]: array for name, array in self.constants.items()},
        )
        return Specialised(program, program, {}, tuple(layouts), (), (), {})

    def _tensor(self, name: str, shape: Sequence[Any]) -> Tensor:
        stored = [shape[dim] for dim in self.orders[name]]
        tensor = Tensor.dense(stored, self.piece.graph.forms[name].dtype)
        tensor.name = name
        return tensor


def is_dense(fake: Any) -> bool:
    """Whether a program's result could stand for this one."""
    return example_of(fake.storage_offset()) == 0 and _traced(fake).is_dense


def _traced(fake: Any) -> Strided:
    return Strided([*map(example_of, fake.shape)], [*map(example_of, fake.stride())])


def _strides(form: Form, made: Tensor, order: list[int], symbols: Mapping[str, int]) -> list[int]:
    """Those that were traced, even for a dim of 1: PyTorch infers a memory format from them."""
    dense = dense_strides(made.shape, order)
    with contextlib.suppress(Unknown):
        dims = zip(made.shape, form.strides, dense, strict=True)
        return [size_of(traced, symbols) if size == 1 else step for size, traced, step in dims]
    return dense
