"""Calls are tried in worker processes, so that a crash or a hang costs one of them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from opforge.core.errors import BadInput, ToolCrash
from opforge.core.op import OpDef
from opforge.core.system.worker import ForkServer, WorkerHung, WorkerLost, WorkerProcess

from ..adapters import LIBRARIES, tensors_of
from ..cases.case_files import Fields, Recorded
from ..findings import Finding, Status
from ..verdict.trial import Ticket
from .sanitizers import sanitized_environment, sanitizer_finding
from .tally import Heading
from .worker import Judging, Target, Task

PATIENCE = 300.0  # seconds, for all that is not the code under test: loading, drawing, judging
_MOST_OUTPUT_BYTES = 1 << 16
_MOST_OUTPUT_LINES = 20


class Nursery(ForkServer):
    """The checker's fork server. It imports what is slow, such as PyTorch, once for all workers."""

    def __init__(self, targets: Iterable[Target], sanitize: bool = False) -> None:
        names = {name for t in targets for name in (t.is_impl and t.name, t.against)}
        names |= {tensors_of(name) for name in names if name}
        # There is a worker for each core, and idle BLAS threads spin.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        environment |= sanitized_environment() if sanitize else {}
        module = f"{__package__}.worker"
        libraries = [name for name in LIBRARIES if name in names]
        super().__init__(f"{module}:Server", environment, [module, *libraries])
        self.cannot_warm_up: set[tuple[Target, OpDef]] = set()


class Lost(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


@dataclass(frozen=True)
class Attempt:
    heading: Heading
    finding: Finding
    seconds: float


class Worker(WorkerProcess):
    """Turns a crash or a hang into a finding, and blames the side that was running."""

    def __init__(self, nursery: Nursery) -> None:
        super().__init__(nursery)
        self._nursery = nursery
        self._done: set[tuple[str, Target, OpDef]] = set()
        self._heading: Heading | None = None
        self._judging = False

    def restart(self) -> int:
        self._done.clear()
        return super().restart()

    def attempt(self, target: Target, op: OpDef, ticket: Ticket, timeout: float) -> Attempt:
        is_fresh, start = not self.pid, time.monotonic()
        try:
            self._get_ready(target, op, ticket.valid or target.is_impl, timeout)
            start = time.monotonic()
            finding = self._ask("attempt", target, op, ticket, timeout=timeout)
            if finding.failed:
                finding = replace(finding, output=self._last_lines())
        except Lost as lost:
            finding = lost.finding
            if self._heading is None and is_fresh:
                error = BadInput if target.is_impl else ToolCrash
                raise error(f"loading {target.name} for {op.schema.name} {finding.text}") from None
            if self._heading is None:
                finding = replace(finding, text=f"{finding.text}, between two calls")
            elif self._judging:
                finding = Finding(Status.UNCHECKED, f"{target.against} {finding.text}")
        return Attempt(self._heading or Heading(), finding, time.monotonic() - start)

    def answers(self, target: Target, op: OpDef, case: Recorded) -> Fields | None:
        """The judge's, if it has any."""
        try:
            fields: Fields = self._ask("answers", target, op, case)
        except Exception:
            return None
        return fields

    def perform(self, target: Target, task: Task, timeout: float) -> Any:
        """Raises Lost if it crashes or hangs."""
        try:
            return self._ask("perform", target, None, task, timeout=timeout)
        except Lost as lost:
            if self._judging:
                lost.finding = Finding(Status.UNCHECKED, f"{target.against} {lost.finding.text}")
            raise

    def _get_ready(self, target: Target, op: OpDef, is_warm: bool, timeout: float) -> None:
        if ("prepare", target, op) not in self._done:
            self._ask("prepare", target, op)
            self._done.add(("prepare", target, op))
        is_warm = is_warm or ("warm_up", target, op) in self._done
        if not is_warm and (target, op) not in self._nursery.cannot_warm_up:
            try:
                self._ask("warm_up", target, op, timeout=timeout)
                self._done.add(("warm_up", target, op))
            except Lost:  # which the valid calls will report
                self._nursery.cannot_warm_up.add((target, op))
                self._get_ready(target, op, True, timeout)

    def _ask(
        self, request: str, target: Target, op: OpDef | None, *args: Any, timeout: float = PATIENCE
    ) -> Any:
        patient = max(timeout, PATIENCE)

        def hear(event: Heading | Judging) -> float:
            if isinstance(event, Heading):
                self._heading = event
            else:
                self._judging = event.started
            return patient if request == "attempt" and self._judging else timeout

        self._heading, self._judging = None, False
        first = patient if request == "attempt" else timeout  # which starts by generating the call
        name = op and op.schema.name
        try:
            return self.ask(request, target, name, *args, timeout=first, on_event=hear)
        except WorkerHung as hang:
            raise Lost(Finding(Status.HANG, str(hang), self._last_lines())) from None
        except WorkerLost as crash:
            if found := sanitizer_finding(self.output(_MOST_OUTPUT_BYTES)):
                raise Lost(Finding(Status.SANITIZER, *found)) from None
            raise Lost(Finding(Status.CRASH, str(crash), self._last_lines())) from None

    def _last_lines(self) -> str:
        lines = self.output(_MOST_OUTPUT_BYTES).strip().splitlines()
        return "\n".join(line[:200] for line in lines[-_MOST_OUTPUT_LINES:])
