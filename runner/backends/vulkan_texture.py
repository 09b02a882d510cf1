"""The `vulkan-texture` backend: maps and convolutions on 3D images."""

from __future__ import annotations

from collections.abc import Sequence

from ...generator import dtypes
from ...generator.errors import Unsupported
from ..arrays import Array
from ..memory import check_fits
from ..op import Op
from ..programs.model import Program
from ..shaders.indexing import preferred_index_bits
from ..shaders.kernels import Kernels
from ..textures.execution import execute
from ..vulkan import open_device
from .vulkan import VulkanBackend


class VulkanTextureBackend(VulkanBackend):
    def lacks(self, op: Op) -> str | None:
        if "texture" in op.sources():
            return None
        return "only the map family and convolution have texture shaders"

    def _execute(self, program: Program, inputs: Sequence[Array], checks_data: bool) -> list[Array]:
        size = sum(tensor.numel * dtypes.ITEM_SIZE[tensor.dtype] for tensor in program.outputs)
        check_fits(size, f"{program.name}: the call")
        index_bits = preferred_index_bits()
        for step in program.steps:
            if reason := self.lacks(step.op):
                with step.blamed():
                    raise Unsupported(
                        f"{step.op.schema.short_name} cannot run on {self.name}: {reason}"
                    )
        device = open_device()
        with device.batch() as batch:
            return execute(Kernels(device, batch, index_bits), program, inputs, checks_data)
