"""The far side of workers.py: what a worker does with each request."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opforge.core.op import OpDef
from opforge.core.system.worker_main import notify
from opforge.runner.backends import get_backend
from opforge.runner.catalog import Catalog, load_catalog

from ..adapters import Implementation, load_impl, tensors_of
from ..cases.case_files import Fields, Recorded
from ..findings import Finding
from ..verdict.recorded import answers
from ..verdict.trial import Case, Ticket, Trial, case_of
from .tally import Heading, listed_for

Task = Callable[[Trial, Catalog], Any]


@dataclass(frozen=True)
class Target:
    """The code under test, and its judge."""

    name: str
    is_impl: bool = False
    against: str | None = None  # None: the reference, or a case file's own answers
    registry: Path | None = None

    @property
    def options(self) -> list[str]:
        judge = ["--against", self.against] if self.against else []
        is_torch = "torch" in (tensors_of(self.name), tensors_of(self.against))
        tensors = ["--tensors", "torch"] * is_torch
        return ["--impl" if self.is_impl else "--backend", self.name, *judge, *tensors]

    @property
    def foreign_judge(self) -> str | None:
        return None if self.against == "reference" else self.against

    def case_of(self, op: OpDef, ticket: Ticket) -> Case | Finding:
        external = self.is_impl or (ticket.valid and self.foreign_judge is not None)
        return case_of(op, ticket, external, use_oracle=self.against is not None)


@dataclass(frozen=True)
class Judging:
    started: bool


class Server:
    """Each public method answers a request."""

    def __init__(self, tell: Callable[[Heading | Judging], None] = notify) -> None:
        self._tell = tell
        if "OF_SANITIZE" in os.environ.get("CC", ""):
            os.environ.pop("LD_PRELOAD", None)  # the compiler itself is not under test
        self._catalog = functools.cache(load_catalog)
        self._listed = functools.cache(listed_for)
        self._trials: dict[Target, Trial] = {}

    def prepare(self, target: Target, name: str | None) -> None:
        if target not in self._trials:
            backend = (load_impl if target.is_impl else get_backend)(target.name)
            judge = load_impl(target.foreign_judge) if target.foreign_judge else None
            self._trials[target] = Trial(
                backend, judge, lambda started: self._tell(Judging(started))
            )
        if name and isinstance(impl := self._trials[target].backend, Implementation):
            impl.require(self._op(target, name))

    def warm_up(self, target: Target, name: str) -> None:
        self._trials[target].warm_up(self._op(target, name))

    def attempt(self, target: Target, name: str, ticket: Ticket) -> Finding:
        op = self._op(target, name)
        case = target.case_of(op, ticket)
        if isinstance(case, Finding):
            return case
        self._tell(Heading.of(op, case, self._listed(op, target.name)))
        return self._trials[target].attempt(op, case)

    def answers(self, target: Target, name: str, ticket: Recorded) -> Fields:
        op = self._op(target, name)
        case = target.case_of(op, ticket)
        assert isinstance(case, Case)
        judge = target.foreign_judge
        return answers(op, case.arguments, load_impl(judge) if judge else get_backend("reference"))

    def perform(self, target: Target, name: None, task: Task) -> Any:
        self.prepare(target, name)
        return task(self._trials[target], self._catalog(target.registry))

    def _op(self, target: Target, name: str) -> OpDef:
        return self._catalog(target.registry).op(name)
