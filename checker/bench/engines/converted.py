"""Has a model converted in a process of its own, and keeps what that writes in the cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from opforge.core.errors import BadInput, Unsupported
from opforge.core.system import cache
from opforge.core.system.requirements import installed_version
from opforge.core.system.settings import cache_subfolder
from opforge.core.system.worker import SoleWorker, WorkerError, WorkerLost
from opforge.runner.frontends.pt2.decomposing import REBUILDING_SOURCES

from ..subject import Subject

_HERE = Path(__file__).parent
_COMMON = (*REBUILDING_SOURCES, _HERE / "converter.py", _HERE / "fx_graphs.py")
# For each function of the converter, the packages and other sources that decide what it writes.
_MAKERS = {
    "onnx": (("onnx", "onnx-ir", "onnxscript"), sorted(_HERE.glob("onnx_*.py"))),
    "pte": (("executorch", "torchao"), (_HERE.with_name("xnnpack_export.py"),)),
    "eager": (("torchao",), ()),
}


class Converted(contextlib.ExitStack):
    """One process serves every conversion, as its imports take longer than a small model does."""

    def __init__(self, subject: Subject, registry: str | None) -> None:
        super().__init__()
        self._subject, self._registry = subject, registry

    def folder(self, conversion: str) -> Path:
        """What the converter's function of this name writes."""
        packages, sources = _MAKERS[conversion]
        digest = self._model_digest.copy()
        digest.update(repr([*map(installed_version, ("torch", *packages))]).encode())
        for source in (*_COMMON, *sources):
            digest.update(source.read_bytes())
        for array in self._subject.inputs.values():
            digest.update(repr(array.shape).encode())
            if conversion == "eager":
                digest.update(array.tobytes())
        entry = cache_subfolder("peers") / f"{conversion}-{digest.hexdigest()[:32]}"
        return cache.folder(entry, functools.partial(self._convert, conversion))

    @functools.cached_property
    def _model_digest(self) -> hashlib._Hash:
        with self._subject.path.open("rb") as stream:
            return hashlib.file_digest(stream, hashlib.sha256)

    @functools.cached_property
    def _worker(self) -> SoleWorker:
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}  # onnxscript may import it
        return self.enter_context(SoleWorker(f"{__package__}.converter", environment))

    def _convert(self, conversion: str, folder: Path) -> None:
        try:
            self._worker.ask("convert", conversion, self._subject, self._registry, folder)
        except (WorkerError, WorkerLost, BadInput) as error:
            raise Unsupported(f"the model could not be converted: {str(error)[:400]}") from error
