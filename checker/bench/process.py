"""Talks to the worker process in which a library is timed."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from opforge.core.arrays import Array, Result
from opforge.core.binding import Arguments
from opforge.core.op import OpDef
from opforge.core.system.worker import SoleWorker, WorkerError, WorkerLost
from opforge.runner.backends import Backend

from ..adapters.call import Call
from ..tensors import tensors_in
from .library import OURS, Setup
from .narrowing import narrowing_settings
from .workloads import Item

_THREAD_SETTINGS = ("OPFORGE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SLOWING_SETTINGS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they override the detected CPU


class Crash(Exception):
    """The library raised something other than a validation error, or its process died."""


def worker_environment(setup: Setup) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _SLOWING_SETTINGS}
    return {
        **kept,
        **dict.fromkeys(_THREAD_SETTINGS, str(setup.threads)),
        **narrowing_settings(setup),
    }


class Worker:
    def __init__(self, library: str, setup: Setup, module: str = "worker") -> None:
        self.library = library
        self._setup = setup
        self._prepared: dict[int, Call] = {}
        server = f"{__package__}.{module}:Server"
        self._process = SoleWorker(server, worker_environment(setup), keeps_output=False)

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

    def ask(self, request: str, *args: Any) -> Any:
        """Calls a method of its module's `Server`."""
        if not self._process.pid and request != "start":  # so that a crash costs one call
            self.start()
            for key, call in self._prepared.items():
                self.ask("prepare", key, call)
        try:
            return self._process.ask(request, *args)
        except WorkerLost as loss:
            raise Crash(str(loss)) from None
        except WorkerError as error:
            raise Crash(f"raised {error}") from error

    def close(self) -> None:
        self._process.close()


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
