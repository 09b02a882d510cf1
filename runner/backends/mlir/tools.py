"""Runs a module's text in the worker process, and reports what goes wrong there."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import ToolCrash, Unsupported
from opforge.core.system.requirements import installed_version, lower_bounds
from opforge.core.system.settings import cache_subfolder

from .lowered import Lowered

_TOOLS = {
    "tosa": "tosa-tools",
    "interpreter": "jaxlib's StableHLO interpreter",
    "xla": "jaxlib's XLA",
}
_SHOWN_LINES, _SHOWN_WIDTH = 6, 300
# A scatter, an extreme and a bfloat16 result each take the worker through more of jaxlib's API.
_TRIAL = """
func.func @main(%x: tensor<1xf32>) -> tensor<1xbf16> {
  %at = stablehlo.constant dense<0> : tensor<1x1xi32>
  %put = "stablehlo.scatter"(%x, %at, %x) ({
    ^bb0(%old: tensor<f32>, %new: tensor<f32>):
      %larger = stablehlo.maximum %old, %new : tensor<f32>
      stablehlo.return %larger : tensor<f32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0],
      scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
    : (tensor<1xf32>, tensor<1x1xi32>, tensor<1xf32>) -> tensor<1xf32>
  %out = stablehlo.convert %put : (tensor<1xf32>) -> tensor<1xbf16>
  return %out : tensor<1xbf16>
}
"""


class _Worker:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        # The key under which the process holds a module's weights, while that module lives.
        self._keys: weakref.WeakKeyDictionary[Lowered, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()

    def ask(
        self, engine: str, text: str, arrays: list[Array], owner: Lowered | None
    ) -> list[Array] | str | ImportError:
        requests, answers = self.process.stdin, self.process.stdout
        assert requests is not None and answers is not None
        self.log.seek(0)
        self.log.truncate()
        new: dict[int, list[Array]] = {}
        if owner is not None and owner.weights and owner not in self._keys:
            key = self._keys[owner] = next(self._numbers)
            new[key] = [np.ascontiguousarray(array) for array in owner.weights.values()]
        used = None if owner is None else self._keys.get(owner)
        request = engine, text, arrays, used, new, set(self._keys.values())
        try:
            pickle.dump(request, requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            answer: list[Array] | str | ImportError = pickle.load(answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return f"{_TOOLS[engine]} crashed ({how})"
        return answer

    def said(self) -> list[str]:
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines()
        return [line[:_SHOWN_WIDTH] for line in lines if line.strip()][:_SHOWN_LINES]

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process, self.log:
            pass


class _Tools:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.stop)

    def forget(self) -> None:
        """A forked process starts a worker of its own."""
        self.lock = threading.Lock()
        self.worker: _Worker | None = None

    def stop(self) -> None:
        if self.worker is not None:
            self.worker.stop()
            self.worker = None

    def run(
        self, engine: str, text: str, arrays: list[Array], owner: Lowered | None = None
    ) -> list[Array]:
        """Each result is an array of the right bytes, but of any shape and dtype.

        The weights of `owner` follow `arrays`. They are sent to the worker only once."""
        with self.lock:
            if self.worker is not None and self.worker.process.poll() is not None:
                self.stop()
            worker = self.worker = self.worker or _Worker()
            try:
                answer = worker.ask(engine, text, arrays, owner)
                if not isinstance(answer, list) and engine != "tosa":
                    require_working_jaxlib(engine)  # or else the module is to blame
                if isinstance(answer, ImportError):
                    extra = "tosa" if engine == "tosa" else "stablehlo"
                    cause = f"{_TOOLS[engine]} is installed, but cannot be imported ({answer})"
                    raise Unsupported(
                        f"{cause}; reinstall it with `pip install 'opforge[{extra}]'`"
                    )
                if isinstance(answer, str):
                    raise crash("\n  ".join([answer, *worker.said()]), text)
            except BaseException:  # an interrupt too, which would leave an answer in the pipe
                self.stop()
                raise
            return answer


def require_working_jaxlib(*engines: str) -> None:
    """Tries a module that is known to be sound, since any release may change the private API."""
    worker = _Worker()
    try:
        for engine in engines:
            answer = worker.ask(engine, _TRIAL, [np.ones(1, np.float32)], None)
            if not isinstance(answer, list):
                found = installed_version("jaxlib") or "of an unknown version"
                cause = str(answer).partition("\n")[0][:_SHOWN_WIDTH]
                raise Unsupported(
                    f"jaxlib {found} does not work with this opforge, which runs modules through "
                    f"its private API ({cause}); upgrade opforge, or run: "
                    f"pip install 'jaxlib~={lower_bounds('stablehlo')['jaxlib']}'"
                )
    finally:
        worker.stop()


def crash(what: str, text: str) -> ToolCrash:
    try:
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        path = cache_subfolder("crashes") / f"{name}.mlir"
        path.write_text(text)
    except (OSError, Unsupported) as error:
        return ToolCrash(f"{what}\nthe module could not be saved: {error}")
    return ToolCrash(f"{what}\nthe module is saved for a bug report: {path}")


TOOLS = _Tools()
