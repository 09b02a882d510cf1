"""The process in which one library is timed."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import Unsupported
from opforge.core.system.collector import collector_paused
from opforge.core.system.requirements import require_recent

from ..adapters import is_compiled
from ..adapters.call import Call
from ..tensors import tensors_in
from .library import OURS, Library, Opforge, Setup

# Our module for each, and the class there.
PEERS = {
    "torch": ("torch_peer", "Torch"),
    "numpy": ("numpy_peer", "NumPy"),
    "executorch": ("executorch_peer", "ExecuTorch"),
    "xnnpack": ("executorch_peer", "Xnnpack"),
}

_FEWEST_RUNS = 3
_LONG_SECONDS = 0.05  # a call that takes this long needs no warming
_TRIAL_SECONDS = 0.002


class Timer:
    """One call, ready to be made again and again on the same inputs."""

    def __init__(self, library: Library, call: Call, trial_seconds: float = _TRIAL_SECONDS) -> None:
        self._library = library
        self._call = own = library.imported(call)
        self._originals = [t.copy() for t in tensors_in([*map(call.argument, call.written)])]
        spellings = library.spellings(own)
        if not spellings:
            raise Unsupported("no such op")
        self._run = spellings[0]
        if len(spellings) > 1:
            self._run = min(spellings * 2, key=lambda run: self._fastest(run, trial_seconds))

    @property
    def written(self) -> list[Array]:
        return [
            t for place in self._call.written for t in self.exported(self._call.argument(place))
        ]

    def exported(self, value: Any) -> list[Array]:
        """NumPy views of a tensor or of several."""
        tensors = value if isinstance(value, list | tuple) else [value]
        return [self._library.exported(tensor) for tensor in tensors if tensor is not None]

    def results(self) -> list[Array]:
        self._restore()
        return self.exported(self._library.completed(self._call, self._run()))

    def fastest(self, seconds: float) -> float:
        return self._fastest(self._run, seconds)

    def _restore(self) -> None:
        for tensor, original in zip(self.written, self._originals, strict=True):
            np.copyto(tensor, original)

    def _fastest(self, run: Callable[[], Any], seconds: float) -> float:
        clock = time.perf_counter
        best, runs, deadline = float("inf"), 0, clock() + seconds
        while not runs or (runs < _FEWEST_RUNS and best < _LONG_SECONDS) or clock() < deadline:
            if self._originals:
                self._restore()
            start = clock()
            run()
            best = min(best, clock() - start)
            runs += 1
        return best


def _open(name: str, setup: Setup) -> Library:
    if setup.backend == "triton" and name in (OURS, "torch"):
        from opforge.runner.backends.triton.device import wants_interpreter

        from .on_triton import ResidentOpforge, TorchOnGpu

        if name == OURS or not wants_interpreter():
            return ResidentOpforge(setup) if name == OURS else TorchOnGpu(setup)
    if name == OURS:
        return Opforge(setup)
    if is_compiled(name):
        from .compiled_peer import UserKernel

        return UserKernel(name, setup)
    if name not in PEERS:
        from .function_peer import UserFunction

        return UserFunction(name, setup)
    if name != "numpy":
        require_recent("torch" if name == "torch" else "executorch")
    module, kind = PEERS[name]
    library: Library = getattr(importlib.import_module(f".{module}", __package__), kind)(setup)
    return library


class Server:
    """Its methods are the requests."""

    def __init__(self) -> None:
        self._timers: dict[int, Timer] = {}

    def start(self, library: str, setup: Setup) -> str:
        try:
            self._library = _open(library, setup)
        except ImportError as error:
            raise Unsupported(f"it cannot be imported: {error}") from error
        return self._library.version

    def prepare(self, key: int, call: Call) -> tuple[list[Array], list[Array]]:
        """Makes the call once: its results, and the tensors that it writes in place."""
        timer = self._timers[key] = Timer(self._library, call)
        return timer.results(), timer.written

    def time(self, keys: list[int], seconds_each: float) -> dict[int, float]:
        with collector_paused():
            return {key: self._timers[key].fastest(seconds_each) for key in keys}
