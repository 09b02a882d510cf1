"""A program with control flow, as plain data: regions whose straight-line parts are Graphs.

Values are `Tensor` objects, told apart by identity. A region sees the values of the regions around
it, and the flow's constants. What a region gives shares no memory with any other value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .arrays import Array
from .errors import Unsupported
from .graph import Graph, Step
from .system.kept import Kept
from .tensor import Tensor

FROM_DATA = -1  # in the shape of a `Rest`'s result, a size that only a run shows


@dataclass(frozen=True, eq=False)
class Part:
    """The graph's inputs are values of the flow, and it may write them in place."""

    graph: Graph
    results: tuple[Tensor, ...]  # one for each of its outputs, which a pass may replace


@dataclass(frozen=True, eq=False)
class Cond:
    predicate: Tensor  # one bool
    then: Region
    otherwise: Region
    results: tuple[Tensor, ...]  # of the shapes and dtypes that both regions give


@dataclass(frozen=True, eq=False)
class While:
    """`variables` start as `initial`. For as long as `test` gives true, they become what `body`
    gives, all at once. The results are their last values."""

    variables: tuple[Tensor, ...]
    initial: tuple[Tensor, ...]
    test: Region  # gives one bool
    body: Region
    results: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Rest:
    """The rest of a graph, whose steps cannot be planned until some data is known: the values of
    `numbers`, or the shapes that `call` gives. It gives what those steps would."""

    cause: str  # for a user: which op needs the data
    numbers: tuple[Tensor, ...]  # each 0-d
    call: Step | None  # its plan is empty
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    # From the numbers and the call's results. The flow's inputs are `operands`, then those results.
    resume: Callable[[Sequence[bool | int | float], Sequence[Tensor]], Flow]
    key: Hashable  # equal where `resume` gives the same flows
    kept: Kept  # the model's store for what is prepared from those


Block = Part | Cond | While | Rest


@dataclass(frozen=True, eq=False)
class Region:
    blocks: tuple[Block, ...]
    outputs: tuple[Tensor, ...]

    def walk(self) -> Iterator[Block]:
        """Every block, at any depth."""
        for block in self.blocks:
            yield block
            for region in regions_of(block):
                yield from region.walk()

    def captured(self) -> list[Tensor]:
        """The values that it takes from outside."""
        made = {tensor for block in self.blocks for tensor in block.results}
        read = (*(tensor for block in self.blocks for tensor in reads(block)), *self.outputs)
        return [tensor for tensor in dict.fromkeys(read) if tensor not in made]

    def written(self) -> list[Tensor]:
        """Those of them that a part changes in place."""
        written = {tensor for graph in self.graphs() for tensor in graph.written_inputs()}
        return [tensor for tensor in self.captured() if tensor in written]

    def graphs(self) -> list[Graph]:
        return [block.graph for block in self.walk() if isinstance(block, Part)]


@dataclass(frozen=True, eq=False)
class Flow:
    name: str
    inputs: tuple[Tensor, ...]
    body: Region
    constants: Mapping[Tensor, Array] = field(default_factory=dict)  # a graph has its own too
    changed: frozenset[Tensor] = frozenset()  # the inputs that it writes in place

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.body.outputs

    def written_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor in self.changed]

    def read_inputs(self) -> list[Tensor]:
        read = set(self.body.captured())
        return [tensor for tensor in self.inputs if tensor in read]

    def first_rest(self) -> Rest | None:
        """None if every shape is known."""
        return next((block for block in self.body.walk() if isinstance(block, Rest)), None)

    def refusal(self) -> Unsupported:
        """From what takes only a Graph."""
        rest = self.first_rest()
        return Unsupported(
            f"{self.name}: {rest.cause if rest else 'it has control flow'}, but this takes only a "
            "straight-line model with fixed shapes; run, check and opforge.program take any"
        )


def regions_of(block: Block) -> tuple[Region, ...]:
    if isinstance(block, Cond):
        return block.then, block.otherwise
    return (block.test, block.body) if isinstance(block, While) else ()


def reads(block: Block) -> list[Tensor]:
    if isinstance(block, Part):
        return list(block.graph.inputs)
    if isinstance(block, Rest):
        return [*block.numbers, *(block.call.reads() if block.call else ()), *block.operands]
    inner = [tensor for region in regions_of(block) for tensor in region.captured()]
    if isinstance(block, Cond):
        return [block.predicate, *inner]
    return [*block.initial, *(tensor for tensor in inner if tensor not in block.variables)]


def region_of(
    name: str,
    pieces: Sequence[list[Step] | Block],
    outputs: Sequence[Tensor],
    constants: Mapping[Tensor, Array],
) -> Region:
    """Steps in a row become a part, which gives those of its values that are needed later."""
    joined: list[list[Step] | Block] = []
    for piece in filter(None, pieces):
        if joined and isinstance(piece, list) and isinstance(joined[-1], list):
            joined[-1] = joined[-1] + piece
        else:
            joined.append(piece)
    needed, blocks = set(outputs), list[Block]()
    for piece in reversed(joined):
        if isinstance(piece, list):
            made = dict.fromkeys(tensor for step in piece for tensor in step.plan.outputs)
            read = dict.fromkeys(t for step in piece for t in step.reads() if t not in made)
            results = tuple(tensor for tensor in made if tensor in needed)
            inputs = tuple(tensor for tensor in read if tensor not in constants)
            own = {tensor: constants[tensor] for tensor in read if tensor in constants}
            piece = Part(Graph(name, inputs, tuple(piece), results, own), results)
        needed.update(reads(piece))
        blocks.append(piece)
    return Region(tuple(reversed(blocks)), tuple(outputs))
