"""Translates branches and loops into the blocks of a flow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opforge.core.errors import Unsupported
from opforge.core.flow import Cond, Region, While
from opforge.core.graph import Step
from opforge.core.tensor import Tensor

from .graph import COND, MAP, SAME, SCAN, WHILE_LOOP, ExportedGraph, Node, refs_in
from .items import NeedsData
from .stages import Pieces, Staged, Stop

_Ending = Callable[[Staged], list[Tensor]]


class _Spliced(Exception):
    """A branch has taken the place of its `cond` in the graph."""


class _InnerGap(Exception):
    """A graph inside the node has a gap."""


class FlowTranslation(Staged):
    def advance(self, start: int = 0) -> Stop | None:
        while True:
            try:
                return super().advance(start)
            except _Spliced:
                start = self._turn

    def _translate(self, node: Node) -> str | None:
        try:
            return super()._translate(node)
        except _InnerGap:
            return ""

    def _results(self, node: Node, arguments: dict[str, Any]) -> Any:
        given = [each for each in arguments.values() if each is not None]
        if node.op == COND:
            return self._cond(node, *given)
        if node.op == WHILE_LOOP:
            return self._while(node, *given)
        if node.op == SCAN:
            return self._scan(node, *given)
        if node.op == MAP:
            return self._scan(node, [], *given)
        if node.op == SAME:
            return arguments["values"]
        return super()._results(node, arguments)

    def _cond(self, node: Node, predicate: Any, operands: list[Any]) -> list[Any]:
        if not isinstance(predicate, Tensor):
            self._splice(node, node.bodies[0 if predicate else 1], operands)
            raise _Spliced
        likes = [self._like(name) for name in node.results if name]
        if None in likes and not self.guesses:  # the branches' shapes differ, or depend on data
            raise NeedsData
        results = [like or Tensor.dense([], "bool") for like in likes]
        inner = [self._inner(body, operands) for body in node.bodies]
        ends = (functools.partial(_outputs, likes=results, kept=node.results) for _ in inner)
        regions = self._regions(inner, [(end, results) for end in ends])
        then, otherwise = (self.region_of(*region) for region in regions)
        self.add_block(Cond(_truth(self, predicate), then, otherwise, tuple(results)))
        made = iter(results)
        return [self._typed(name, next(made)) if name else None for name in node.results]

    def _splice(self, node: Node, branch: ExportedGraph, operands: list[Any]) -> None:
        self.values.update(_bound(branch, operands))
        nodes, turn = self.graph.nodes, self._turn
        joint = Node(SAME, {"values": list(branch.outputs)}, node.results, node.module)
        self.graph = replace(
            self.graph, nodes=(*nodes[:turn], *branch.nodes, joint, *nodes[turn + 1 :])
        )
        self._study()

    def _while(self, node: Node, carried: list[Any], others: list[Any]) -> list[Any]:
        initial = [self.as_tensor(each) for each in carried]
        variables, results = _fresh(initial), _fresh(initial)
        for first, *later in zip(carried, variables, results, strict=True):
            if not isinstance(first, Tensor) or first in self._items:
                self._items.update(later)

        def truth(last: Staged) -> list[Tensor]:
            return [_truth(last, last.as_tensor(*last.outputs()))]

        inner = [self._inner(body, [*variables, *others]) for body in node.bodies]
        ends: list[tuple[_Ending, list[Tensor]]] = [
            (truth, [Tensor.dense([], "bool")]),
            (functools.partial(_outputs, likes=variables), variables),
        ]
        test, body = (self.region_of(*region) for region in self._regions(inner, ends))
        self.add_block(While(tuple(variables), tuple(initial), test, body, tuple(results)))
        return results

    def _scan(
        self, node: Node, initial: list[Tensor], sources: list[Tensor], others: list[Any]
    ) -> list[Any]:
        """A loop over the rows of `sources`. Each turn writes one row of each stacked result."""
        wholes = [self._like(name or "") for name in node.results[len(initial) :]]
        if None in wholes:
            raise Unsupported("the shape of its results depends on data")
        stacks = [self.call("zeros", t.shape, dtype=t.dtype) for t in wholes if t]
        first = self.call("zeros", [1], dtype="int64")
        turn, *variables = _fresh([first, *initial])
        likes = [*variables, *(Tensor.dense(t.shape[1:], t.dtype) for t in stacks)]

        start = len(self.steps)
        goes_on = _truth(self, self.call("lt.Scalar", turn, sources[0].shape[0]))
        testing = self._taken_since(start)
        picked = (self.call("index_select", source, 0, turn) for source in sources)
        rows = [self.call("squeeze_copy.dim", row, 0) for row in picked]
        before = self._taken_since(start)
        inner = self._inner(node.bodies[0], [*variables, *rows, *others])
        ((pieces, made),) = self._regions(
            [inner], [(functools.partial(_outputs, likes=likes), likes)]
        )
        for stack, row in zip(stacks, made[len(initial) :], strict=True):
            self.call("index_put_", stack, [turn], row)
        following = [self.call("add.Scalar", turn, 1), *made[: len(initial)]]
        body: Region = self.region_of([before, *pieces, self._taken_since(start)], following)

        results = _fresh([first, *initial])
        test = self.region_of([testing], [goes_on])
        self.add_block(While((turn, *variables), (first, *initial), test, body, tuple(results)))
        return [*results[1:], *stacks]

    def _taken_since(self, start: int) -> list[Step]:
        taken, self.steps[start:] = self.steps[start:], []
        self.elsewhere += taken
        return taken

    def _inner(self, body: ExportedGraph, operands: Sequence[Any]) -> FlowTranslation:
        inner = self.branched(_bound(body, operands))
        inner.graph, inner._changing, inner._changing_names = body, set(), ()
        inner._study()
        return inner

    def _regions(
        self, inner: Sequence[FlowTranslation], ends: Sequence[tuple[_Ending, list[Tensor]]]
    ) -> list[tuple[Pieces, list[Tensor]]]:
        """Each ending makes its graph's outputs, which are like the tensors beside it."""
        stops = [each.advance() for each in inner]
        for each in inner:
            self.gaps += each.gaps
            self.elsewhere += [*each.steps, *each.elsewhere]
        self._knows_data |= self.guesses
        if any(each.gaps for each in inner) or self.guesses:
            raise _InnerGap
        self.is_staged |= any(stops) or any(each.is_staged for each in inner)
        return [
            each.ended(stop, end, _fresh(likes))
            for each, stop, (end, likes) in zip(inner, stops, ends, strict=True)
        ]

    def _like(self, name: str) -> Tensor | None:
        return self._recorded(name) if name in self.graph.forms else Tensor.dense([], "int64")

    def _typed(self, name: str, result: Tensor) -> Tensor:
        if name not in self.graph.forms:
            self._items.add(result)
        return result


def _bound(body: ExportedGraph, operands: Sequence[Any]) -> dict[str, Any]:
    pairs = zip(body.inputs, operands, strict=True)
    return {ref.name: operand for given, operand in pairs for ref in refs_in(given)}


def _fresh(likes: Sequence[Tensor]) -> list[Tensor]:
    made = [Tensor.dense(like.shape, like.dtype) for like in likes]
    for tensor, like in zip(made, likes, strict=True):
        tensor.name = like.name
    return made


def _truth(translation: Staged, tensor: Tensor) -> Any:
    if tensor.dtype != "bool":
        tensor = translation.call("ne.Scalar", tensor, 0)
    return translation.call("view_copy", tensor, []) if tensor.rank else tensor


def _outputs(
    last: Staged, likes: Sequence[Tensor], kept: Sequence[str | None] | None = None
) -> list[Tensor]:
    """Those at the places where `kept` has a name."""
    given = last.outputs()
    given = [each for each, name in zip(given, kept or ["_"] * len(given), strict=True) if name]
    made = [last.as_tensor(each) for each in given]
    for tensor, like in zip(made, likes, strict=True):
        if str(tensor) != str(like):
            raise Unsupported(f"a graph inside it gives {tensor}, but must give {like}")
    return made
