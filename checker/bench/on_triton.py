"""The two sides of `bench --backend triton`. Tensors stay on the GPU, and calls wait for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from opforge.runner.backends import get_backend
from opforge.runner.backends.base import as_result
from opforge.runner.backends.triton.backend import TritonBackend
from opforge.runner.catalog import load_catalog

from ..adapters.call import Call
from .library import Opforge, Setup
from .torch_peer import Torch


class ResidentOpforge(Opforge):
    """A call is checked once, so its time is that of its launches."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._catalog = load_catalog(setup.registry_path)
        self._backend = cast(TritonBackend, get_backend("triton"))
        self.version += f" with {self._backend.device}"

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        op, arguments = self._catalog.resolve(call.name, call.args, call.kwargs)
        resident, device = self._backend.resident(op, arguments), self._backend.device

        def run() -> Callable[[], Any]:
            resident.launch()
            device.synchronize()
            return lambda: as_result(op, arguments, resident.results())

        return [run]

    def completed(self, call: Call, answer: Any) -> Any:
        return answer()


class TorchOnGpu(Torch):
    def imported(self, call: Call) -> Call:
        is_tensor = self._torch.is_tensor
        return super().imported(call).converted(lambda v: v.cuda() if is_tensor(v) else v)

    def exported(self, tensor: Any) -> Any:
        return super().exported(tensor.cpu())

    def spellings(self, call: Call) -> list[Callable[[], Any]]:
        def waiting(spelling: Callable[[], Any]) -> Any:
            answer = spelling()
            self._torch.cuda.synchronize()
            return answer

        self._torch.set_default_device("cuda")  # for the ops that take no tensor
        return [functools.partial(waiting, each) for each in super().spellings(call)]
