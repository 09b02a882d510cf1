"""A model's graph, as a list of nodes. Only control flow nests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from .archive import Damage
from .arithmetic import Size

_T = TypeVar("_T")
FUNCTIONALISED = "higher_order::auto_functionalized_v2"
COND, WHILE_LOOP, SCAN, MAP = CONTROL = tuple(
    f"higher_order::{name}" for name in ("cond", "while_loop", "scan", "map_impl")
)
SAME = "opforge_model::same"  # its results are its `values`


@dataclass(frozen=True)
class Ref:
    """A value of the graph: a tensor, or a number that is computed."""

    name: str


@dataclass(frozen=True)
class Word:
    """One of PyTorch's named constants, such as `float32` or `channels_last`."""

    name: str


@dataclass(frozen=True)
class Form:
    """A tensor as PyTorch laid it out when it traced the model."""

    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    traced: tuple[int | None, ...]  # the example's shape
    is_sparse: bool = False
    device: str = field(default="cpu", compare=False)


@dataclass(frozen=True)
class Node:
    op: str  # "aten::add.Tensor", or a Python function such as "_operator.mul"
    arguments: Mapping[str, Any]
    results: tuple[str | None, ...]
    module: str = ""
    # Arguments that the op would write. It is given copies, which are the node's last results.
    copied: tuple[str, ...] = ()
    autocast: bool | None = None  # whether it is on, inside the model's own `torch.autocast`
    operands_as: str | None = None  # the dtype that its float operands are to be converted to
    bodies: tuple[ExportedGraph, ...] = ()  # of control flow; their arguments here are None
    origin: str = ""  # the function that the model's code called, if the file says

    @property
    def called(self) -> str:
        """The op, or the one that it wraps."""
        return str(self.arguments.get("0")) if self.op == FUNCTIONALISED else self.op

    @property
    def title(self) -> str:
        return title_of(self.called, self.origin)

    def reads(self) -> list[str]:
        return [ref.name for ref in refs_in(list(self.arguments.values()))]


@dataclass(frozen=True)
class ExportedGraph:
    inputs: tuple[Any, ...]  # each a Ref, or the constant for which the model was traced
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    forms: Mapping[str, Form]  # of every tensor, in the graphs inside and around it too

    @cached_property
    def all_nodes(self) -> list[Node]:
        """With those of the graphs inside it."""
        return [
            each
            for node in self.nodes
            for each in (node, *(inner for body in node.bodies for inner in body.all_nodes))
        ]

    def changed(self, change: Callable[[Node], Node]) -> ExportedGraph:
        """With each node changed, at any depth."""

        def whole(node: Node) -> Node:
            bodies = tuple(body.changed(change) for body in node.bodies)
            return replace(node, bodies=bodies) if bodies else change(node)

        return replace(self, nodes=tuple(map(whole, self.nodes)))

    def used(self) -> set[str]:
        """The values that a node reads, or that are outputs, at any depth."""
        graphs = (self, *(body for node in self.all_nodes for body in node.bodies))
        outputs = (ref.name for graph in graphs for ref in refs_in(list(graph.outputs)))
        return {*outputs, *(name for node in self.all_nodes for name in node.reads())}

    def default_dtype_in(self, node: Node) -> str | None:
        """PyTorch's default float dtype at export, if this node shows it: it makes floats, and
        no argument says which."""
        made = self.forms.get(next(iter(node.results), None) or "")
        if made is None or "float" not in made.dtype or not node.op.startswith("aten::"):
            return None
        named = [each.name for each in node.arguments.values() if isinstance(each, Word)]
        named += [self.forms[name].dtype for name in node.reads() if name in self.forms]
        return None if any("float" in name or "complex" in name for name in named) else made.dtype


def title_of(op: str, origin: str) -> str:
    """An op, after the function that it comes from if that has another name."""
    stem = op.rpartition("::")[2].partition(".")[0].removesuffix("_copy")
    return f"{origin}, by way of {op}" if origin.strip("_") not in ("", stem.strip("_")) else op


def refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from refs_in(item)


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each Ref and Word changed."""
    if isinstance(value, list):
        return [substituted(item, change) for item in value]
    return change(value) if isinstance(value, Ref | Word) else value


def typed(kind: type[_T], value: Any) -> _T:
    if type(value) is not kind:
        raise Damage(f"it has a {type(value).__name__} where a {kind.__name__} belongs")
    return value
