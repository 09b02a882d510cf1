"""What `opforge run` runs: one call, or a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from opforge.core.arrays import Array, Result, flatten
from opforge.core.tensor_files import TensorFile

from ..guards import fresh_arguments
from ..verdict.call_verdict import against_saved
from ..verdict.compare import Comparison
from ..verdict.verify import verify

if TYPE_CHECKING:
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef
    from opforge.runner.backends import Backend


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Array]
    written: dict[str, Array]  # every argument written in place; some may be results too
    comparison: Comparison | None = None
    basis: str = ""  # what it was compared with, or why it was not

    @property
    def failed(self) -> bool:
        return self.comparison is not None and self.comparison.failed

    @property
    def status(self) -> str:
        if self.comparison is None:
            return "not checked"
        return "failed" if self.failed else "ok" if self.comparison.ok else "inconclusive"

    @property
    def tensors(self) -> dict[str, Array]:
        return self.results | self.written

    def tensors_for(self, path: Path) -> dict[str, Array]:
        """An archive takes the arguments that were written in place as well."""
        return self.tensors if TensorFile(path).is_archive else self.results


class Subject(Protocol):
    title: str
    identity: dict[str, Any]  # what a JSON report says of it
    arguments: dict[str, Any]
    undefined: Sequence[str]  # the results whose contents mean nothing
    undefined_elements: dict[str, Array]  # as masks, of results that have any
    state: Sequence[str]  # the arguments that are a model's own buffers

    def result_dtypes(self) -> list[str]:
        """Known without running it."""

    def run(self, backend: Backend) -> Outcome: ...

    def against_reference(self, backend: Backend) -> Outcome: ...

    def against_saved(self, ran: Outcome, expected: dict[str, Array], on: Backend) -> Comparison:
        """Another device may sum in another order, so it is allowed what a backend is."""

    def ready_call(self, backend: Backend) -> Callable[[], object]:
        """One more run, with nothing in it but the work to be timed."""


class Call:
    state: Sequence[str] = ()

    def __init__(self, op: OpDef, arguments: Arguments) -> None:
        self.op = op
        self.arguments = arguments
        self.title = op.schema.short_name
        self.identity: dict[str, Any] = {"op": op.schema.name}
        self.undefined: Sequence[str] = () if op.schema.writes_values else op.schema.results
        self.undefined_elements: dict[str, Array] = dict.fromkeys(self.undefined, np.ones((), bool))

    def result_dtypes(self) -> list[str]:
        planned = self.op.plan(self.arguments, has_data=False).outputs
        if returned := self.op.schema.returned_argument:
            return [array.dtype.name for array in flatten(self.arguments[returned])]
        return [tensor.dtype for tensor in planned]

    def run(self, backend: Backend) -> Outcome:
        used = fresh_arguments(self.op, self.arguments)
        return Outcome(self._results(backend.run(self.op, used)), self._written(used))

    def against_reference(self, backend: Backend) -> Outcome:
        if backend.name == "reference":
            ran = self.run(backend)
            return Outcome(ran.results, ran.written, None, "the reference cannot judge itself")
        verdict = verify(self.op, self.arguments, backend)
        basis = "the reference" if verdict.comparison else "this op has no reference"
        results, written = self._results(verdict.result), self._written(verdict.arguments)
        return Outcome(results, written, verdict.comparison, basis)

    def against_saved(self, ran: Outcome, expected: dict[str, Array], on: Backend) -> Comparison:
        return against_saved(self.op, self.arguments, ran.tensors, expected)

    def ready_call(self, backend: Backend) -> Callable[[], object]:
        used = fresh_arguments(self.op, self.arguments)
        ready = getattr(backend, "ready_call", None)  # a C kernel, without the Python around it
        return ready(self.op, used) if ready else lambda: backend.run(self.op, used)

    def _results(self, result: Result) -> dict[str, Array]:
        if self.op.schema.returns_list:
            return _numbered(self.op.schema.results[0], result)
        return dict(zip(self.op.schema.results, flatten(result), strict=False))

    def _written(self, arguments: Arguments) -> dict[str, Array]:
        written: dict[str, Array] = {}
        for param in self.op.schema.params:
            if param.mutable:
                written |= _numbered(param.name, arguments[param.name])
        return written


def _numbered(name: str, value: object) -> dict[str, Array]:
    """Names that need no quoting in `parts.npz:out_0`."""
    items = enumerate(value) if isinstance(value, list) else []
    named = {f"{name}_{i}": item for i, item in items} or {name: value}
    return {key: item for key, item in named.items() if isinstance(item, np.ndarray)}
