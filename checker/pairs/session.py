"""Where the two functions run, so that a crash or a hang costs one call."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import time
from dataclasses import replace
from typing import Any, Self

from opforge.core.errors import BadInput
from opforge.core.system.forked_copy import ForkedCopies
from opforge.core.system.worker import (
    ForkServer,
    WorkerError,
    WorkerHung,
    WorkerLost,
    WorkerProcess,
)
from opforge.core.system.worker_main import notify

from ..findings import Finding, Status
from .calls import Call
from .oracle import SPOILS_CUDA, Refusal
from .outcomes import Fault, Outcome, Reaction, Traits
from .sides import Pair
from .trial import KERNEL, Trial

TIMEOUT = 20.0
_FIRST_TIMEOUT = 60.0  # the first call may compile
_PATIENCE = 300.0  # for loading, and for the reference on the example
_LEAST_AFTER_A_HANG = 2.0
_MOST_OUTPUT_BYTES = 2000
_THREADED = {"jax", "numba", "onnxruntime", "tensorflow"}  # with pools that Python does not see


class FreshServer:
    """In a process that has not seen the functions."""

    def start(self, pickled: bytes) -> None:
        self._server = Trial(pickle.loads(pickled), notify)

    def __getattr__(self, request: str) -> Any:
        return getattr(vars(self)["_server"], request)


class Session:
    """Prefers a forked copy of this process, which takes any function and need import nothing.
    A copy cannot use the GPU, so then the functions are pickled for a fresh process. If that
    fails too, they run in this one."""

    def __init__(self, pair: Pair, timeout: float | None, in_process: bool) -> None:
        self.pair, self.notes = pair, list[str]()
        self._timeout, self._slowest, self._has_hung = timeout, 0.0, False
        self._stack = contextlib.ExitStack()
        self._worker: WorkerProcess | None = None
        self._pickled: bytes | None = None
        self._here: Trial | None = None
        self._traits: dict[int, Traits] = {}
        self._side = ""
        if in_process:
            self._stay_here()
        elif not _needs_fresh_process(pair):
            copies = ForkedCopies(lambda: Trial(pair, notify))
            self._worker = self._stack.enter_context(WorkerProcess(copies))
        elif not self._go_fresh():
            self.notes.append(
                "the functions cannot be sent to a worker, so they run in this process"
            )
            self._stay_here()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_forked(self) -> bool:
        return self._worker is not None and self._pickled is None

    def _stay_here(self) -> None:
        self._stack.enter_context(self.pair.kind.keeping_seeds())
        self._here = Trial(self.pair, lambda side: None)

    def _go_fresh(self) -> bool:
        import cloudpickle  # type: ignore[import-untyped]

        try:
            pickled = cloudpickle.dumps(self.pair)
        except Exception:  # an object's own `__reduce__` may raise anything
            return False
        preloaded = [__name__, self.pair.kind.name]
        server = ForkServer(f"{__name__}:FreshServer", os.environ, preloaded)
        worker = self._stack.enter_context(WorkerProcess(self._stack.enter_context(server)))
        try:
            worker.ask("start", pickled, timeout=_PATIENCE)
        except (WorkerError, WorkerLost, BadInput):
            return False
        self.restart()
        self._worker, self._pickled = worker, pickled
        return True

    def restart(self) -> None:
        if self._worker:
            self._worker.restart()

    def ask(self, request: str, *args: Any, timeout: float | None = None) -> Any:
        """Raises WorkerLost."""
        if self._worker is None:
            return getattr(self._here, request)(*args)
        if self._pickled and not self._worker.pid:
            self._worker.ask("start", self._pickled, timeout=_PATIENCE)

        def hear(side: str) -> float:
            self._side = side
            return limit if side == KERNEL else max(limit, 3 * TIMEOUT)

        self._side, limit = "", timeout or self._limit()
        return self._worker.ask(request, *args, timeout=max(limit, _PATIENCE), on_event=hear)

    def _limit(self) -> float:
        usual = self._timeout or max(
            TIMEOUT if self._slowest else _FIRST_TIMEOUT, 10 * self._slowest
        )
        return min(usual, max(_LEAST_AFTER_A_HANG, 5 * self._slowest)) if self._has_hung else usual

    def traits_of(self, example: Call, briefly: bool = False) -> Traits:
        try:
            traits: Traits = self.ask("traits", example, briefly)
        except (WorkerLost, BadInput) as error:
            if (
                self._may_be_the_fork(str(error), isinstance(error, WorkerHung))
                and self._go_fresh()
            ):
                return self.traits_of(example, briefly)
            if isinstance(error, BadInput):
                raise
            raise BadInput(f"on the example ({example}), the reference {error}") from None
        self._traits[example.example] = traits
        return traits

    def _may_be_the_fork(self, words: str, hung: bool) -> bool:
        """A copy lacks this process's other threads, and may not open a device."""
        has_threads = threading.active_count() > 1 or bool(_THREADED & sys.modules.keys())
        is_blamed = "fork" in words.lower() or "CUDA" in words
        return self.is_forked and ((hung and has_threads) or is_blamed)

    def reaction(self, call: Call) -> Reaction | None:
        try:
            reaction: Reaction | None = self.ask("reaction", call, self._traits[call.example])
        except WorkerLost:
            return None
        except (WorkerError, Refusal) as error:
            if SPOILS_CUDA not in str(error):
                raise
            self.restart()
            return None
        return reaction

    def turn(self, call: Call, traits: Traits, threads: int | None) -> tuple[float, float]:
        seconds: tuple[float, float] = self.ask("turn", call, traits, threads, timeout=_PATIENCE)
        return seconds

    def attempt(self, call: Call) -> Outcome:
        start = time.monotonic()
        try:
            outcome: Outcome = self.ask("attempt", call, self._traits[call.example])
        except WorkerLost as loss:
            if self._side != KERNEL:
                return Outcome.of(Status.SKIPPED, f"the reference {loss}")
            status = Status.HANG if isinstance(loss, WorkerHung) else Status.CRASH
            outcome = Outcome(Finding(status, str(loss)), Fault.LOST)
        finding, hung = outcome.finding, outcome.finding.status is Status.HANG
        is_first = not self._slowest and not self._has_hung
        is_suspect = is_first and finding.failed and self._may_be_the_fork(finding.text, hung)
        if is_suspect and self._go_fresh():
            return self.attempt(call)
        self._has_hung |= hung
        if not hung:
            self._slowest = max(self._slowest, time.monotonic() - start)
        if finding.failed and self._worker:
            output = self._worker.output(_MOST_OUTPUT_BYTES).strip()
            outcome = replace(outcome, finding=replace(finding, output=output))
        if outcome.is_spoiled:
            self.restart()
        return outcome


def _needs_fresh_process(pair: Pair) -> bool:
    torch = sys.modules.get("torch")
    return pair.kind.device != "cpu" or (torch is not None and torch.cuda.is_initialized())
