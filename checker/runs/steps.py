"""A program checked inside a worker: each step on its real inputs, and then the whole as prepared.

The caller leads, a request at a time, so that it knows which step a crash belongs to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opforge.core.arrays import Array, Result, flatten
from opforge.core.binding import Arguments
from opforge.core.errors import OpError, Unsupported
from opforge.core.graph import Graph, Step
from opforge.core.system.settings import cache_subfolder
from opforge.core.tensor import Tensor
from opforge.runner.backends import get_backend
from opforge.runner.passes.fold import fold
from opforge.runner.runnable import runner_of

from ..cases.case_files import record, save_case
from ..findings import Finding, Status
from ..implementation import Implementation, arrays_of, without_shorthand
from ..verdict.model.fixed_point import compare_run
from ..verdict.model.lockstep import ReferenceOrKernel
from ..verdict.model.results import effects_of, without_reference
from ..verdict.recorded import answers, shapes_alone
from ..verdict.trial import Case, Trial, show_call

if TYPE_CHECKING:
    from opforge.runner.catalog import Catalog

MOST_SAVED_BYTES = 180 << 20  # as base64, that is near the longest line of a case file
_MOST_BYTES_WITH_ANSWERS = 16 << 20

# Gives the program and its inputs. It is pickled, and must compare equal after that.
Opener = Callable[["Catalog"], tuple[Graph, Sequence[Array]]]


@dataclass(frozen=True)
class Place:
    """A step, for reports."""

    number: int  # from 1
    op: str
    text: str
    module: str  # or its line in a file

    def __str__(self) -> str:
        op = self.op.removeprefix("aten::")
        return f"step {self.number}, {op}" + (f" in {self.module}" if self.module else "")


def perform(
    opener: Opener, method: str, args: Sequence[Any], trial: Trial, catalog: Catalog
) -> Any:
    return getattr(_walk(opener, trial, catalog), method)(*args)


class Walk:
    """Steps are counted from 0 here."""

    def __init__(self, opener: Opener, trial: Trial, catalog: Catalog) -> None:
        self.program, self.inputs = opener(catalog)
        self.trial, self.catalog = trial, catalog
        self._finished = self.program.last_uses()
        self._next = 0
        given = zip(self.program.inputs, self.inputs, strict=True)
        self._arrays = {**self.program.constants, **{t: array.copy() for t, array in given}}
        self._whole: tuple[Graph, list[Array]] | None = None

    def places(self) -> list[Place]:
        return [
            Place(number, step.op.schema.name, str(step), str(step.location or step.module))
            for number, step in enumerate(self.program.steps, 1)
        ]

    def reach(self, index: int, passed: Collection[int]) -> None:
        """Runs the steps before it that have not run: by the reference, unless they passed."""
        while self._next < index:
            step = self.program.steps[self._next]
            arguments = self._arguments()
            backend = self.trial.backend if self._next in passed else ReferenceOrKernel()
            with step.blamed():
                self._advance(backend.run(step.op, arguments), arguments)

    def check(self) -> Finding:
        """The next step, which counts as run only if it passes."""
        step, arguments = self.program.steps[self._next], self._arguments()
        with step.blamed():
            step.op.plan(arguments)  # such as an index out of range: the inputs' fault
        if isinstance(impl := self.trial.backend, Implementation):
            impl.require(step.op)
        try:
            finding, verdict = self.trial.valid(step.op, Case(arguments))
        except Unsupported as error:
            return Finding(Status.UNSUPPORTED, str(error))
        if verdict and finding.status is Status.PASSED:
            self._advance(verdict.result, verdict.arguments)
        return finding

    def call(self) -> tuple[str, Arguments]:
        arguments = self._arguments()
        return show_call(self.program.steps[self._next].op, arguments), arguments

    def save(self, folder: Path | None) -> Path:
        """The next step, as a case."""
        op, arguments = self.program.steps[self._next].op, self._arguments()
        if (size := sum(array.nbytes for array in arrays_of(op, arguments))) > MOST_SAVED_BYTES:
            raise Unsupported(f"its inputs are past a case's limit of {MOST_SAVED_BYTES >> 20} MB")
        fields = record(op, arguments, valid=True).fields
        if size > _MOST_BYTES_WITH_ANSWERS:
            fields |= shapes_alone(op, arguments)
        else:
            fields |= answers(op, arguments, get_backend("reference"))
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        return save_case(folder or cache_subfolder("failures"), fields)

    def run_whole(self, count: int) -> Finding | None:
        """Runs the first `count` steps, folded and prepared as `opforge run` would."""
        self._arrays.clear()
        program = _first_steps(self.program, count)
        try:
            folded = fold(program, self.catalog)[0]
            got = effects_of(runner_of(folded, self.trial.backend), folded, self.inputs)
        except Unsupported as error:
            return Finding(Status.UNSUPPORTED, str(error))
        except OpError as error:
            return Finding(Status.REFUSED, f"refused valid inputs: {error}")
        self._whole = program, got
        return None

    def judge_whole(self) -> tuple[Finding, float | None]:
        """With the largest error. The text of a pass says what was allowed there."""
        assert self._whole is not None
        program, got = self._whole
        if why := without_reference(program):
            return Finding(Status.UNCHECKED, why), None
        names = [tensor.name or "out" for tensor in (*program.outputs, *program.written_inputs())]
        comparison = compare_run(program, self.inputs, got, names, self.trial.backend)
        if comparison.problem:
            return Finding(Status.WRONG, comparison.problem), comparison.largest_error
        if comparison.doubt:
            return Finding(Status.INCONCLUSIVE, comparison.doubt), comparison.largest_error
        allowed = f"{comparison.allowed:.3g} allowed" if comparison.allowed else ""
        return Finding(Status.PASSED, comparison.method or allowed), comparison.largest_error

    def _arguments(self) -> Arguments:
        step = self.program.steps[self._next]
        arguments = step.arguments_from(self._arrays)
        return without_shorthand(step.op, arguments) if self.trial.is_external() else arguments

    def _advance(self, result: Result, afterwards: Arguments) -> None:
        step = self.program.steps[self._next]
        if step.plan.outputs:
            self._arrays.update(zip(step.plan.outputs, flatten(result), strict=True))
        self._arrays.update(zip(step.writes(), _written(step, afterwards), strict=True))
        for tensor in self._finished[self._next]:
            del self._arrays[tensor]
        self._next += 1


_walk = functools.lru_cache(maxsize=1)(Walk)


def _written(step: Step, arguments: Arguments) -> list[Any]:
    return replace(step, arguments=arguments).writes()


def _first_steps(program: Graph, count: int) -> Graph:
    """Its outputs are all that the rest of the program would read."""
    if count == len(program.steps):
        return program
    steps = program.steps[:count]
    later: set[Tensor] = {t for step in program.steps[count:] for t in step.reads()}
    later.update(program.outputs)
    outputs = tuple(t for step in steps for t in step.plan.outputs if t in later)
    return replace(program, steps=steps, outputs=outputs or tuple(steps[-1].plan.outputs))
