"""Runs a flow on any backend. Its graphs are prepared as programs are, and Python takes the
branches and turns, so a loop that never ends stops on Ctrl-C."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from opforge.core.arrays import Array, flatten, total_bytes
from opforge.core.errors import OpError
from opforge.core.flow import Block, Cond, Flow, Part, Region, Rest, While, reads, regions_of
from opforge.core.graph import Graph, Step, last_uses
from opforge.core.sizes import Symbols, Values, example_of
from opforge.core.system.memory import check_fits
from opforge.core.tensor import Tensor

from .base import Backend, Redrawable

_Values = dict[Tensor, Array]
_BYTES_PER_STEP = 8192  # of the Python objects that a prepared step keeps alive
_MOST_GENERAL = 4  # plans of one stage with symbolic sizes
_SPREAD = 0xD1342543DE82EF95  # keeps the draws of one call's parts from being another call's


class Watcher(Protocol):
    """Is shown the work of a run, and has it done by calling `run`."""

    def part(
        self, graph: Graph, inputs: list[Array], draw: int, run: Callable[[], list[Array]]
    ) -> list[Array]: ...

    def sized(self, call: Step, values: _Values, run: Callable[[], list[Array]]) -> list[Array]:
        """A call whose results' shapes depend on data."""


@dataclass(frozen=True)
class Way:
    """How a flow's parts are prepared."""

    backend: Backend
    is_plain: bool
    is_symbolic: bool  # whether `prepare` takes symbolic sizes
    prepare: Callable[[Graph], Redrawable] = field(compare=False)


class FlowRunner:
    """`run_program` for one flow. Threads may call it at the same time."""

    def __init__(self, flow: Flow, way: Way) -> None:
        self.flow, self.way = flow, way
        blocks = list(flow.body.walk())
        self.parts = {each: way.prepare(each.graph) for each in blocks if isinstance(each, Part)}
        regions = [flow.body, *(region for block in blocks for region in regions_of(block))]
        self.finished = {region: _finished(region) for region in regions}

    def __call__(
        self, inputs: Sequence[Array], *, draw: int = 0, watcher: Watcher | None = None
    ) -> list[Array]:
        return _Run(draw, watcher).flow(self, list(inputs))

    def at(self, values: Values) -> FlowRunner:
        """For those values of its symbolic sizes."""
        fitted = copy.copy(self)
        fitted.parts = {part: cast(Any, run).at(values) for part, run in self.parts.items()}
        return fitted

    def after(self, rest: Rest, numbers: list[Array], made: list[Array]) -> FlowRunner:
        stage = _Stage(self.flow.name, rest, self.way, [array.item() for array in numbers], made)
        runner: FlowRunner = rest.kept.get(stage.key({}), stage.prepared)
        return runner


class _Stage:
    """What follows a `Rest`, for the data of one run."""

    def __init__(
        self, title: str, rest: Rest, way: Way, numbers: list[Any], made: list[Array]
    ) -> None:
        self._title, self._rest, self._way = title, rest, way
        self._dtypes = [array.dtype.name for array in made]
        self._data = [numbers, *(array.shape for array in made)]

    def key(self, dims: Mapping[str, object]) -> tuple[object, ...]:
        return self._rest.key, self._way, repr(self._with(dims)), *self._dtypes

    def prepared(self) -> tuple[FlowRunner, int]:
        """From a plan with symbolic sizes if one can serve. Rules treat 0 and 1 apart."""
        places = ((f"{i}.{j}", n) for i, row in enumerate(self._data) for j, n in enumerate(row))
        dims = {name: n for name, n in places if type(n) is int and n > 1}
        for number in range(_MOST_GENERAL if dims and self._way.is_symbolic else 0):
            key = number, self.key({name: name for name in dims})
            symbols, general = self._rest.kept.get(key, functools.partial(self._general, dims))
            if values := symbols.values(dims):
                if general is None:
                    break
                size = self._require_memory(general.flow, values)
                return general.at(values), size
        try:
            return self._planned({})
        except OpError as error:
            raise OpError(f"{self._title}: {error}") from None

    def _general(self, dims: dict[str, int]) -> tuple[tuple[Symbols, FlowRunner | None], int]:
        symbols = Symbols(dims)
        made = symbols.planned(lambda: self._planned(symbols.dims))
        runner, size = made or (None, _BYTES_PER_STEP)
        return (symbols, runner), size

    def _planned(self, dims: Mapping[str, int]) -> tuple[FlowRunner, int]:
        numbers, *shapes = self._with(dims)
        flow = self._rest.resume(numbers, list(map(Tensor.dense, shapes, self._dtypes)))
        size = self._require_memory(flow, example_of)
        return FlowRunner(flow, self._way), size

    def _with(self, dims: Mapping[str, object]) -> list[list[Any]]:
        rows = enumerate(self._data)
        return [[dims.get(f"{i}.{j}", n) for j, n in enumerate(row)] for i, row in rows]

    def _require_memory(self, flow: Flow, value_of: Callable[[int], int]) -> int:
        """Gives about how many bytes it holds once it is prepared."""
        graphs = flow.body.graphs()
        size = sum(_most_live_bytes(graph, value_of) for graph in graphs)
        check_fits(size, f"{self._rest.cause}, and what follows")
        return size + _BYTES_PER_STEP * (1 + sum(len(graph.steps) for graph in graphs))


class _Run:
    def __init__(self, draw: int, watcher: Watcher | None) -> None:
        # Each turn of a loop has random numbers of its own.
        self._draws = (number % 2**64 for number in itertools.count(draw * _SPREAD))
        self._watcher = watcher

    def flow(self, runner: FlowRunner, inputs: list[Array]) -> list[Array]:
        """A model may have hundreds of stages, so this goes from one to the next in a loop."""
        while True:
            flow = runner.flow
            values = {**flow.constants, **dict(zip(flow.inputs, inputs, strict=True))}
            last = flow.body.blocks[-1] if flow.body.blocks else None
            if not isinstance(last, Rest) or last.results != flow.outputs:
                return self._region(runner, flow.body, values)
            self._blocks(runner, flow.body, values, len(flow.body.blocks) - 1)
            runner, inputs = self._next_stage(runner, last, values)

    def _region(self, runner: FlowRunner, region: Region, outer: _Values) -> list[Array]:
        values = dict(outer)
        self._blocks(runner, region, values, len(region.blocks))
        taken, outputs = set[Tensor](), []
        for tensor in region.outputs:
            is_shared = tensor in outer or tensor in taken
            outputs.append(values[tensor].copy() if is_shared else values[tensor])
            taken.add(tensor)
        return outputs

    def _blocks(self, runner: FlowRunner, region: Region, values: _Values, count: int) -> None:
        for block, finished in zip(region.blocks[:count], runner.finished[region], strict=False):
            values.update(zip(block.results, self._block(runner, block, values), strict=True))
            for tensor in finished:
                del values[tensor]

    def _block(self, runner: FlowRunner, block: Block, values: _Values) -> list[Array]:
        if isinstance(block, Part):
            inputs, draw = [values[tensor] for tensor in block.graph.inputs], next(self._draws)
            if self._watcher is None:
                return runner.parts[block](inputs, draw=draw)
            run = functools.partial(runner.parts[block], inputs, draw=draw)
            return self._watcher.part(block.graph, inputs, draw, run)
        if isinstance(block, Cond):
            taken = block.then if values[block.predicate] else block.otherwise
            return self._region(runner, taken, values)
        if isinstance(block, While):
            return self._loop(runner, block, dict(values))
        return self.flow(*self._next_stage(runner, block, values))

    def _loop(self, runner: FlowRunner, loop: While, values: _Values) -> list[Array]:
        current = [values[tensor].copy() for tensor in loop.initial]
        while True:
            values.update(zip(loop.variables, current, strict=True))
            if not self._region(runner, loop.test, values)[0]:
                return current
            current = self._region(runner, loop.body, values)

    def _next_stage(
        self, runner: FlowRunner, rest: Rest, values: _Values
    ) -> tuple[FlowRunner, list[Array]]:
        made: list[Array] = []
        if call := rest.call:

            def run() -> list[Array]:
                with call.blamed():
                    return flatten(runner.way.backend.run(call.op, call.arguments_from(values)))

            made = self._watcher.sized(call, values, run) if self._watcher else run()
        stage = runner.after(rest, [values[tensor] for tensor in rest.numbers], made)
        return stage, [*(values[tensor] for tensor in rest.operands), *made]


def _finished(region: Region) -> list[list[Tensor]]:
    """For each block, the region's own values that nothing needs after it."""
    uses = [[*reads(block), *block.results] for block in region.blocks]
    return last_uses(uses, kept=[*region.captured(), *region.outputs])


def _most_live_bytes(graph: Graph, value_of: Callable[[int], int]) -> int:
    live = most = 0
    for step, finished in zip(graph.steps, graph.last_uses(), strict=True):
        live += value_of(total_bytes(step.plan.outputs))
        most = max(most, live)
        live -= value_of(total_bytes(finished))
    return most
