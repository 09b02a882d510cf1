"""A program as the subject of `opforge run`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opforge.core.arrays import Array
from opforge.core.flow import Flow
from opforge.core.graph import Graph
from opforge.runner.runnable import runner_of

from ..arguments.programs import Prepared, PreparedFlow
from ..verdict.compare import Comparison
from ..verdict.model.fixed_point import compare_run
from ..verdict.model.results import effects_of, without_reference
from ..verdict.model.undefined import undefined_elements
from .subjects import Outcome

if TYPE_CHECKING:
    from opforge.runner.backends import Backend


class ProgramResults:
    """What a program takes and gives, by name."""

    identity: dict[str, Any]

    def __init__(
        self, program: Graph | Flow, prepared: Prepared | PreparedFlow, inputs: list[Array]
    ) -> None:
        self.state = prepared.state_names
        self.title, self.inputs, self._outputs = program.name, inputs, program.outputs
        self.arguments = {t.name: a for t, a in zip(program.inputs, inputs, strict=True)}
        self._written = [tensor.name for tensor in program.written_inputs()]
        self._results = self._result_names(prepared.result_names)
        self.undefined_elements: dict[str, Array] = {}
        self.undefined: Sequence[str] = ()

    def _result_names(self, given: Sequence[str]) -> list[str]:
        """As the program calls them, if that tells them apart."""
        names = [*given] or [tensor.name for tensor in self._outputs]
        if all(names) and len({*names, *self._written}) == len(names) + len(self._written):
            return names
        stem = "out"
        while any(name.startswith(stem) for name in self._written):
            stem = f"_{stem}"
        return [stem] if len(names) == 1 else [f"{stem}_{i}" for i in range(len(names))]

    def result_dtypes(self) -> list[str]:
        return [tensor.dtype for tensor in self._outputs]

    def _outcome(self, effects: Sequence[Array]) -> Outcome:
        arrays = iter(effects)
        results = {name: next(arrays) for name in self._results}
        return Outcome(results, {name: next(arrays) for name in self._written})

    def _fresh_inputs(self) -> list[Array]:
        return [a.copy() if name in self._written else a for name, a in self.arguments.items()]


class ProgramRun(ProgramResults):
    def __init__(self, file: str, prepared: Prepared, inputs: list[Array]) -> None:
        super().__init__(prepared.written, prepared, inputs)
        self.program, self.folded = prepared.written, prepared.folded
        self._is_plain = prepared.is_plain
        self.identity = {
            "program": file,
            "steps": len(self.folded.steps),
            "folds": [str(change) for change in prepared.changes],
        }
        self._runner = functools.cache(lambda on: runner_of(self.folded, on, prepared.is_plain))
        masks = undefined_elements(self.program, inputs)
        named = zip([*self._results, *self._written], masks, strict=True)
        self.undefined_elements = {name: mask for name, mask in named if mask is not None}
        self.undefined = [name for name, mask in self.undefined_elements.items() if mask.all()]

    def run(self, backend: Backend) -> Outcome:
        return self._outcome(effects_of(self._runner(backend), self.folded, self.inputs))

    def against_reference(self, backend: Backend) -> Outcome:
        ran = self.run(backend)
        if why := without_reference(self.program):
            return Outcome(ran.results, ran.written, None, why)
        if backend.name == "reference" and not self.identity["folds"]:
            return Outcome(ran.results, ran.written, None, "the reference cannot judge itself")
        comparison = self._compared(ran, backend)
        basis = "the reference" + (f" ({comparison.method})" if comparison.method else "")
        return Outcome(ran.results, ran.written, comparison, basis)

    def against_saved(self, ran: Outcome, expected: dict[str, Array], on: Backend) -> Comparison:
        return self._compared(ran, on, list((ran.tensors | expected).values()))

    def _compared(self, ran: Outcome, on: Backend, wanted: list[Array] | None = None) -> Comparison:
        got, names = list(ran.tensors.values()), list(ran.tensors)
        return compare_run(self.program, self.inputs, got, names, on, self._is_plain, wanted)

    def ready_call(self, backend: Backend) -> Callable[[], object]:
        return functools.partial(self._runner(backend), self._fresh_inputs())
