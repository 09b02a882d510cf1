"""What a worker needs of the library that it times, and opforge's own side of that."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.call import Call

OURS = "opforge"


@dataclass(frozen=True)
class Setup:
    threads: int
    backend: str = "cpu"
    registry: str | None = None
    avx2: bool = False  # no wider vectors, even if the CPU has them

    @property
    def registry_path(self) -> Path | None:
        return Path(self.registry) if self.registry else None


class Library:
    """By default, tensors are NumPy arrays."""

    version: str

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        """Ways to make an imported call, of which the fastest is timed. Empty if there is none."""
        raise NotImplementedError

    def imported(self, call: Call) -> Call:
        """The call on freshly allocated tensors of this library."""
        return call.converted(lambda v: v.copy() if isinstance(v, np.ndarray) else v)

    def completed(self, call: Call, answer: Any) -> Any:
        """The answer to an imported call, with a tensor wherever ours has one."""
        return answer

    def exported(self, tensor: Any) -> Any:
        return np.asarray(tensor)


class Opforge(Library):
    def __init__(self, setup: Setup) -> None:
        from importlib.metadata import PackageNotFoundError, version

        api = importlib.import_module(OURS)
        self._call = api.load(setup.registry).call if setup.registry else api.call
        self._options = {} if setup.backend == "cpu" else {"backend": setup.backend}
        try:
            self.version = version(OURS)
        except PackageNotFoundError:
            self.version = "checkout"

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        kwargs = {**call.kwargs, **self._options}
        return [functools.partial(self._call, call.name, *call.args, **kwargs)]
