"""Weights that are tensor subclasses, as torchao's `quantize_` leaves them.

Export traces such a class's methods, so the graph takes the plain tensors out of the weight and
computes on those. Each of them becomes a weight of its own here. No code of the class is needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .archive import Archive
from .graph import ExportedGraph, Form, Ref, typed
from .pickles import NotAllowed, Subclass, unpickle

_TAKES_INNER_TENSOR = "export::access_subclass_inner_tensor"
ADVICE = (
    "call torchao.utils.unwrap_tensor_subclass(model) before exporting it, "
    "or export the model with plain tensors"
)


@dataclass(frozen=True)
class Weight:
    """A parameter, a buffer or a constant."""

    title: str  # its path in the model
    member: str
    form: Form | None  # None if it is pickled
    attributes: tuple[str, ...] = ()  # that lead to it from the subclass in the member

    @property
    def place(self) -> tuple[str, ...]:
        return self.member, *self.attributes


def unwrapped(
    graph: ExportedGraph, weights: Mapping[str, Weight]
) -> tuple[ExportedGraph, dict[str, Weight]]:
    """A subclass stays an input only if the graph also uses it as a whole."""
    weights, nodes, inner = dict(weights), [], []
    opened = set()
    for node in graph.nodes:
        source = node.arguments.get("src_subclass_tensor")
        outer = weights.get(source.name) if isinstance(source, Ref) else None
        if node.op != _TAKES_INNER_TENSOR or outer is None or (outer.form and not outer.attributes):
            nodes.append(node)
            continue
        attribute, name = typed(str, node.arguments["attr"]), typed(str, node.results[0])
        title, path = f"{outer.title}.{attribute[:100]}", (*outer.attributes, attribute)
        weights[name] = Weight(title, outer.member, graph.forms[name], path)
        opened.add(source)
        inner.append(Ref(name))
    if not inner:
        return graph, weights
    graph = replace(graph, nodes=tuple(nodes))
    spent = {ref for ref in opened if isinstance(ref, Ref)} - {*map(Ref, graph.used())}
    inputs = (
        each for each in (*graph.inputs, *inner) if type(each) is not Ref or each not in spent
    )
    kept = {name: weight for name, weight in weights.items() if Ref(name) not in spent}
    return replace(graph, inputs=tuple(inputs)), kept


class Subclasses:
    """The pickled weights of an archive, each read once."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._read: dict[str, Any] = {}

    def find(self, weight: Weight) -> Any:
        """An array, a Subclass, or None if the pickle holds neither there."""
        if (member := weight.member) not in self._read:
            self._read[member] = self._unpickled(member)
        found = self._read[member]
        for attribute in weight.attributes:
            found = found.attributes.get(attribute) if isinstance(found, Subclass) else None
        return found

    def _unpickled(self, member: str) -> Any:
        if not (contents := self._archive.read(member)).startswith(b"PK"):
            return None
        try:
            return unpickle(Archive(f"{self._archive.name}: {member}", contents), True)
        except NotAllowed:
            return None
