"""Starts a library's worker process, and talks to it."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from typing import Any

from opforge.core.arrays import Array, Result
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.runner.backends import Backend

from ..adapters.call import Call
from ..tensors import tensors_in
from .library import OURS, Setup
from .narrowing import narrowing_settings
from .worker import Crash
from .workloads import Item

_THREAD_SETTINGS = ("OPFORGE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SLOWING_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they override the detected CPU


def worker_environment(setup: Setup) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _SLOWING_SETTINGS}
    return {
        **kept,
        **dict.fromkeys(_THREAD_SETTINGS, str(setup.threads)),
        **narrowing_settings(setup),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


class Worker:
    def __init__(self, library: str, setup: Setup, module: str = "worker") -> None:
        self.library = library
        self._module = module
        self._setup = setup
        self._prepared: dict[int, Call] = {}
        self._is_dead = False
        self._process = self._launch()

    def _launch(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__package__}.{self._module} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(self._setup),
            process_group=0,  # so that Ctrl-C reaches only the parent, which then closes us
        )

    @property
    def is_ours(self) -> bool:
        return self.library == OURS

    def start(self) -> str:
        """The library's version."""
        return str(self.ask("start", self.library, self._setup))

    def prepare(self, key: int, call: Call) -> tuple[list[Array], list[Array]]:
        results, written = self.ask("prepare", key, call)
        self._prepared[key] = call
        return results, written

    def _revive(self) -> None:
        """So that a crash costs one call."""
        self.close()
        self._process, self._is_dead = self._launch(), False
        self.start()
        for key, call in self._prepared.items():
            self.ask("prepare", key, call)

    def ask(self, request: str, *args: Any) -> Any:
        """Calls a method of its module's `Server`."""
        if self._is_dead:
            self._revive()
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((request, args), self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError) as error:
            status, self._is_dead = self._process.wait(), True
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Crash(f"its process died: {cause}") from error
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)
        self._process.wait()


class Remote(Backend):
    """A worker in the shape of a backend, so that what gets checked is just what gets timed."""

    def __init__(self, worker: Worker, key: int, item: Item) -> None:
        super().__init__(worker.library)
        self._worker = worker
        self._key = key
        self._item = item

    def run(self, op: OpDef, arguments: Arguments) -> Result:
        call = replace(self._item, arguments=arguments).call
        results, written = self._worker.prepare(self._key, call)
        targets = tensors_in([call.argument(place) for place in call.written])
        for target, values in zip(targets, written, strict=True):
            target[...] = values
        schema = op.schema
        if schema.returned_argument:
            results = tensors_in(arguments[schema.returned_argument])
        if schema.returns_list:
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)
