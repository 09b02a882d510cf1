"""Runs a module's text in the worker process, and reports what goes wrong there."""

from __future__ import annotations

import atexit
import hashlib
import itertools
import os
import threading
import weakref

import numpy as np

from opforge.core.arrays import Array
from opforge.core.errors import ToolCrash, Unsupported
from opforge.core.system.requirements import installed_version, lower_bounds
from opforge.core.system.settings import cache_subfolder
from opforge.core.system.worker import SoleWorker, WorkerLost

from .dialects import require_tool
from .lowered import Lowered
from .worker import Failure, serialized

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


class _Worker(SoleWorker):
    def __init__(self) -> None:
        super().__init__(f"{__package__}.worker:Server")
        # The key under which the process holds a module's weights, while that module lives.
        self._keys: weakref.WeakKeyDictionary[Lowered, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._held: set[int] = set()

    def run(
        self, engine: str, text: str, arrays: list[Array], owner: Lowered | None
    ) -> list[Array] | str | ImportError:
        new: dict[int, list[Array]] = {}
        if owner is not None and owner.weights and owner not in self._keys:
            key = self._keys[owner] = next(self._numbers)
            new[key] = [np.ascontiguousarray(array) for array in owner.weights.values()]
        used = None if owner is None else self._keys.get(owner)
        try:
            if (alive := set(self._keys.values())) != self._held:
                self.ask("hold", new, alive)
                self._held = alive
            answer: list[Array] | str | ImportError = self.ask("run", engine, text, arrays, used)
        except WorkerLost as loss:
            return f"{_TOOLS[engine]} {loss}"
        return answer

    def said(self) -> list[str]:
        lines = self.output().splitlines()
        return [line[:_SHOWN_WIDTH] for line in lines if line.strip()][:_SHOWN_LINES]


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
            self.worker.close()
            self.worker = None

    def run(
        self, engine: str, text: str, arrays: list[Array], owner: Lowered | None = None
    ) -> list[Array]:
        """Each result is an array of the right bytes, but of any shape and dtype.

        The weights of `owner` follow `arrays`. They are sent to the worker only once."""
        with self.lock:
            if self.worker is not None and not self.worker.is_alive():
                self.stop()
            worker = self.worker = self.worker or _Worker()
            try:
                answer = worker.run(engine, text, arrays, owner)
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
            except BaseException:  # the tool may be left in any state, or its weights be lost
                self.stop()
                raise
            return answer


def require_working_jaxlib(*engines: str) -> None:
    """Tries a module that is known to be sound, since any release may change the private API."""
    with _Worker() as worker:
        for engine in engines:
            answer = worker.run(engine, _TRIAL, [np.ones(1, np.float32)], None)
            if not isinstance(answer, list):
                found = installed_version("jaxlib") or "of an unknown version"
                cause = str(answer).partition("\n")[0][:_SHOWN_WIDTH]
                raise Unsupported(
                    f"jaxlib {found} does not work with this opforge, which runs modules through "
                    f"its private API ({cause}); upgrade opforge, or run: "
                    f"pip install 'jaxlib~={lower_bounds('stablehlo')['jaxlib']}'"
                )


def flatbuffer(text: str) -> bytes:
    """A TOSA module, validated and in the binary form that compilers such as Vela read."""
    require_tool("tosa", "a .tosa file")
    try:
        return serialized(text)
    except Failure as failure:
        raise crash(str(failure), text) from None


def crash(what: str, text: str) -> ToolCrash:
    try:
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        path = cache_subfolder("crashes") / f"{name}.mlir"
        path.write_text(text)
    except (OSError, Unsupported) as error:
        return ToolCrash(f"{what}\nthe module could not be saved: {error}")
    return ToolCrash(f"{what}\nthe module is saved for a bug report: {path}")


TOOLS = _Tools()
