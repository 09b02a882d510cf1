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
from opforge.runner.frontends.pt2.sizes import INTEGER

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
        made, inputs = specialise(model, None, 0, note)
        return Subject(made.body, inputs, len(made.state), made.result_names, model)

    def body_at(self, symbols: Mapping[str, int]) -> Graph | Flow:
        """Raises OpError for sizes that the model does not take."""
        assert self.model is not None
        return self.model.program(self.model.sizes.shapes_at(symbols)).body

    def dims(self, names: Names) -> tuple[list[Dim], list[str]]:
        """The dynamic ones, each named after the first input to have it. Also says which lack a
        bound."""
        if self.model is None:
            return [], []
        sizes, dims, unbounded = self.model.sizes, [], []
        examples, places = sizes.symbols(sizes.traced), dict[str, str]()
        for name, form in sizes.forms.items():
            for d, size in enumerate(form.shape):
                whole = name if form.dtype == INTEGER else f"{name}_dim{d}"
                if isinstance(size, Expression):
                    for symbol in sorted(size.symbols):
                        places.setdefault(symbol, whole if size.term == symbol else f"{whole}_base")
        for symbol in filter(examples.__contains__, places):
            lowest, highest = sizes.limits(symbol)
            if highest is None:
                advice = "export it with one, as in torch.export.Dim(name, max=1024)"
                unbounded.append(f"the dynamic size {places[symbol]} has no upper bound; {advice}")
            else:
                lowest = min(lowest, examples[symbol])
                dims.append(
                    Dim(names.new(places[symbol]), symbol, lowest, highest, examples[symbol])
                )
        return dims, unbounded

    @property
    def port_count(self) -> int:
        """Of the inputs that the caller gives."""
        return len(self.inputs) - self.state_count

    def require_exportable(self, backend: Backend, others: Sequence[str]) -> None:
        """Raises Unsupported with every cause, and those `others`."""
        graphs = [self.body] if isinstance(self.body, Graph) else self.body.body.graphs()
        ops = dict.fromkeys(step.op for graph in graphs for step in graph.steps)
        causes = [f"{op.schema.name}: {why}" for op in ops if (why := backend.lacks(op))]
        if isinstance(self.body, Flow) and (rest := self.body.first_rest()):
            causes.append(
                f"{rest.cause}, but an export's sizes must follow from its inputs' shapes"
            )
        if causes := [*causes, *others]:
            raise Unsupported("\n  ".join([f"{self.body.name} cannot be exported as C:", *causes]))
