"""Reads the model or the program that is to be exported."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opforge.checker.arguments.models import specialise
from opforge.checker.arguments.programs import drawn_inputs
from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.runner.backends import Backend
from opforge.runner.catalog import Catalog
from opforge.runner.frontends.ops_file import read_program
from opforge.runner.frontends.pt2 import is_model
from opforge.runner.frontends.pt2.arithmetic import Expression
from opforge.runner.frontends.pt2.model import Model
from opforge.runner.frontends.pt2.sizes import INTEGER, Sizes

from .. import Note
from .dims import Dim
from .interface import Names


@dataclass(frozen=True)
class Subject:
    body: Graph | Flow  # for the example's sizes
    inputs: list[Array]  # the example, and then the first value of each piece of state
    state_count: int
    result_names: Sequence[str]
    model: Model | None = None

    @staticmethod
    def read(path: Path, catalog: Catalog, note: Note) -> Subject:
        if not is_model(path):
            graph = read_program(path, catalog, 0)
            usual = "out" if len(graph.outputs) == 1 else "out_{}"
            names = [x.name or usual.format(number) for number, x in enumerate(graph.outputs)]
            return Subject(graph, drawn_inputs(graph, 0), 0, names)
        model = Model(path, catalog, 0)
        for merged in model.merged:
            note(str(merged))
        try:
            made, inputs = specialise(model, None, 0, note)
        except Unsupported as error:  # for want of ops
            raise Unsupported("\n".join([str(error), *_unbounded(model.sizes)])) from None
        return Subject(made.body, inputs, len(made.state), made.result_names, model)

    def body_at(self, symbols: Mapping[str, int]) -> Graph | Flow:
        """Raises OpError for sizes that the model does not take."""
        assert self.model is not None
        return self.model.program(self.model.sizes.shapes_at(symbols)).body

    def dims(self, names: Names) -> list[Dim]:
        """The dynamic ones, once `require_exportable` has seen that each has a bound."""
        if self.model is None:
            return []
        sizes, dims = self.model.sizes, []
        examples = sizes.symbols(sizes.traced)
        integers = sizes.symbols(
            {name: sizes.traced[name] for name, x in sizes.forms.items() if x.dtype == INTEGER}
        )
        for symbol, place in _places(sizes).items():
            lowest, highest = sizes.limits(symbol)
            assert highest is not None
            # PyTorch records no minimum below 3. An integer is often a position, and starts at 0.
            lowest = min(0 if symbol in integers and lowest == 1 else lowest, examples[symbol])
            dims.append(Dim(names.new(place), symbol, lowest, highest, examples[symbol]))
        return dims

    @property
    def port_count(self) -> int:
        """Of the inputs that the caller gives."""
        return len(self.inputs) - self.state_count

    def require_exportable(self, backend: Backend) -> None:
        """Raises Unsupported with every cause."""
        graphs = [self.body] if isinstance(self.body, Graph) else self.body.body.graphs()
        ops = dict.fromkeys(step.op for graph in graphs for step in graph.steps)
        causes = [f"{op.schema.name}: {why}" for op in ops if (why := backend.lacks(op))]
        if isinstance(self.body, Flow) and (rest := self.body.first_rest()):
            causes.append(
                f"{rest.cause}, but an export's sizes must follow from its inputs' shapes"
            )
        causes += _unbounded(self.model.sizes) if self.model else []
        if causes:
            raise Unsupported("\n  ".join([f"{self.body.name} cannot be exported as C:", *causes]))


def _places(sizes: Sizes) -> dict[str, str]:
    """A name for each symbol that the inputs decide, after the first input to have it."""
    decided, places = sizes.symbols(sizes.traced), dict[str, str]()
    for name, form in sizes.forms.items():
        for d, size in enumerate(form.shape):
            whole = name if form.dtype == INTEGER else f"{name}_dim{d}"
            if isinstance(size, Expression):
                for symbol in sorted(size.symbols & decided.keys()):
                    places.setdefault(symbol, whole if size.term == symbol else f"{whole}_base")
    return places


def _unbounded(sizes: Sizes) -> list[str]:
    return [
        f"the dynamic size {place} has no upper bound; export it with one, as in "
        "torch.export.Dim.DYNAMIC(max=1024)"
        for symbol, place in _places(sizes).items()
        if sizes.limits(symbol)[1] is None
    ]
