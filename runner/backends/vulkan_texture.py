"""The `vulkan-texture` backend: maps and convolutions on 3D images."""

from __future__ import annotations

from collections.abc import Sequence

from ..arrays import Array
from ..op import Op
from ..programs.model import Program
from ..shaders.kernels import Kernels
from ..textures.execution import execute
from .vulkan import Resident, VulkanBackend


class VulkanTextureBackend(VulkanBackend):
    def lacks(self, op: Op) -> str | None:
        if "texture" in op.sources():
            return None
        return "only the map family and convolution have texture shaders"

    def launch(
        self,
        kernels: Kernels,
        program: Program,
        inputs: Sequence[Array],
        checks_data: bool,
        resident: Resident,
    ) -> list[Array]:
        return execute(kernels, program, inputs, checks_data, resident.on(kernels.device))
