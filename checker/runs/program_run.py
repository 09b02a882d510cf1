"""A program as the subject of `opforge run`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opforge.core.arrays import Array
from opforge.runner.runnable import runner_of

from ..arguments.programs import Prepared
from ..verdict.compare import Comparison
from ..verdict.model.fixed_point import compare_run
from ..verdict.model.results import effects_of, without_reference
from ..verdict.model.undefined import undefined_elements
from .subjects import Outcome

if TYPE_CHECKING:
    from opforge.runner.backends import Backend


class ProgramRun:
    def __init__(self, file: str, prepared: Prepared, inputs: list[Array]) -> None:
        self.program, self.folded, self.inputs = prepared.written, prepared.folded, inputs
        self._is_plain = prepared.is_plain
        self.title = self.program.name
        self.identity: dict[str, Any] = {
            "program": file,
            "steps": len(self.folded.steps),
            "folds": [str(change) for change in prepared.changes],
        }
        self.arguments = {t.name: a for t, a in zip(self.program.inputs, inputs, strict=True)}
        self._written = [tensor.name for tensor in self.program.written_inputs()]
        self._results = self._result_names(prepared.result_names)
        self._runner = functools.cache(lambda on: runner_of(self.folded, on, prepared.is_plain))
        masks = undefined_elements(self.program, inputs)
        named = zip([*self._results, *self._written], masks, strict=True)
        self.undefined_elements = {name: mask for name, mask in named if mask is not None}
        self.undefined: Sequence[str] = [n for n, m in self.undefined_elements.items() if m.all()]

    def _result_names(self, given: Sequence[str]) -> list[str]:
        """As the program calls them, if that tells them apart."""
        names = [*given] or [tensor.name for tensor in self.program.outputs]
        if all(names) and len({*names, *self._written}) == len(names) + len(self._written):
            return names
        stem = "out"
        while any(name.startswith(stem) for name in self._written):
            stem = f"_{stem}"
        return [stem] if len(names) == 1 else [f"{stem}_{i}" for i in range(len(names))]

    def result_dtypes(self) -> list[str]:
        return [tensor.dtype for tensor in self.program.outputs]

    def run(self, backend: Backend) -> Outcome:
        arrays = iter(effects_of(self._runner(backend), self.folded, self.inputs))
        results = {name: next(arrays) for name in self._results}
        return Outcome(results, {name: next(arrays) for name in self._written})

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
        used = [a.copy() if name in self._written else a for name, a in self.arguments.items()]
        return functools.partial(self._runner(backend), used)
