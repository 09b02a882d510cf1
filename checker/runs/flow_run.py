"""A model with control flow or sizes from data, as the subject of `run` and `check`.

Each straight-line part is judged as a program, on the inputs that it got. So a predicate beside a
tie may go either way, and the errors of a long loop need no bound of their own.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.arrays import Array, finfo
from opforge.core.flow import Flow
from opforge.core.graph import Graph, Step
from opforge.core.seeds import redrawn
from opforge.core.spelling import counted
from opforge.core.tensor import Tensor
from opforge.runner.backends import Backend
from opforge.runner.backends.flow_runner import Watcher
from opforge.runner.runnable import flow_runner_of

from ..arguments.programs import PreparedFlow
from ..verdict.compare import Comparison, compare
from ..verdict.model.fixed_point import compare_run
from ..verdict.model.lockstep import ReferenceOrKernel
from ..verdict.model.probed_results import Result, by_drift
from ..verdict.model.probes import coarsest_eps, rounds
from ..verdict.model.results import effects_of, worst
from ..verdict.verify import verify
from .program_run import ProgramResults
from .subjects import Outcome

EVERY_TURN_UP_TO = 16  # after that, the turns of a loop whose numbers are powers of two are judged
MOST_SAMPLED_STEPS = 20_000
_Run = Callable[[], list[Array]]


class FlowRun(ProgramResults):
    def __init__(self, file: str, prepared: PreparedFlow, inputs: list[Array]) -> None:
        super().__init__(prepared.flow, prepared, inputs)
        self.flow, self._is_plain = prepared.flow, prepared.is_plain
        self.identity = {"program": file, "steps": len(prepared.listed.steps), "folds": []}
        self._runner = functools.cache(lambda on: flow_runner_of(self.flow, on, self._is_plain))

    def run(self, backend: Backend, watcher: Watcher | None = None) -> Outcome:
        run = functools.partial(self._runner(backend), watcher=watcher)
        return self._outcome(effects_of(run, self.flow, self.inputs))

    def against_reference(self, backend: Backend) -> Outcome:
        if backend.name == "reference" and self._is_plain:
            return replace(self.run(backend), basis="the reference cannot judge itself")
        judge = _Judge(backend, self._is_plain)
        ran = self.run(backend, judge)
        how = f"{counted(len(judge.verdicts), 'run')} of its parts, each on the inputs that it got"
        if unreached := sum(graph not in judge.turns for graph in map(id, self.flow.body.graphs())):
            how += f"; these inputs do not reach {counted(unreached, 'part')}"
        verdict = worst(judge.verdicts or [Comparison()])
        return replace(ran, comparison=verdict, basis=f"the reference ({how})")

    def against_saved(self, ran: Outcome, expected: dict[str, Array], on: Backend) -> Comparison:
        """No bound can be probed across a branch, so rounding errors count as a random walk."""
        got = [ran.tensors[name] for name in expected]
        if (forms := compare(got, [*expected.values()], values=False, names=[*expected])).failed:
            return forms
        self.run(on, count := _Count())
        verdicts = []
        for ours, (name, theirs) in zip(got, expected.items(), strict=True):
            is_float = ours.dtype.name in dtypes.FLOATS
            eps = max(float(finfo(ours.dtype).eps), count.eps) if is_float else 0
            result = Result(name, ours, theirs, None, None, eps)
            with np.errstate(all="ignore"):
                verdicts.append(by_drift(result, max(count.steps, 1)) if eps else result.exactly())
        return worst(verdicts or [forms])

    def ready_call(self, backend: Backend) -> Callable[[], object]:
        return functools.partial(self._runner(backend), self._fresh_inputs())


class _Judge:
    def __init__(self, backend: Backend, is_plain: bool) -> None:
        self._backend, self._is_plain = backend, is_plain
        self.verdicts: list[Comparison] = []
        self.turns = collections.Counter[int]()  # by the identity of a graph or a call
        self._seen: list[Any] = []  # held, so that no other takes their identities

    def part(self, graph: Graph, inputs: list[Array], draw: int, run: _Run) -> list[Array]:
        if not self._is_due(graph):
            return run()
        written = graph.written_inputs()
        given = dict(zip(graph.inputs, inputs, strict=True))
        before = [array.copy() if tensor in written else array for tensor, array in given.items()]
        outputs = run()
        if got := [*outputs, *(given[tensor] for tensor in written)]:
            names = [tensor.name or "a value" for tensor in (*graph.outputs, *written)]
            drawn = redrawn(graph, draw)
            self._add(graph, compare_run(drawn, before, got, names, self._backend, self._is_plain))
        return outputs

    def sized(self, call: Step, values: Mapping[Tensor, Array], run: _Run) -> list[Array]:
        outputs = run()
        if self._is_due(call):
            found = verify(call.op, call.arguments_from(values), self._backend).comparison
            self._add(call, found or Comparison(doubt=f"{call.op.schema.name} has no reference"))
        return outputs

    def _is_due(self, work: object) -> bool:
        self.turns[id(work)] = turn = self.turns[id(work)] + 1
        self._seen += [work] * (turn == 1)
        return turn <= EVERY_TURN_UP_TO or turn.bit_count() == 1

    def _add(self, work: object, verdict: Comparison) -> None:
        if verdict.problem and (turn := self.turns[id(work)]) > 1:
            verdict = replace(verdict, problem=f"in turn {turn}, {verdict.problem}")
        self.verdicts.append(verdict)


class _Count:
    """The steps that rounded, and the eps of the narrowest float among their results."""

    steps, eps = 0, 0.0

    def part(self, graph: Graph, inputs: list[Array], draw: int, run: _Run) -> list[Array]:
        self.steps += sum(map(rounds, graph.steps))
        self.eps = max([self.eps, *coarsest_eps(graph)])
        return run()

    def sized(self, call: Step, values: Mapping[Tensor, Array], run: _Run) -> list[Array]:
        return run()


def sampled(flow: Flow, inputs: Sequence[Array]) -> tuple[Graph, list[Array]]:
    """The parts that these inputs reach, side by side as one program, and its inputs: what each
    part got when the reference first ran it."""
    samples = _Samples()
    runner = flow_runner_of(flow, ReferenceOrKernel(), plain=True)
    effects_of(functools.partial(runner, watcher=samples), flow, inputs)
    made = (tuple(samples.inputs), tuple(samples.steps), tuple(samples.outputs))
    return Graph(flow.name, *made, samples.constants), list(samples.inputs.values())


class _Samples:
    def __init__(self) -> None:
        self.inputs: dict[Tensor, Array] = {}
        self.steps: list[Step] = []
        self.outputs: list[Tensor] = []
        self.constants: dict[Tensor, Array] = {}
        self._seen: dict[int, object] = {}

    def part(self, graph: Graph, inputs: list[Array], draw: int, run: _Run) -> list[Array]:
        if self._is_new(graph):
            own = dict(map(self._input, graph.inputs, inputs))
            for step in redrawn(graph, draw).steps:
                self.steps.append(step.with_arguments(step.arguments_from(own)))
                for old, new in zip(step.plan.outputs, self.steps[-1].plan.outputs, strict=True):
                    own[old], new.name = new, old.name
            self.outputs += [own[tensor] for tensor in graph.outputs]
            self.constants |= graph.constants
        return run()

    def sized(self, call: Step, values: Mapping[Tensor, Array], run: _Run) -> list[Array]:
        """Its results go unused, so that it is checked as a step but is no part of the whole."""
        outputs = run()
        if self._is_new(call):
            own = dict(
                self._input(tensor, values[tensor]) for tensor in dict.fromkeys(call.reads())
            )
            for tensor in own.values():
                tensor.data = self.inputs[tensor]
            self.steps.append(call.with_arguments(call.arguments_from(own)))
        return outputs

    def _is_new(self, work: object) -> bool:
        if id(work) in self._seen or len(self.steps) > MOST_SAMPLED_STEPS:
            return False
        self._seen[id(work)] = work
        return True

    def _input(self, tensor: Tensor, array: Array) -> tuple[Tensor, Tensor]:
        own = Tensor.dense(tensor.shape, tensor.dtype)
        own.name, self.inputs[own] = tensor.name, np.array(array, order="C")
        return tensor, own
