"""One call as the subject of `opforge run`, judged just as `opforge check` would judge it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from opforge.core.errors import OpError, ToolCrash

from ..implementation import Implementation, is_our_limit, without_shorthand
from ..verdict.compare import Comparison
from .subjects import Call, Outcome

if TYPE_CHECKING:
    from opforge.core.arrays import Array, Result
    from opforge.core.binding import Arguments
    from opforge.core.op import OpDef
    from opforge.runner.backends import Backend


class JudgedCall(Call):
    def __init__(
        self,
        op: OpDef,
        arguments: Arguments,
        backend: Backend,
        against: str | None,
        announce_judge: Callable[[bool], None],
    ) -> None:
        self._judge = None if against == "reference" else against
        self._announce_judge = announce_judge
        self._is_foreign = isinstance(backend, Implementation) or self._judge is not None
        if self._is_foreign:
            op.plan(arguments)  # an implementation never sees the rules
            arguments = without_shorthand(op, arguments)
        if isinstance(backend, Implementation):
            backend.require(op)
        super().__init__(op, arguments)

    def run(self, backend: Backend) -> Outcome:
        try:
            return super().run(backend)
        except OpError as error:
            if isinstance(backend, Implementation):
                raise ToolCrash(f"{backend.name} refused a valid call: {error}") from error
            raise

    def against_reference(self, backend: Backend) -> Outcome:
        if self._is_foreign:
            return self._tried(backend)
        try:
            return super().against_reference(backend)
        except OpError as error:
            if is_our_limit(str(error)):
                raise
            self.op.plan(self.arguments)  # raises in turn, unless the backend was wrong to
            problem = f"refused a valid call: {error}"
            return Outcome({}, {}, Comparison(problem, math.inf), "the rules")

    def _tried(self, backend: Backend) -> Outcome:
        from ..adapters import load_impl
        from ..findings import Status
        from ..verdict.trial import Case, Trial

        judge = load_impl(self._judge) if self._judge else None
        trial = Trial(backend, judge, self._announce_judge)
        finding, verdict = trial.valid(self.op, Case(self.arguments))
        results = self._arrays(verdict.result) if verdict else {}
        written = self._written(verdict.arguments) if verdict else {}
        if finding.status in (Status.UNCHECKED, Status.EXCUSED):
            return Outcome(results, written, None, finding.text)
        comparison = (verdict and verdict.comparison) or Comparison(finding.text, math.inf)
        return Outcome(results, written, comparison, self._judge or "the reference")

    def _arrays(self, result: Result) -> dict[str, Array]:
        """An implementation may have returned anything."""
        return {k: v for k, v in self._results(result).items() if isinstance(v, np.ndarray)}
