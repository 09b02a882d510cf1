"""Finds the step of a program that goes wrong, and outlives kernels that crash or hang."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opforge.core.binding import Arguments
from opforge.core.errors import BadInput, ToolCrash, Unsupported

from ..findings import Finding, Status
from .in_process import InProcess
from .steps import Opener, Place, perform
from .worker import Target
from .workers import Lost, Worker

_NO_HURRY = 1e6  # seconds, for reading and for the reference


@dataclass
class Pinned:
    """What was found on one target."""

    target: Target
    steps: list[tuple[Place, Finding]] = field(default_factory=list)
    call: str | None = None  # of the first wrong step
    arguments: Arguments | None = None
    saved: Path | None = None
    not_saved: str | None = None  # why
    whole: Finding | None = None  # None: it was not run
    whole_error: float | None = None
    whole_wrong_from: Place | None = None

    @property
    def wrong(self) -> list[tuple[Place, Finding]]:
        return [(place, finding) for place, finding in self.steps if finding.failed]

    @property
    def failed(self) -> bool:
        return bool(self.wrong or (self.whole and self.whole.failed))

    def count(self, status: Status) -> int:
        return sum(finding.status is status for _, finding in self.steps)


class Pinning:
    def __init__(
        self, worker: Worker | InProcess, target: Target, opener: Opener, timeout: float
    ) -> None:
        self._worker, self._target, self._opener, self._timeout = worker, target, opener, timeout

    def run(
        self,
        ops: Collection[str] | None,
        folder: Path | None,
        watch: Callable[[Sequence[Place]], Iterable[Place]] = iter,
    ) -> Pinned:
        """Checks the steps of those ops, or all. Once a step is wrong, the reference's result
        goes on in its place, so that each later step is judged on its own."""
        pinned, passed, lost = Pinned(self._target), set[int](), set[str]()
        places: list[Place] = self._surely("places")
        start = time.monotonic()
        for place in watch([place for place in places if ops is None or place.op in ops]):
            if place.op in lost:
                pinned.steps.append(
                    (place, Finding(Status.SKIPPED, "it failed at an earlier step"))
                )
                continue
            self._surely("reach", place.number - 1, passed)
            try:
                finding = self._ask(self._timeout, "check")
            except Lost as loss:
                finding = loss.finding
                lost.add(place.op)
            pinned.steps.append((place, finding))
            if finding.status is Status.PASSED:
                passed.add(place.number - 1)
            elif finding.failed and pinned.call is None:
                self._surely("reach", place.number - 1, passed)
                self._save(pinned, folder)
        if ops is None and not pinned.wrong and not self._target.is_impl:
            self._check_whole(pinned, places, self._timeout + 2 * (time.monotonic() - start))
        return pinned

    def _save(self, pinned: Pinned, folder: Path | None) -> None:
        pinned.call, pinned.arguments = self._surely("call")
        try:
            pinned.saved = self._surely("save", folder)
        except (BadInput, Unsupported) as error:
            pinned.not_saved = str(error)

    def _check_whole(self, pinned: Pinned, places: Sequence[Place], timeout: float) -> None:
        """If it is wrong though each step is right, halving finds where preparing spoils it."""
        pinned.whole, pinned.whole_error = self._first_steps(len(places), timeout)
        right, wrong = 0, len(places)
        while pinned.whole.failed and wrong - right > 1:
            middle = (right + wrong) // 2
            failed = self._first_steps(middle, timeout)[0].failed
            right, wrong = (right, middle) if failed else (middle, wrong)
        if pinned.whole.failed and places:
            pinned.whole_wrong_from = places[wrong - 1]

    def _first_steps(self, count: int, timeout: float) -> tuple[Finding, float | None]:
        self._surely("places")  # reads the program again, if the worker is new
        try:
            if finding := self._ask(timeout, "run_whole", count):
                return finding, None
        except Lost as loss:
            return loss.finding, None
        judged: tuple[Finding, float | None] = self._surely("judge_whole")
        return judged

    def _ask(self, timeout: float, method: str, *args: Any) -> Any:
        task = functools.partial(perform, self._opener, method, args)
        return self._worker.perform(self._target, task, timeout)

    def _surely(self, method: str, *args: Any) -> Any:
        try:
            return self._ask(_NO_HURRY, method, *args)
        except Lost as loss:
            raise ToolCrash(f"between two steps, {self._target.name} {loss.finding.text}") from None
