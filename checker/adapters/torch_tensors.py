"""Calls a user's function on PyTorch's tensors, on any device."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge.core.arrays import Array

from ..guards import GuardedCopy
from .numpy_tensors import GUARD_BYTES, Allocations, NumpyTensors, Placed
from .steps import Steps
from .torch_calls import sharing_torch
from .torch_modes import guarding, stepping, view_of

# As Python, for a reproducer. Small integers are exact in every dtype.
COTANGENT = "(torch.arange({y}.numel()) * 5 % 13 - 6).reshape({y}.shape).to({y})"


class PlacedOnDevice(Placed):
    """The guards go to the device with the tensor, and come back to be looked at."""

    def __init__(self, torch: Any, device: str, source: Array, offset: int) -> None:
        self._torch = torch
        self._copy = GuardedCopy.around(source, GUARD_BYTES + offset * source.itemsize)
        self._host = torch.from_numpy(self._copy.memory)
        self._memory = self._host.to(device, copy=True)
        strides = [step // source.itemsize for step in source.strides]
        dtype = getattr(torch, source.dtype.name)
        self.tensor = view_of(torch, self._memory, dtype, source.shape, strides, offset)

    def read(self) -> Array:
        self._host.copy_(self._memory)
        return super().read()

    def write(self, values: Array) -> None:
        super().write(values)
        self._memory.copy_(self._host)
        self._torch.autograd.graph.increment_version(self.tensor)  # a sound cache looks at it

    def damage(self) -> str | None:
        self._host.copy_(self._memory)
        return super().damage()

    def holds(self, tensor: Any) -> bool:
        if not isinstance(tensor, self._torch.Tensor | np.ndarray):
            return False
        address = tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()
        return bool(0 <= address - self._memory.data_ptr() < self._memory.numel())


class TorchTensors(NumpyTensors):
    name = "torch"

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    @property
    def torch(self) -> Any:
        return importlib.import_module("torch")

    def placed(self, source: Array, offset: int = 0) -> Placed:
        return PlacedOnDevice(self.torch, self.device, source, offset)

    def tensor(self, array: Array) -> Any:
        return sharing_torch(self.torch, array.copy(order="K")).to(self.device)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.torch.default_generator.manual_seed(seed)
        if self.device != "cpu":
            self.torch.manual_seed(seed)

    @contextlib.contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        devices = [self.device] * self.device.startswith("cuda")
        with super().keeping_seeds(), self.torch.random.fork_rng(devices):
            yield

    def wait(self) -> None:
        if self.device != "cpu":
            self.torch.accelerator.synchronize(self.device)

    @contextlib.contextmanager
    def calling(self, gradients: bool = False) -> Iterator[None]:
        torch = self.torch
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().calling())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if self.device.startswith("cuda"):  # Triton launches on the current device
                stack.enter_context(torch.cuda.device(self.device))
            yield
            self.wait()  # so that a launch's error is blamed on its own side

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        """By default, cuDNN rounds float32 to TF32."""
        if not self.device.startswith("cuda"):
            yield
            return
        cudnn = self.torch.backends.cudnn
        with cudnn.flags(enabled=cudnn.enabled, allow_tf32=False):
            yield

    def gradients(self, results: Sequence[Any], inputs: Sequence[Any], strided: bool) -> list[Any]:
        """Zeros for an input that no result depends on."""
        torch = self.torch
        results = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        if not results:
            return [torch.zeros_like(x) for x in inputs]
        given = [(torch.arange(y.numel()) * 5 % 13 - 6).reshape(y.shape).to(y) for y in results]
        if strided:
            given = [torch.stack([each, each], -1)[..., 0] for each in given]
        return list(torch.autograd.grad(results, inputs, given, materialize_grads=True))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[Allocations]:
        made: Allocations = []
        with guarding(self.torch, made):
            yield made

    def followed(self, tensor: Any, steps: Steps) -> Any:
        return tensor

    @contextlib.contextmanager
    def stepping(self, steps: Steps, wide: bool) -> Iterator[None]:
        # NumPy works between the steps, while idle threads would spin, and stall a busy machine.
        threads = self.torch.get_num_threads()
        self.torch.set_num_threads(1)
        try:
            with stepping(self.torch, steps, wide):
                yield
        finally:
            self.torch.set_num_threads(threads)

    def is_followed(self, result: Any) -> bool:
        return isinstance(result, self.torch.Tensor)
