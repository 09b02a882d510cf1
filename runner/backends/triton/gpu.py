"""A GPU. Triton launches on PyTorch's current stream, so the memory is PyTorch's too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton

from opforge.core.arrays import Array

from .arguments import flattened, options_for
from .device import Device, Memory


def current_gpu() -> torch.device | None:
    """AMD's GPUs are `cuda` devices too."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


class Gpu(Device):
    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place = place
        self._options = options_for("hip" if torch.version.hip else "cuda")

    def __str__(self) -> str:
        return f"Triton {triton.__version__} on {torch.cuda.get_device_name(self._place)}"

    def launch(
        self, kernel: Any, grid: Sequence[int], arguments: Sequence[Any], **constants: Any
    ) -> None:
        with torch.cuda.device(self._place):
            kernel[tuple(grid)](*flattened(arguments), **constants, **self._options)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._place)

    def _allocate(self, count: int) -> tuple[int, Any]:
        holder = torch.empty(count, dtype=torch.uint8, device=self._place)
        return holder.data_ptr(), holder

    def _uploaded(self, data: Array, owner: Array) -> tuple[int, Any]:
        holder = torch.from_numpy(data).to(self._place, copy=True)
        return holder.data_ptr(), holder

    def _downloaded(self, memory: Memory) -> Array:
        count = memory.nbytes // memory.holder.element_size()
        data: Array = (
            memory.holder.detach().as_strided([count], [1]).view(torch.uint8).cpu().numpy()
        )
        return data
