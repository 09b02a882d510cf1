"""A translation that stops where a shape depends on data, and goes on once that is known.

What follows a stop is translated for each set of sizes that it meets. Its key names only the values
that are still needed, so a size that is no longer in use does not multiply the later stages.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from opforge.core.arrays import Array
from opforge.core.errors import OpError
from opforge.core.flow import Block, Flow, Region, Rest, region_of
from opforge.core.graph import Step
from opforge.core.sizes import is_symbolic
from opforge.core.system.collector import collector_paused
from opforge.core.system.kept import Kept
from opforge.core.tensor import Tensor

from .arithmetic import NUMBER_OPS, Expression, calculate
from .graph import COND, CONTROL, SAME, ExportedGraph, Node, substituted
from .items import NeedsData
from .translation import Translation

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog

Pieces = list[list[Step] | Block]
_SHIFTS = ("_operator.add", "_operator.sub")
_GUESS = 2  # for a size or a number from data; the least that neither broadcasts nor is empty


class Stop(NamedTuple):
    node: Node
    call: Step | None  # None if it needs the values of its items


class Staged(Translation):
    """With `guesses` it never stops. Its steps then cannot be run, but show every op and gap."""

    def __init__(
        self,
        graph: ExportedGraph,
        catalog: Catalog,
        values: dict[str, Any],
        weights: Mapping[Tensor, Array],
        symbols: Mapping[str, int],
        seed: int,
        changing: Collection[str],
        *,
        name: str,
        kept: Kept,
        guesses: bool = False,
    ) -> None:
        if guesses:
            symbols = collections.defaultdict(lambda: _GUESS, symbols)
        super().__init__(graph, catalog, values, weights, symbols, seed, changing)
        self._known |= {*CONTROL, SAME}
        self.guesses = guesses
        self.is_staged = False  # whether a graph inside it has stopped
        self.cuts: list[tuple[int, Block]] = []  # each block, after so many of the steps
        self.elsewhere: list[Step] = []  # the steps inside those blocks
        self._name, self._kept, self._changing_names = name, kept, tuple(changing)
        self._given_symbols = symbols
        self._knows_data = False  # whether a size may be from data, or guessed
        self._answers: list[list[Tensor]] = []  # to the current node's calls whose shapes read data
        self._answered = 0

    def advance(self, start: int = 0) -> Stop | None:
        """Translates the nodes from there on, up to the first that needs data."""
        try:
            self.run(start)
        except NeedsData as need:
            return Stop(self.graph.nodes[self._turn], need.call)
        return None

    def ended(
        self, stop: Stop | None, end: Callable[[Staged], list[Tensor]], results: list[Tensor]
    ) -> tuple[Pieces, list[Tensor]]:
        """All that it has made, and its outputs. `end` makes those in the last stage, and after a
        stop `results` stand for them."""
        if stop:
            self.add_block(self._rest(stop, end, results))
        outputs = results if stop else end(self)
        return self.pieces(), outputs

    def pieces(self) -> Pieces:
        pieces, start = Pieces(), 0
        for count, block in self.cuts:
            pieces += [self.steps[start:count], block]
            start = count
        return [*pieces, self.steps[start:]]

    def region_of(self, pieces: Pieces, outputs: Sequence[Tensor]) -> Region:
        return region_of(self._name, pieces, outputs, self._weights)

    def flow_of(self, inputs: Sequence[Tensor], body: Region) -> Flow:
        constants = {t: self._weights[t] for t in body.captured() if t in self._weights}
        return Flow(self._name, tuple(inputs), body, constants, frozenset(self._changing))

    def add_block(self, block: Block) -> None:
        self.cuts.append((len(self.steps), block))

    def outputs(self) -> list[Any]:
        return [substituted(each, self._value) for each in self.graph.outputs]

    def as_tensor(self, value: Any) -> Tensor:
        """A number becomes 0-d, and of the dtype that Python has for it."""
        if not isinstance(value, Tensor):
            dtype = {bool: "bool", float: "float64"}.get(type(value), "int64")
            value = self.call("scalar_tensor", value, dtype=dtype)
        elif value in self._items and value.dtype == "int32":
            value = self.call("_to_copy", value, dtype="int64")
        tensor: Tensor = value
        return tensor

    def branched(self, values: dict[str, Any]) -> Self:
        """One like this, with other values and nothing made yet."""
        other = copy.copy(self)
        other.values, other._bases, other._symbols = values, {}, copy.copy(self._symbols)
        other.steps, other.gaps, other.cuts, other.elsewhere, other._answers = [], [], [], [], []
        other.is_staged = False
        return other

    # What the translation does otherwise

    def _translate(self, node: Node) -> str | None:
        why = super()._translate(node)
        self._answers = []
        if not self._knows_data:
            return why
        if why is None:
            self._learn_symbols(node.results)
        return "" if why and self.guesses and node.op in self._known else why

    def _results(self, node: Node, arguments: dict[str, Any]) -> Any:
        self._answered = 0
        return super()._results(node, arguments)

    def _assert(self, op: str, arguments: Mapping[str, Any]) -> None:
        is_on_data = any(isinstance(each, Tensor) for each in arguments.values())
        if is_on_data or not (self.guesses and self._knows_data):
            super()._assert(op, arguments)

    def _sized_by_data(self, call: Step) -> list[Tensor]:
        if self._answered == len(self._answers):
            raise NeedsData(call)
        self._answered += 1
        return self._answers[self._answered - 1]

    def _without_data(self, node: Node, need: NeedsData) -> str | None:
        if not self._is_live(node):
            return ""
        if not self.guesses:
            raise need
        self._knows_data = True
        if need.call:
            self.steps.append(need.call)
            self._assume_results(node)
            return None
        self.values.update({name: self._guessed(name) for name in self._wanted(node)})
        return self._translate(node)

    def _wanted(self, node: Node) -> list[str]:
        """The values that it needs as numbers."""
        return node.reads()[:1] if node.op == COND else self._items_of(node)

    def _guessed(self, name: str) -> Any:
        maker = next((node for node in self.graph.nodes if name in node.results), None)
        if not isinstance(value := self.values[name], Tensor):
            return value
        if maker is None or maker.op not in NUMBER_OPS:
            return _GUESS
        operands = substituted([*maker.arguments.values()], lambda ref: self._guessed(ref.name))
        try:
            return calculate(maker.op, *operands)
        except (ArithmeticError, ValueError):
            return _GUESS

    def _learn_symbols(self, names: Collection[str | None]) -> None:
        """Of the sizes from data that these values show."""
        found = {}
        for name in filter(None, names):
            form, value = self.graph.forms.get(name), self.values.get(name)
            if form and isinstance(value, Tensor):
                for size, actual in zip(form.shape, value.shape, strict=False):
                    if isinstance(size, Expression) and isinstance(size.term, str):
                        found[size.term] = actual
        if found and not self.guesses:
            self._symbols = found | dict(self._symbols)

    # Stopping, and going on

    def _rest(
        self, stop: Stop, end: Callable[[Staged], list[Tensor]], results: list[Tensor]
    ) -> Rest:
        wanted = [] if stop.call else self._with_shifted(self._wanted(stop.node))
        numbers = tuple(self.values[name] for name in wanted)
        live = {name: self.values[name] for name in self._live_names(wanted)}
        places: dict[Tensor, int] = {}

        def placed(tensor: Tensor) -> object:
            if tensor in self._weights:
                return tensor.name
            roles = tensor in self._items, tensor in self._changing
            return places.setdefault(tensor, len(places)), tensor.dtype, _plain(tensor.shape), roles

        signature = repr((_mapped(live, placed), _mapped(self._answers, placed), wanted))
        symbols = repr(_mapped(dict(self._given_symbols), placed))
        _mapped([stop.call and stop.call.arguments, results], lambda tensor: _plain(tensor.shape))
        where = f" in {stop.node.module}" if stop.node.module else ""
        needs = "gives a shape that depends on data" if stop.call else "takes a number from data"
        return Rest(
            f"{stop.node.title}{where} {needs}",
            numbers,
            stop.call,
            tuple(places),
            tuple(results),
            functools.partial(self._resumed, live, wanted, list(places), end, results),
            (id(stop.node), id(self.graph.outputs), symbols, signature),
            self._kept,
        )

    def _with_shifted(self, names: Sequence[str]) -> list[str]:
        """And the items still in use that differ from one of them by a constant, such as a position
        and the length up to it. They would only cause further stops."""
        roots: dict[str, str] = {}
        for node in self.graph.nodes[: self._turn]:
            if node.op in _SHIFTS and (made := node.results[0]) and len(node.reads()) == 1:
                roots[made] = roots.get(node.reads()[0], node.reads()[0])
        wanted = {roots.get(name, name) for name in names}
        items = (name for name in self._live_names(()) if name not in self.graph.forms)
        shifted = [name for name in items if roots.get(name, name) in wanted]
        return [
            *dict.fromkeys([*names, *(n for n in shifted if isinstance(self.values[n], Tensor))])
        ]

    def _live_names(self, wanted: Sequence[str]) -> list[str]:
        live = {*self._returned, *self._changing_names}
        made = (name for name in self.values if name in self._needed)  # a dead node has no steps
        live.update(name for name in made if self._last_reads.get(name, -1) >= self._turn)
        if any(each.op.startswith("aten::as_strided") for each in self.graph.nodes[self._turn :]):
            live.update([self._bases[name] for name in live if name in self._bases])
        # A predicate that is a tensor becomes a number for its `cond` alone.
        live -= {name for name in wanted if name not in self.graph.forms}
        return sorted(live & self.values.keys())

    @collector_paused()
    def _resumed(
        self,
        live: dict[str, Any],
        wanted: Sequence[str],
        operands: Sequence[Tensor],
        end: Callable[[Staged], list[Tensor]],
        results: list[Tensor],
        numbers: Sequence[bool | int | float],
        made: Sequence[Tensor],
    ) -> Flow:
        stage = self.branched(dict(live))
        stage._bases, stage._symbols = dict(self._bases), self._given_symbols
        stage._items = self._items.intersection(operands)
        stage._changing = self._changing.intersection(operands)
        stage._answers = [*self._answers, list(made)] if made else list(self._answers)
        stage._seeds = random.Random(f"{self._seed} {self.graph.nodes[self._turn].results}")
        stage._knows_data = True
        stage._take(dict(zip(wanted, numbers, strict=True)))
        stage._learn_symbols(live)
        stop = stage.advance(self._turn)
        if gap := next((gap for gap in stage.gaps if gap.why), None):
            where = f" in {gap.module}" if gap.module else ""
            raise OpError(f"with the sizes that these inputs give, {gap.title}{where}: {gap.why}")
        body = stage.region_of(*stage.ended(stop, end, results))
        return stage.flow_of([*operands, *made], body)

    def _take(self, numbers: Mapping[str, Any]) -> None:
        node = self.graph.nodes[self._turn]
        if node.op == COND:
            first = next(iter(node.arguments))
            known = {**node.arguments, first: bool(numbers[node.arguments[first].name])}
            nodes = [*self.graph.nodes]
            nodes[self._turn] = dataclasses.replace(node, arguments=known)
            self.graph = dataclasses.replace(self.graph, nodes=tuple(nodes))
        self.values.update((n, x) for n, x in numbers.items() if n not in self.graph.forms)


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """With each tensor changed, in plain containers."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    if dataclasses.is_dataclass(value):
        return _mapped(vars(value), change)
    return int(value) if is_symbolic(value) else value


def _plain(shape: Sequence[int]) -> list[int]:
    """`int` refuses a symbolic size, which means nothing in a later stage."""
    return list(map(int, shape))
